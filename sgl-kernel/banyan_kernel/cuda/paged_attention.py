"""Launches paged_attention.cu, which stands in for the Triton kernel on wide items."""

import functools
import math

import torch
from torch import Tensor

from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.tuning import Persistent, multiprocessors, tuning

ROWS = Persistent.rows  # (token, head) pairs in a tile, and keys in a block
LONG_STEP = 2048  # from this many tokens on, items go through the KV heads in sweeps


def supports(variant: AttentionVariant) -> bool:
    is_plain = not (variant.soft_cap or variant.sinks or variant.bias) and variant.latent_dim is None
    return (
        is_plain
        and tuning(variant.device).persistent is not None
        and variant.kv_dtype in (torch.bfloat16, torch.float16)
        and variant.head_dim in (64, 128)
        and variant.page_size >= 8
        and variant.heads // variant.kv_heads <= ROWS
    )


def run(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, work: WorkList, *outputs: Tensor
) -> None:
    """`outputs` are the whole results, the partial ones, and their log-sums in base 2."""
    (tokens, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, keys.shape
    settings, tile_bytes = tuning(q.device).persistent, ROWS * head_dim * 2
    assert settings is not None
    buffers = settings.ring_bytes // tile_bytes
    launch = kernel(
        "paged_attention", 384, (buffers + 1) * tile_bytes, fp16=q.dtype == torch.float16, kv_heads=kv_heads,
        group=heads // kv_heads, head_dim=head_dim, page_size=page_size, window=window or 0, buffers=buffers,
        trees=work.skips is not None,
    )  # fmt: skip
    maps = (box_map(cache.flatten(0, 1), min(page_size, LINE)) for cache in (keys, values))
    launch(
        min(multiprocessors(q.device), work.size.wide_items * kv_heads), *maps, q, *outputs, work.bounds, work.items,
        work.part_starts, work.positions, work.skips, work.pages, work.pages.stride(0), work.pages.shape[1],
        settings.sweep if tokens >= LONG_STEP else 1, _counter(q.device), scale * math.log2(math.e),
    )  # fmt: skip


@functools.cache
def _counter(device: torch.device) -> Tensor:
    """Every launch leaves it at 0. Launches on one device must not overlap, and the first must not be captured."""
    return torch.zeros(1, dtype=torch.int32, device=device)
