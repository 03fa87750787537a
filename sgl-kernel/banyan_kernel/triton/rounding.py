"""Kernels that put a matmul's input in the form that its weights want. Memory bounds them on large steps.

Rounding to FP8 takes the matmul's prologue along. A block takes a token, or a stretch of one if nothing spans it all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.experts import MX_SPAN
from banyan_kernel.fusion import Gated, Normed, rows_of
from banyan_kernel.triton.launch import chained, follow, release, wait
from banyan_kernel.triton.pointwise import activate, add_and_norm, parts_of
from banyan_kernel.weights import E4M3_MAX, LEAST_RANGE, Rounded

LARGEST = tl.constexpr(E4M3_MAX)
LEAST = tl.constexpr(LEAST_RANGE)
STRETCH = 1024  # inputs


def round_input(x: Tensor | Normed | Gated, span: int, scale: Tensor | None, keeps_remainders: bool = False) -> Rounded:
    """As `reference.round_input`, for a span that is the whole width or a power of two."""
    source = rows_of(x).contiguous()
    activation = x.activation if isinstance(x, Gated) else None
    tokens = len(source)
    width = source.shape[1] // 2 if activation else source.shape[1]
    pending = x.stream.pending if isinstance(x, Normed) else None
    norm = (x.weight, x.bias, x.eps) if isinstance(x, Normed) else (None, None, 0.0)
    codes = source.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    remainders = torch.empty_like(codes) if keeps_remainders else None
    scales = source.new_empty(triton.cdiv(width, span), tokens, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    if span < width and not isinstance(x, Normed):
        block = min(block, max(span, STRETCH))
    _round[tokens, triton.cdiv(width, block)](
        source, *parts_of(pending), *norm, activation, scale, codes, remainders, scales, width, block,
        block if span >= width else span, num_warps=min(16, max(1, block // 256)), **chained(source),
    )  # fmt: skip
    return Rounded(codes, scales.T, source.dtype, remainders)


@triton.jit
def _round(
    source: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, weight: tl.tensor, bias: tl.tensor,
    eps: tl.float32, ACTIVATION: tl.constexpr, fixed: tl.tensor, codes: tl.tensor, remainders: tl.tensor,
    scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    if weight is not None:
        gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
        wait(CHAINED)
        x, _ = add_and_norm(source, pending, stride, PARTS, gain, bias, eps, WIDTH, BLOCK)
    elif ACTIVATION is not None:
        wait(CHAINED)
        gate = source + token * 2 * WIDTH + column
        up = tl.load(gate + WIDTH, inside, 0.0).to(tl.float32)
        x = activate(tl.load(gate, inside, 0.0).to(tl.float32), up, ACTIVATION)
    else:
        wait(CHAINED)
        x = tl.load(source + token * WIDTH + column, inside, 0.0).to(tl.float32)

    spans = x.reshape(BLOCK // SPAN, SPAN)
    span = tl.program_id(1) * (BLOCK // SPAN) + tl.arange(0, BLOCK // SPAN)
    # 16-bit values often lie just between two codes, and exact division sends them the way that the twin does.
    largest = tl.maximum(tl.max(tl.abs(spans), 1), LEAST)
    scale = tl.div_rn(largest, LARGEST) if fixed is None else tl.load(fixed + 0 * span)
    tl.store(scales + span * tl.num_programs(0) + token, scale, span * SPAN < WIDTH)
    scaled = tl.clamp(spans * tl.div_rn(1.0, scale)[:, None], -LARGEST, LARGEST).reshape(BLOCK)
    rounded = scaled.to(tl.float8e4nv)
    tl.store(codes + token * WIDTH + column, rounded, inside)
    if remainders is not None:
        tl.store(remainders + token * WIDTH + column, scaled - rounded.to(tl.float32), inside)


def interleave(x: Tensor) -> Tensor:
    """As `reference.interleave`, for contiguous x [tokens, inputs]."""
    tokens, width = x.shape
    padded = triton.cdiv(width, MX_SPAN) * MX_SPAN
    out = x.new_empty(tokens, padded)
    _interleave[tokens, triton.cdiv(padded, STRETCH)](x, out, width, padded, STRETCH, num_warps=2, **chained(x))
    return out


@triton.jit
def _interleave(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    spans = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).reshape(BLOCK // 128, 4, 4, 2, 4)
    tl.store(out + token * PADDED + column, spans.permute(0, 2, 4, 1, 3).reshape(BLOCK), column < PADDED)
