"""Launches paged_attention.cu, which stands in for the Triton kernel on wide items."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.tuning import Persistent, multiprocessors, tuning

THREADS = 384
WARPGROUP_ROWS = 64
SHARED_BYTES = 226 << 10  # what a block may have, less its barriers and jobs
LINE_BYTES = 2 * LINE
VALUE_DIMS = (64, 128, 256, 512)
LEAST_BUFFERS = 3  # one block's values and the next one's keys are in use while a third tile arrives
LONG_STEP = 2048  # from this many tokens on, items go through the KV heads in sweeps


class HeadTiling(NamedTuple):
    """How heads of one size use a multiprocessor. attention_layout.cuh lays out the same parts."""

    rows: int  # (token, head) pairs in a job
    keys: int  # in a block
    buffers: int  # for 16-bit tiles
    fp8_buffers: int  # for tiles as an FP8 cache holds them
    shared_bytes: int


def tiling(head_dim: int, value_dim: int, fp8: bool, ring_bytes: int) -> HeadTiling:
    is_halved = value_dim > 256
    rows = WARPGROUP_ROWS if is_halved else 2 * WARPGROUP_ROWS
    if is_halved:
        keys = 32
    elif head_dim > 128:
        keys = 64
    else:
        keys = 128
    handover_bytes = 128 * (keys + 8) if is_halved else 0
    fixed_bytes = rows * head_dim * 2 + handover_bytes
    room = min(ring_bytes, SHARED_BYTES - fixed_bytes)

    tile_bytes = keys * head_dim * 2
    fp8_tile_bytes = keys * _copied_lines(head_dim, fp8=True) * LINE_BYTES
    buffers = LEAST_BUFFERS if fp8 else room // tile_bytes
    fp8_buffers = (room - buffers * tile_bytes) // fp8_tile_bytes if fp8 else 0
    shared_bytes = fixed_bytes + buffers * tile_bytes + fp8_buffers * fp8_tile_bytes
    return HeadTiling(rows, keys, buffers, fp8_buffers, shared_bytes)


def _copied_lines(head_dim: int, fp8: bool) -> int:
    lines = head_dim // LINE
    return (lines + 1) // 2 if fp8 else lines


def settings(device: torch.device) -> Persistent:
    persistent = tuning(device).persistent
    assert persistent is not None
    return persistent


def tiling_for(variant: AttentionVariant) -> HeadTiling:
    value_dim = variant.latent_dim or variant.head_dim
    return tiling(variant.head_dim, value_dim, variant.kv_dtype.itemsize == 1, settings(variant.device).ring_bytes)


def latent_bundles(heads: int, rows: int) -> int:
    """MLA's heads go in equal bundles that fit a job's rows. Each bundle stands in for a KV head."""
    return next(bundles for bundles in range(1, heads + 1) if heads % bundles == 0 and heads // bundles <= rows)


def takes_heads(head_dim: int, value_dim: int) -> bool:
    return head_dim % LINE == 0 and value_dim in VALUE_DIMS and value_dim <= head_dim


def supports(variant: AttentionVariant) -> bool:
    if tuning(variant.device).persistent is None or variant.bias:
        return False
    if variant.dtype not in (torch.bfloat16, torch.float16):
        return False
    if not takes_heads(variant.head_dim, variant.latent_dim or variant.head_dim):
        return False
    tiles = tiling_for(variant)
    fp8 = variant.kv_dtype.itemsize == 1
    copies = max(1, tiles.keys // variant.page_size) * _copied_lines(variant.head_dim, fp8)
    return (
        variant.page_size >= 8  # a copy fills whole periods of the swizzle
        and copies <= 32  # each lane of the producer makes one
        and tiles.buffers >= LEAST_BUFFERS
        and (tiles.fp8_buffers >= 2 or not fp8)
        and (variant.latent_dim is not None or variant.heads // variant.kv_heads <= tiles.rows)
    )


def macros(
    q: Tensor, keys: Tensor, values: Tensor, tiles: HeadTiling, *, window: int | None, capped: bool, trees: bool
) -> dict[str, int]:
    _, heads, head_dim = q.shape
    _, kv_heads, page_size, value_dim = values.shape
    is_latent = not values.is_contiguous()
    if is_latent:
        kv_heads = latent_bundles(heads, tiles.rows)
    return {
        "fp16": q.dtype == torch.float16,
        "latent": is_latent,
        "kv_heads": kv_heads,
        "group": heads // kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "page_size": page_size,
        "keys": tiles.keys,
        "buffers": tiles.buffers,
        "fp8_buffers": tiles.fp8_buffers,
        "window": window or 0,
        "capped": capped,
        "trees": trees,
    }


def run(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    work: WorkList,
    outputs: tuple[Tensor, Tensor, Tensor],
    *,
    cap: float | None,
    sinks: Tensor | None,
    gates: Tensor | None,
) -> None:
    """`outputs` are the whole results, the partial ones, and their log-sums in base 2."""
    tiles = tiling(keys.shape[3], values.shape[3], keys.itemsize == 1, settings(q.device).ring_bytes)
    defined = macros(q, keys, values, tiles, window=window, capped=bool(cap), trees=work.skips is not None)
    launch = kernel("paged_attention", THREADS, tiles.shared_bytes, False, **defined)

    piece = min(keys.shape[2], tiles.keys, 64)
    caches = (keys, keys if defined["latent"] else values)
    # TMA moves FP8 codes in pairs, as 16-bit elements.
    maps = [box_map(cache.flatten(0, 1).view(q.dtype), piece) for cache in caches]
    launch(
        min(multiprocessors(q.device), work.size.wide_items * defined["kv_heads"]),
        *maps,
        q,
        None if sinks is None else sinks.to(q.dtype),
        gates,
        *outputs,
        work.bounds,
        work.items,
        work.part_starts,
        work.positions,
        work.skips,
        work.pages,
        work.pages.stride(0),
        work.pages.shape[1],
        settings(q.device).sweep if len(q) >= LONG_STEP else 1,
        _counter(q.device),
        float(scale),
        float(cap or 0),
    )


@functools.cache
def _counter(device: torch.device) -> Tensor:
    """The counter from which blocks take their work. Every launch leaves it at 0.

    Launches on one device must not overlap, and the first must not be captured.
    """
    return torch.zeros(1, dtype=torch.int32, device=device)
