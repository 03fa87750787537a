"""Copies the expanded rows of an FP8 cache to a workspace of 16 bits. Memory bounds it."""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.triton.expanded_rows import expanded_range, expanded_row
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.tuning import multiprocessors

BLOCKS_PER_SM = 8
TASK_KEYS = 16


def widen_pages(cached: tuple[Tensor, Tensor], work: WorkList, keys: Tensor, values: Tensor) -> None:
    """As `reference.widen_pages`. A fixed number of blocks share out the work, whose size only the device knows."""
    cached_keys, cached_values = cached
    _, kv_heads, page_size, head_dim = cached_keys.shape
    _widen[(multiprocessors(keys.device) * BLOCKS_PER_SM,)](
        cached_keys, cached_values, keys, values, work.bounds, work.items, work.positions, work.pages,
        work.pages.stride(0),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAGE=page_size,
        WIDE_PAGE=keys.shape[2],
        KEYS=TASK_KEYS,
        **chained(keys),
    )  # fmt: skip


@triton.jit
def _widen(
    cached_keys: tl.tensor, cached_values: tl.tensor, keys: tl.tensor, values: tl.tensor, bounds: tl.tensor,
    items: tl.tensor, positions: tl.tensor, pages: tl.tensor, pages_stride: int, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, WIDE_PAGE: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A task is KEYS keys of one head, with their values."""
    follow(CHAINED)
    element = tl.arange(0, HEAD_DIM)[None, :]
    first_item, end_item = expanded_range(bounds)
    for index in range(first_item, end_item):
        length, page_table, first_page = expanded_row(items, index, positions, pages, pages_stride)
        for task in range(tl.program_id(0), tl.cdiv(length, KEYS) * KV_HEADS, tl.num_programs(0)):
            head = task % KV_HEADS
            key = task // KV_HEADS * KEYS + tl.arange(0, KEYS)[:, None]
            exists = key < length
            page = tl.load(page_table + key // PAGE, exists, 0).to(tl.int64)
            source = ((page * KV_HEADS + head) * PAGE + key % PAGE) * HEAD_DIM + element
            wide_page = first_page + key // WIDE_PAGE
            target = ((wide_page * KV_HEADS + head) * WIDE_PAGE + key % WIDE_PAGE) * HEAD_DIM + element
            key_codes = tl.load(cached_keys + source)
            value_codes = tl.load(cached_values + source)
            tl.store(keys + target, key_codes.to(tl.float32), exists)
            tl.store(values + target, value_codes.to(tl.float32), exists)
