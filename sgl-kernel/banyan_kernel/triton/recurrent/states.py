"""How a kernel finds the elements of a PagedState."""

from typing import NamedTuple

import triton
import triton.language as tl

from banyan_kernel.states import PagedState

ALIGNMENT = 16  # bytes
FEW_STRETCHES = tl.constexpr(4)


class Paged(NamedTuple):
    """A PagedState as a kernel's argument.

    Triton compiles a kernel anew for an integer that is no multiple of 16. In bytes, these always are.
    """

    pool: tl.tensor
    page_lists: tl.tensor
    offset_bytes: tl.tensor
    lane_bytes: tl.tensor
    lanes: tl.constexpr
    width: tl.constexpr


def paged(state: PagedState) -> Paged:
    lanes, pages, width = state.pool.shape
    offset_bytes = state.offset * state.pool.element_size()
    if offset_bytes % ALIGNMENT:
        raise ValueError(f"A state's tensor starts at byte {offset_bytes}, which is no multiple of {ALIGNMENT}.")
    lane_bytes = pages * width * state.pool.element_size()
    return Paged(state.pool, state.page_lists, offset_bytes, lane_bytes, tl.constexpr(lanes), tl.constexpr(width))


@triton.jit
def locate(
    paged: Paged, state: tl.tensor, first: tl.tensor, elements: tl.tensor, wanted: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """Pointers to a tile of one state's tensor, valid where `wanted`. `elements` count from `first`, up to SPAN.

    A span usually lies in one or two stretches of the pool, whose pages are then looked up once for all elements.
    """
    STRETCHES: tl.constexpr = (SPAN + paged.width - 2) // paged.width + 1
    flat = _in_elements(paged, paged.offset_bytes) + first
    if STRETCHES > FEW_STRETCHES:
        flat += elements
        pointers = paged.pool + _stretch_start(paged, state, flat // paged.width, wanted) + flat % paged.width
    else:
        stretch = flat // paged.width
        skipped = flat - stretch * paged.width
        shift = _stretch_start(paged, state, stretch, True) + skipped
        for later in tl.static_range(1, STRETCHES):
            boundary = -skipped + later * paged.width
            start = _stretch_start(paged, state, stretch + later, boundary < SPAN)
            shift = tl.where(elements < boundary, shift, start - boundary)
        pointers = paged.pool + shift + elements
    return pointers


@triton.jit
def _in_elements(paged: Paged, size_bytes: tl.tensor) -> tl.tensor:
    # Dividing by 16 first lets the compiler see the alignment that is left.
    return size_bytes // 16 * (128 // paged.pool.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _stretch_start(paged: Paged, state: tl.tensor, stretch: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    page = tl.load(paged.page_lists + state + stretch // paged.lanes, wanted, 0)
    lane = (stretch % paged.lanes).to(tl.int64)
    return lane * _in_elements(paged, paged.lane_bytes) + page.to(tl.int64) * paged.width
