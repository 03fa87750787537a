"""Products that no CUDA kernel of ours takes. Plain weights go to cuBLAS, and so do many tokens if it can."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import reference
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.tiles import accumulate, describe, load_weights
from banyan_kernel.tuning import multiprocessors, tiling
from banyan_kernel.weights import Fp8, Int4, Rounded, Weight

LEAST_INPUTS = 512  # in a split


def multiply(x: Tensor | Rounded, weight: Weight, bias: Tensor | None, may_split: bool = False) -> Tensor:
    if not isinstance(weight, Fp8 | Int4):
        return reference.multiply(x, weight, bias)
    source, x_scales = (x.operand(), x.scales) if isinstance(x, Rounded) else (x.contiguous(), None)
    source = weight.ordered(source) if isinstance(weight, Int4) else source
    tokens, (outputs, inputs) = len(source), weight.shape
    tiles = tiling(source.device, tokens, x.dtype)
    if tiles.yields and isinstance(weight, Int4):
        return F.linear(source, _expand(weight), bias)[None]
    if tiles.yields and isinstance(weight, Fp8) and isinstance(x, Rounded) and _suits_cublas(x, weight):
        scales = x.scales, weight.scales.T
        return torch._scaled_mm(source, weight.codes.T, *scales, bias, out_dtype=x.dtype, use_fast_accum=True)[None]
    described = describe(weight, tiles.product)
    grid = triton.cdiv(tokens, tiles.rows) * triton.cdiv(outputs, described["COLUMNS"])
    wanted = tiles.blocks_per_sm * multiprocessors(source.device) // grid
    splits = max(1, min(wanted, inputs // LEAST_INPUTS, 8)) if may_split else 1
    out = source.new_empty(splits, tokens, outputs, dtype=x.dtype)
    _product[(grid, splits)](
        source, x_scales, bias, out, tokens, outputs, inputs, tiles.rows, **described, **chained(out)
    )
    return out


def _suits_cublas(x: Rounded, weight: Fp8) -> bool:
    return x.dtype == torch.bfloat16 and x.scales.shape[1] == 1 and not any(size % 16 for size in weight.shape)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor, x_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, weight: tl.tensor, scales: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, FLIPPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    # The tiles of one panel of weights are neighbours, so that the panel leaves memory once.
    tiles, split, splits = tl.cdiv(tokens, ROWS), tl.program_id(1), tl.num_programs(1)
    token = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.program_id(0) // tiles * COLUMNS + tl.arange(0, COLUMNS)
    row = (column % OUTPUTS).to(tl.int64)
    sums = accumulate(
        x, x_scales, token, token < tokens, None, weight, scales, row, STEPS * split // splits,
        STEPS * (split + 1) // splits, KIND, GROUP, INPUTS, ROWS, COLUMNS, STEP, FLIPPED,
    )  # fmt: skip
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + row).to(tl.float32), 0.0)[None, :]
    target = out + (split * tokens + token)[:, None] * OUTPUTS + column[None, :]
    tl.store(target, sums, (token < tokens)[:, None] & (column < OUTPUTS)[None, :])


def _expand(weight: Int4) -> Tensor:
    """The weights in the model's dtype, with their columns as they are stored."""
    (outputs, inputs), out = weight.shape, weight.groups.new_empty(weight.shape)
    grid = triton.cdiv(outputs, 16), triton.cdiv(inputs, 256)
    _unpack[grid](weight.words, weight.groups, out, weight.group, outputs, inputs, 16, 256)
    return out


@triton.jit
def _unpack(
    words: tl.tensor, groups: tl.tensor, out: tl.tensor,
    GROUP: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, step = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1), tl.program_id(1)
    found = load_weights(words, groups, row.to(tl.int64), step, "int4", GROUP, INPUTS, COLUMNS, STEP)
    element = step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * INPUTS + element, found, element < INPUTS)
