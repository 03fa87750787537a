"""A product's prologue and the rounding of its result to FP8, as one kernel. A block takes a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.fusion import Gated, Input, Normed, rows_of
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import activate, add_and_norm, parts_of
from banyan_kernel.weights import E4M3_MAX, LEAST_RANGE, Rounded

LARGEST, LEAST = tl.constexpr(E4M3_MAX), tl.constexpr(LEAST_RANGE)


def round_input(x: Input, span: int, scale: Tensor | None) -> Rounded:
    """For a span that is the whole width, or a power of two."""
    source, activation = rows_of(x).contiguous(), x.activation if isinstance(x, Gated) else None
    tokens, width = len(source), source.shape[1] // (2 if activation else 1)
    pending, *norm = (x.stream.pending, x.weight, x.bias, x.eps) if isinstance(x, Normed) else (None, None, None, 0.0)
    codes = source.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = source.new_empty(tokens, triton.cdiv(width, span), dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _round[(tokens,)](
        source, *parts_of(pending), *norm, activation, scale, codes, scales, width, block,
        block if span >= width else span, num_warps=min(16, max(1, block // 256)), **chained(source),
    )  # fmt: skip
    return Rounded(codes, scales, source.dtype)


@triton.jit
def _round(
    source: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, weight: tl.tensor, bias: tl.tensor,
    eps: tl.float32, ACTIVATION: tl.constexpr, fixed: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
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

    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    spans, span = x.reshape(BLOCK // SPAN, SPAN), tl.arange(0, BLOCK // SPAN)
    # 16-bit values often lie just between two codes, and exact division sends them the way that the twin does.
    largest = tl.maximum(tl.max(tl.abs(spans), 1), LEAST)
    scale = tl.div_rn(largest, LARGEST) if fixed is None else tl.load(fixed + 0 * span)
    tl.store(scales + token * SPANS + span, scale, span < SPANS)
    rounded = tl.clamp(spans * tl.div_rn(1.0, scale)[:, None], -LARGEST, LARGEST).reshape(BLOCK)
    tl.store(codes + token * WIDTH + column, rounded, inside)
