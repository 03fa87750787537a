"""Reads and writes some columns of a head's matrix. These kernels apply pending updates, and never leave any."""

import triton
import triton.language as tl

from banyan_kernel import gated_delta_net
from banyan_kernel.triton.recurrent.layer import LayerSizes, shorten
from banyan_kernel.triton.recurrent.states import Paged, locate

MAX_PENDING = tl.constexpr(gated_delta_net.MAX_PENDING)
PENDING_HEADER = tl.constexpr(gated_delta_net.PENDING_HEADER)


@triton.jit
def load_matrix(
    ssm_state: Paged, pending: Paged, state: tl.tensor, head: tl.tensor, value: tl.tensor, sizes: LayerSizes
) -> tl.tensor:
    """The columns `value` in float32. State 0 is all zeros."""
    pointers, has_cell = _locate_cells(ssm_state, state, head, value, sizes)
    matrix = tl.load(pointers, has_cell & (state > 0), 0.0).to(tl.float32)
    if sizes.delta_rule:
        for index in range(_load_pending(pending, state, head, 0, state > 0, sizes).to(tl.int32)):
            decay = _load_pending(pending, state, head, index + 1, True, sizes)
            k, written = _load_update(pending, state, head, index, value, sizes)
            matrix = matrix * decay + k[:, None] * written[None, :]
    return matrix


@triton.jit
def store_matrix(
    ssm_state: Paged, state: tl.tensor, head: tl.tensor, value: tl.tensor, matrix: tl.tensor, sizes: LayerSizes
) -> None:
    pointers, has_cell = _locate_cells(ssm_state, state, head, value, sizes)
    tl.store(pointers, matrix, has_cell)


@triton.jit
def clear_pending(pending: Paged, state: tl.tensor, head: tl.tensor, sizes: LayerSizes) -> None:
    tl.store(_locate_pending(pending, state, head, 0, True, sizes), 0.0)


@triton.jit
def _locate_cells(
    ssm_state: Paged, state: tl.tensor, head: tl.tensor, value: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, tl.tensor]":
    MATRIX: tl.constexpr = sizes.key_dim * sizes.value_dim
    key = tl.arange(0, sizes.key_tile)[:, None]
    has_cell = (key < sizes.key_dim) & (value < sizes.value_dim)[None, :]
    return locate(ssm_state, state, head * MATRIX, key * sizes.value_dim + value[None, :], has_cell, MATRIX), has_cell


@triton.jit
def _locate_pending(
    pending: Paged, state: tl.tensor, head: tl.tensor, elements: tl.tensor, wanted: tl.tensor, sizes: LayerSizes
) -> tl.tensor:
    WIDTH: tl.constexpr = PENDING_HEADER + MAX_PENDING * (sizes.key_dim + sizes.value_dim)
    return locate(pending, state, head * WIDTH, elements, wanted, WIDTH)


@triton.jit
def _load_pending(
    pending: Paged, state: tl.tensor, head: tl.tensor, elements: tl.tensor, wanted: tl.tensor, sizes: LayerSizes
) -> tl.tensor:
    return tl.load(_locate_pending(pending, state, head, elements, wanted, sizes), wanted, 0.0)


@triton.jit
def _load_update(
    pending: Paged, state: tl.tensor, head: tl.tensor, index: tl.tensor, value: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, tl.tensor]":
    """k, and the columns `value` of what was written. Loaded as two vectors, they would impose their layout."""
    VALUES: tl.constexpr = value.shape[0]
    is_k = tl.arange(0, 2)[:, None] == 0
    element = tl.arange(0, sizes.head_tile)[None, :]
    column = element + tl.min(value)
    wanted = tl.where(is_k, element < sizes.key_dim, (element < VALUES) & (column < sizes.value_dim))
    first = index * (sizes.key_dim + sizes.value_dim) + PENDING_HEADER
    both = _load_pending(pending, state, head, first + tl.where(is_k, element, column + sizes.key_dim), wanted, sizes)
    k, written = tl.split(both.T)
    return shorten(k, sizes.key_tile), shorten(written, VALUES)
