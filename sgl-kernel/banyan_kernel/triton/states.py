"""How a kernel finds the elements of a PagedState."""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.states import PagedState

ALIGNMENT = tl.constexpr(16)  # bytes


def state_arguments(state: PagedState) -> tuple[Tensor, Tensor, int, int, int, int]:
    """What `locate` takes after the state and the elements.

    A kernel lists `pages` and `start` in do_not_specialize, so that all layers share one compiled form.
    """
    lanes, pages, width = state.pool.shape
    start, remainder = divmod(state.offset * state.pool.element_size(), ALIGNMENT.value)
    if remainder:
        raise ValueError(f"A state's tensor must start at a multiple of {ALIGNMENT.value} bytes.")
    return state.pool, state.page_lists, pages, start, lanes, width


@triton.jit
def locate(
    state: tl.tensor, elements: tl.tensor, wanted: tl.tensor,
    pool: tl.tensor, page_lists: tl.tensor, pages: tl.tensor, start: tl.tensor,
    LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to some elements of one state's tensor, valid where `wanted`."""
    flat = start * (ALIGNMENT * 8 // pool.dtype.element_ty.primitive_bitwidth) + elements
    stretch = flat // WIDTH
    page = tl.load(page_lists + state + stretch // LANES, wanted, 0)
    return pool + ((stretch % LANES).to(tl.int64) * pages + page) * WIDTH + flat % WIDTH
