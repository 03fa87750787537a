"""Where a cache is compressed, long chunks attend to keys and values that are expanded from it, in a workspace.

In MLA's latent space, a score and its value cost over twice the arithmetic. In an FP8 cache they cost a third more
time, since every tile of queries widens the keys anew. Expanding a key pays off after a few hundred queries, so rows
with that many new tokens are expanded. The work list has two more kinds of item for such rows, and so one captured
graph serves any mix of them:

- An expanded row says that a slot's keys go to the workspace's pages START:END.
- An expanded tile is an item over the workspace. Its SLOT is the first page of its row, and it is never cut.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import (
    NO_WORK,
    Ints,
    KernelLane,
    Schedule,
    WorkItem,
    WorkList,
    WorkPlanner,
    WorkSize,
    cdiv_each,
    narrow_to_tiles,
)
from banyan_kernel.devices import kernels_for
from banyan_kernel.mla import Expansion
from banyan_kernel.sizes import cdiv, round_up

PAGE_SIZE = 128  # in the workspace
LEAST_TOKENS = 384  # a row with fewer is never expanded, so graphs for smaller steps launch nothing for it

# Estimated times for an FP8 cache on an H100, where attention over it runs at 3/4 of the 16-bit rate.
FP8_SCORE_COST = 4  # of one query against one key in the cache
WIDE_SCORE_COST = 3  # of the same against a widened key
WIDENING_COST = 1300  # of copying one KV head's key and value to the workspace, at the memory's bandwidth


class Workspace(NamedTuple):
    size: int  # in bytes
    heads: int
    key_dim: int
    value_dim: int

    @property
    def pages(self) -> int:
        return self.size // (self.heads * PAGE_SIZE * (self.key_dim + self.value_dim) * 2)


@dataclass(frozen=True)
class Costs:
    """For one key and one head, in any one unit."""

    in_place: int  # with one query
    expanded: int  # with one query
    expanding: int

    @classmethod
    def of(cls, variant: AttentionVariant) -> "Costs":
        if variant.expanded_dims is None:  # an FP8 cache
            widening = WIDENING_COST * variant.kv_heads // variant.heads
            return cls(in_place=FP8_SCORE_COST, expanded=WIDE_SCORE_COST, expanding=widening)
        assert variant.latent_dim is not None
        own_width = sum(variant.expanded_dims)
        rotary = variant.head_dim - variant.latent_dim
        return cls(  # in multiplications
            in_place=variant.head_dim + variant.latent_dim,
            expanded=own_width,
            expanding=variant.latent_dim * (own_width - rotary),
        )


@dataclass(frozen=True, kw_only=True)
class ExpandingPlanner(WorkPlanner):
    expanded: KernelLane
    costs: Costs
    workspace_pages: int

    @classmethod
    def around(
        cls, in_place: WorkPlanner, expanded: KernelLane, variant: AttentionVariant, workspace: Workspace
    ) -> "WorkPlanner":
        inherited = {field.name: getattr(in_place, field.name) for field in fields(WorkPlanner)}
        return cls(**inherited, expanded=expanded, costs=Costs.of(variant), workspace_pages=workspace.pages)

    def largest_size(self, tokens: int, rows: int) -> WorkSize:
        return super().largest_size(tokens, rows)._replace(expanded_items=self._most_expanded_items(tokens))

    def usual_sizes(self, tokens: int, rows: int) -> list[WorkSize]:
        most = self._most_expanded_items(tokens)
        return [size._replace(expanded_items=most) for size in super().usual_sizes(tokens, rows)]

    def _most_expanded_items(self, tokens: int) -> int:
        rows = tokens // LEAST_TOKENS
        if not rows or not self.causal:
            return 0
        return tokens // self.expanded.tokens + 2 * rows

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        expands = self._choose_rows(counts, ends)
        if not (self.causal and expands.any()):
            return super().plan(slots, counts, ends, shared)
        others = self._plan_others(slots, counts, ends, shared, expands)

        rows = np.full((expands.sum(), len(WorkItem)), -1, np.int64)
        pages = cdiv_each(ends[expands], PAGE_SIZE)
        rows[:, WorkItem.FIRST_TOKEN] = (counts.cumsum() - counts)[expands]
        rows[:, WorkItem.TOKENS] = counts[expands]
        rows[:, WorkItem.SLOT] = slots[expands]
        rows[:, WorkItem.START] = pages.cumsum() - pages
        rows[:, WorkItem.END] = pages.cumsum()
        tiles = self._expanded_tiles(rows, ends[expands])
        items = np.concatenate([others.items, tiles, rows])
        return others._replace(items=items, expanded_tiles=len(tiles), expanded_rows=len(rows))

    def _choose_rows(self, counts: Ints, ends: Ints) -> Ints:
        """Marks the rows that gain by expansion, as far as the workspace holds them. The longest chunks come first."""
        expands = np.zeros(len(counts), bool)
        free_pages = self.workspace_pages
        for row in sorted(np.flatnonzero(counts >= LEAST_TOKENS), key=lambda row: -counts[row]):
            pages = cdiv(int(ends[row]), PAGE_SIZE)
            if pages <= free_pages and self._gains(int(counts[row]), int(ends[row])):
                expands[row] = True
                free_pages -= pages
        return expands

    def _gains(self, count: int, end: int) -> bool:
        keys_seen = end - count // 2  # by a token, on average
        wave = self.expanded.capacity * self.expanded.tokens
        padded_count = round_up(count, wave)  # expanded tiles are not cut, so their last wave takes its whole time
        expanded = end * self.costs.expanding + padded_count * keys_seen * self.costs.expanded
        return expanded < count * keys_seen * self.costs.in_place

    def _plan_others(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int], expands: Ints) -> Schedule:
        """Plans the rows that stay in the cache, as if they were alone, and gives them back their tokens."""
        part_starts = np.zeros(counts.sum() + 1, np.int64)
        stays = ~expands
        if not stays.any():
            return NO_WORK._replace(part_starts=part_starts)
        adjacent_shared = np.array(shared) * np.roll(stays, 1)  # a span's tokens have to be adjacent
        schedule = super().plan(slots[stays], counts[stays], ends[stays], adjacent_shared[stays].tolist())
        tokens = np.flatnonzero(stays.repeat(counts))
        schedule.items[:, WorkItem.FIRST_TOKEN] = tokens[schedule.items[:, WorkItem.FIRST_TOKEN]]
        part_starts[tokens + 1] = np.diff(schedule.part_starts)
        return schedule._replace(part_starts=part_starts.cumsum())

    def _expanded_tiles(self, rows: Ints, ends: Ints) -> Ints:
        size = self.expanded.tokens
        tiles_in_row = cdiv_each(rows[:, WorkItem.TOKENS], size)
        tiles = rows.repeat(tiles_in_row, 0)
        after = narrow_to_tiles(tiles, tiles_in_row, size)
        tiles[:, WorkItem.SLOT] = tiles[:, WorkItem.START]
        tiles[:, WorkItem.START] = 0
        tiles[:, WorkItem.END] = ends.repeat(tiles_in_row) - after
        return tiles[np.argsort(-tiles[:, WorkItem.END], kind="stable")]


def attend_expanded(
    attend: Callable[..., Tensor],
    absorbed: Tensor,
    rows: Tensor,
    scale: float,
    work: WorkList,
    expansion: Expansion,
    out: Tensor,
    workspace_bytes: int,
) -> None:
    """Fills `out` at the tokens of expanded rows. `absorbed` has the rotated part of their queries."""
    rank = expansion.weight.shape[2]
    q = torch.cat([expansion.queries, absorbed[..., rank:]], 2)
    _, heads, key_dim = q.shape
    keys, values, page_table = _allocate(Workspace(workspace_bytes, heads, key_dim, out.shape[2]), q.dtype, q.device)
    kernels_for(q).expand_latents(rows, expansion.weight, work, keys, values)
    attend(q, keys, values, scale, None, _tiles_of(work, page_table), out=out)


def attend_widened(
    attend: Callable[..., Tensor],
    q: Tensor,
    cached: tuple[Tensor, Tensor],
    scale: float,
    work: WorkList,
    out: Tensor,
    workspace_bytes: int,
) -> None:
    """Fills `out` at the tokens of expanded rows, from the `cached` keys and values in FP8."""
    _, kv_heads, _, head_dim = cached[0].shape
    keys, values, page_table = _allocate(Workspace(workspace_bytes, kv_heads, head_dim, head_dim), q.dtype, q.device)
    kernels_for(q).widen_pages(cached, work, keys, values)
    attend(q, keys, values, scale, None, _tiles_of(work, page_table), out=out)


def _tiles_of(work: WorkList, page_table: Tensor) -> WorkList:
    """The expanded tiles, as the wide items of a list of their own."""
    size = WorkSize(work.size.expanded_items, narrow_items=0, parts=0)
    return replace(work, bounds=work.bounds[2:], pages=page_table, size=size, skips=None)


@functools.cache
def _allocate(workspace: Workspace, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values, and a page table whose row s counts up from s. Graphs and eager steps share them."""
    _, heads, key_dim, value_dim = workspace
    pages = workspace.pages
    keys = torch.empty(pages, heads, PAGE_SIZE, key_dim, dtype=dtype, device=device)
    values = torch.empty(pages, heads, PAGE_SIZE, value_dim, dtype=dtype, device=device)
    page_table = torch.arange(2 * pages, dtype=torch.int32, device=device).unfold(0, pages, 1)
    return keys, values, page_table
