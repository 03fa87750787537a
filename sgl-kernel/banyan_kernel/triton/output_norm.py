"""The norm after a block, as in Gemma. One kernel adds up a matmul's parts, norms them, and joins them to a stream.

Memory bounds it on large steps, and launch latency on small ones.
"""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import parts_of, sum_parts


def add_normed(total: Tensor | None, parts: Tensor, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    """For contiguous [tokens, hidden] and [parts, tokens, hidden], a block a token."""
    _, tokens, hidden = parts.shape
    out = parts.new_empty(tokens, hidden) if total is None else total
    block = triton.next_power_of_2(hidden)
    _add_normed[(tokens,)](
        out, *parts_of(parts), weight, scale, eps,
        ADDS=total is not None,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
        **chained(out),
    )  # fmt: skip
    return out


@triton.jit
def _add_normed(
    out: tl.tensor, parts: tl.tensor, stride: int, PARTS: tl.constexpr, weight: tl.tensor, scale: tl.tensor,
    eps: tl.float32, ADDS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    wait(CHAINED)
    x = sum_parts(parts + at, inside, stride, PARTS)
    x = x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * gain
    if ADDS:
        x += tl.load(out + at, inside, 0.0).to(tl.float32)
    if scale is not None:
        x *= tl.load(scale).to(tl.float32)
    tl.store(out + at, x, inside)
