"""Merges attention's partial results by their log-sums, which are in base 2.

A few tokens have many parts each, and latency bounds their merge. Many tokens have few, and instructions bound it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.triton.launch import chained, release, wait

NOTHING = tl.constexpr(-1e30)  # the peak of a row that has seen no key. It is finite, so no difference is NaN.
FEW_TOKENS = 16
COLUMNS_IN_BLOCK = 64
PARTS_AT_ONCE = 32
WARPS = 2


def merge(out: Tensor, partials: Tensor, log_sums: Tensor, part_starts: Tensor) -> None:
    """Fills `out` [tokens, heads, head_dim] at the tokens that have parts."""
    tokens, heads, head_dim = out.shape
    arguments = out, partials, log_sums, part_starts, heads, head_dim
    if tokens <= FEW_TOKENS:
        grid = tokens, heads, triton.cdiv(head_dim, COLUMNS_IN_BLOCK)
        _merge_many_parts[grid](
            *arguments, COLUMNS=COLUMNS_IN_BLOCK, PARTS=PARTS_AT_ONCE, num_warps=WARPS, **chained(out)
        )
        return
    bundle = math.gcd(heads, 4)
    block_dim = triton.next_power_of_2(head_dim)
    grid = tokens, heads // bundle, 1
    _merge_few_parts[grid](*arguments, BUNDLE=bundle, DIM=block_dim, PARTS=2, num_warps=2, **chained(out))


@triton.jit
def _merge_many_parts(
    out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, part_starts: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes some columns of one head, and reads many parts at once."""
    release(CHAINED)
    token = tl.program_id(0)
    head = tl.program_id(1)
    start = tl.load(part_starts + token)
    end = tl.load(part_starts + token + 1)
    if start == end:
        if token == 0:
            wait(CHAINED)
        return
    wait(CHAINED)
    element = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = tl.zeros([1, COLUMNS], tl.float32)
    peak = tl.full([1, 1], NOTHING, tl.float32)
    mass = tl.zeros([1, 1], tl.float32)
    for first in range(start, end, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        row = part.to(tl.int64) * HEADS + head
        partial = tl.load(partials + row * HEAD_DIM + element, (part < end) & (element < HEAD_DIM), 0.0)
        log_sum = tl.load(log_sums + row, part < end, -float("inf"))
        higher = tl.maximum(peak, tl.max(log_sum, 0, keep_dims=True))
        weight = tl.exp2(log_sum - higher)
        fade = tl.exp2(peak - higher)
        result = result * fade + tl.sum(partial.to(tl.float32) * weight, 0, keep_dims=True)
        mass = mass * fade + tl.sum(weight, 0, keep_dims=True)
        peak = higher
    tl.store(out + (token * HEADS + head) * HEAD_DIM + element, result / mass, element < HEAD_DIM)


@triton.jit
def _merge_few_parts(
    out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, part_starts: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BUNDLE: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes a bundle of whole heads."""
    release(CHAINED)
    token = tl.program_id(0)
    start = tl.load(part_starts + token)
    end = tl.load(part_starts + token + 1)
    if start == end:
        if token == 0:
            wait(CHAINED)
        return
    wait(CHAINED)
    head = tl.program_id(1) * BUNDLE + tl.arange(0, BUNDLE)[:, None]
    element = tl.arange(0, DIM)[None, :]
    result = tl.zeros([BUNDLE, DIM], tl.float32)
    peak = tl.full([BUNDLE, 1], NOTHING, tl.float32)
    mass = tl.zeros([BUNDLE, 1], tl.float32)
    for first in range(start, end, PARTS):
        for offset in tl.static_range(PARTS):  # unrolled, so that the loads are in flight together
            row = tl.cast(first + offset, tl.int64) * HEADS + head
            real = first + offset < end
            log_sum = tl.load(log_sums + row, real, -float("inf"))
            partial = tl.load(partials + row * HEAD_DIM + element, real & (element < HEAD_DIM), 0.0).to(tl.float32)
            higher = tl.maximum(peak, log_sum)
            weight = tl.exp2(log_sum - higher)
            fade = tl.exp2(peak - higher)
            result = result * fade + partial * weight
            peak = higher
            mass = mass * fade + weight
    tl.store(out + (token.to(tl.int64) * HEADS + head) * HEAD_DIM + element, result / mass, element < HEAD_DIM)
