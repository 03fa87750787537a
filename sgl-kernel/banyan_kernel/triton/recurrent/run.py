"""Launches the recurrent kernels. Each grid depends only on the step's padded sizes, and its blocks take turns."""

import torch
import triton
from torch import Tensor

from banyan_kernel.state_rows import CHUNK, StateRows
from banyan_kernel.states import PagedState
from banyan_kernel.triton.launch import chained
from banyan_kernel.triton.recurrent.chunked import Prepared, prepare, scan
from banyan_kernel.triton.recurrent.conv import convolve
from banyan_kernel.triton.recurrent.decode import decode
from banyan_kernel.triton.recurrent.layer import Layer, LayerSizes, constants
from banyan_kernel.triton.recurrent.norm import gated_norm
from banyan_kernel.triton.recurrent.states import paged
from banyan_kernel.tuning import multiprocessors, tuning

CONV_TOKENS = 16
CONV_HEADS = 4
SCAN_VALUES = 64  # columns of a state in a block, which are the rows of one warpgroup's matmul


def run_short_rows(
    layer: Layer,
    sizes: LayerSizes,
    rows: StateRows,
    conv_state: PagedState,
    ssm_state: PagedState,
    pending: PagedState | None = None,
) -> None:
    grid = _grid(layer.out, len(rows.short_routes) * sizes.heads, blocks_per_sm=8)
    states = paged(conv_state), paged(ssm_state), paged(pending) if pending else None
    decode[grid](layer, *states, rows, constants(sizes), **chained(layer.out))


def run_long_rows(
    layer: Layer,
    sizes: LayerSizes,
    rows: StateRows,
    conv_state: PagedState,
    ssm_state: PagedState,
    pending: PagedState | None = None,
) -> None:
    if not len(rows.long_routes):
        return
    out = layer.out
    tokens = len(out)
    options = chained(out)
    fixed = constants(sizes)
    conv = paged(conv_state)
    updates = paged(pending) if pending else None
    # float32 tiles leave no room for a second stage.
    stages = 1 if out.dtype == torch.float32 else tuning(out.device).recurrent.scan_stages
    prepared = Prepared(
        mixed=out.new_empty(tokens, sizes.channels),
        solve=out.new_empty(tokens, sizes.heads, CHUNK),
        scores=out.new_empty(tokens, sizes.heads, CHUNK),
        decays=out.new_empty(tokens, sizes.heads, 2, dtype=torch.float32),
    )
    usual_chunks = triton.cdiv(tokens, CHUNK) + 1

    parts = 2 * triton.cdiv(sizes.key_heads, CONV_HEADS) + triton.cdiv(sizes.heads, CONV_HEADS)
    grid = _grid(out, usual_chunks * parts * CHUNK // CONV_TOKENS, blocks_per_sm=16)
    convolve[grid](layer, conv, rows, prepared.mixed, fixed, CONV_TOKENS, CONV_HEADS, **options)

    grid = _grid(out, usual_chunks * sizes.heads, blocks_per_sm=4)
    prepare[grid](layer, conv, rows, prepared, fixed, num_stages=1, **options)

    values = min(SCAN_VALUES, sizes.value_tile)
    grid = _grid(out, len(rows.long_routes) * sizes.heads * triton.cdiv(sizes.value_dim, values), blocks_per_sm=1)
    scan[grid](layer, paged(ssm_state), updates, rows, prepared, fixed, values, stages, **options)

    if sizes.delta_rule:
        grid = _grid(out, usual_chunks * sizes.heads, blocks_per_sm=3)
        gated_norm[grid](layer, updates, rows, fixed, num_warps=8, **options)


def _grid(tensor: Tensor, items: int, blocks_per_sm: int) -> tuple[int]:
    return (min(items, blocks_per_sm * multiprocessors(tensor.device)),)
