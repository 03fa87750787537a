"""Matmuls with quantized weights, on any card. Reading the weights bounds small steps, and tensor cores large ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import reference
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.tiles import WeightTensors, accumulate, describe, load_row_units, load_weights
from banyan_kernel.tuning import multiprocessors, tiling
from banyan_kernel.weights import NVFP4_BLOCK, Coded, Int4, Nvfp4, Rounded, Weight

LEAST_INPUTS = 512  # in a split
MAX_SPLITS = 8
UNPACKED_ROWS = 16  # by one block
UNPACKED_INPUTS = 256


def multiply(x: Tensor | Rounded, weight: Weight, bias: Tensor | None, may_split: bool = False) -> Tensor:
    """[splits, tokens, outputs], whose sum is x @ weight.T + bias. The inputs are split only if `may_split`."""
    if not isinstance(weight, Coded):
        return reference.multiply(x, weight, bias)
    source = x.operand() if isinstance(x, Rounded) else x.contiguous()
    x_scales = x.scales.T.contiguous() if isinstance(x, Rounded) else None
    if isinstance(weight, Int4):
        source = weight.ordered(source)
    tokens = len(source)
    outputs, inputs = weight.shape
    tiles = tiling(source.device, tokens, x.dtype)
    described = describe(weight, tiles.tile)
    grid = triton.cdiv(tokens, tiles.rows) * triton.cdiv(outputs, described["COLUMNS"])
    splits = 1
    if may_split:
        filling = tiles.blocks_per_sm * multiprocessors(source.device) // grid
        splits = max(1, min(filling, inputs // LEAST_INPUTS, MAX_SPLITS))
    out = source.new_empty(splits, tokens, outputs, dtype=x.dtype)
    _matmul[(grid, splits)](
        source, x_scales, bias, out, tokens, outputs, inputs, tiles.rows, **described, **chained(out)
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor, x_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, weight: tl.tensor, scales: tl.tensor,
    row_scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, FLIPPED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    # The tiles of one panel of weights are neighbours, so that the panel leaves memory once.
    tiles = tl.cdiv(tokens, ROWS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    token = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.program_id(0) // tiles * COLUMNS + tl.arange(0, COLUMNS)
    row = (column % OUTPUTS).to(tl.int64)
    sums = accumulate(
        x, x_scales, tokens, token, token < tokens, None, weight, scales, row_scales, row, row // BLOCK_ROWS,
        STEPS * split // splits, STEPS * (split + 1) // splits, KIND, GROUP, INPUTS, ROWS, COLUMNS, STEP, FLIPPED,
    )  # fmt: skip
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + row).to(tl.float32), 0.0)[None, :]
    target = out + (split * tokens + token)[:, None] * OUTPUTS + column[None, :]
    tl.store(target, sums, (token < tokens)[:, None] & (column < OUTPUTS)[None, :])


def unpack_int4(weight: Int4) -> Tensor:
    """The weights in the model's dtype, with their columns as they are stored."""
    return _expand(weight, "int4", weight.group, weight.groups.dtype)


def unpack_nvfp4(weight: Nvfp4, dtype: torch.dtype) -> Tensor:
    return _expand(weight, "nvfp4", NVFP4_BLOCK, dtype)


def _expand(weight: Int4 | Nvfp4, kind: str, group: int, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    out = weight.words.new_empty(outputs, inputs, dtype=dtype)
    grid = triton.cdiv(outputs, UNPACKED_ROWS), triton.cdiv(inputs, UNPACKED_INPUTS)
    _unpack[grid](*WeightTensors.of(weight), out, kind, group, outputs, inputs, UNPACKED_ROWS, UNPACKED_INPUTS)
    return out


@triton.jit
def _unpack(
    words: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, out: tl.tensor, KIND: tl.constexpr,
    GROUP: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)
    step = tl.program_id(1)
    found = load_weights(words, scales, row, step, KIND, GROUP, INPUTS, COLUMNS, STEP)
    if KIND == "nvfp4":
        found = found.to(tl.float32) * load_row_units(row_scales, row)[:, None]
    element = step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + row[:, None] * INPUTS + element, found, element < INPUTS)
