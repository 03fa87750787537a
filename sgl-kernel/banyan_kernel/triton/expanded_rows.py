"""Reads a work list's expanded rows, which attention/expansion.py describes, inside a kernel."""

import triton
import triton.language as tl

from banyan_kernel.attention.worklist import WorkItem

COLUMNS = tl.constexpr(len(WorkItem))
FIRST_TOKEN = tl.constexpr(int(WorkItem.FIRST_TOKEN))
TOKENS = tl.constexpr(int(WorkItem.TOKENS))
SLOT = tl.constexpr(int(WorkItem.SLOT))
START = tl.constexpr(int(WorkItem.START))
LANE = tl.constexpr(3)  # their place in `WorkList.bounds`


@triton.jit
def expanded_range(bounds: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """The first of their items, and the one after the last."""
    return tl.load(bounds + LANE), tl.load(bounds + LANE + 1)


@triton.jit
def expanded_row(
    items: tl.tensor, index: tl.tensor, positions: tl.tensor, pages: tl.tensor, pages_stride: int
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """A row's number of keys, its page table in the cache, and its first page in the workspace."""
    item = items + index * COLUMNS
    last_token = tl.load(item + FIRST_TOKEN) + tl.load(item + TOKENS) - 1
    length = tl.load(positions + last_token) + 1
    page_table = pages + tl.load(item + SLOT).to(tl.int64) * pages_stride
    return length, page_table, tl.load(item + START).to(tl.int64)
