"""Cuts one step's attention into work items, on the host.

An item is a tile of adjacent query tokens against one range of one slot's keys. A prefix that many rows
share is a range for all their tokens together, so it is read once and multiplied on tensor cores. A long
range is split to fill the device. A token in several items gets a partial result from each, and these
are merged by log-sum-exp. Ranges are upper bounds: the kernels clip them by the tokens' true positions.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from banyan_kernel.tuning import Persistent, Tile, multiprocessors, tuning

Ints = NDArray[np.int64]

ALIGNMENT = 64  # every range starts at a multiple of this
MAX_NESTING = 4  # shared spans above one row: each costs it a partial result
_SPLITS = np.array([1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 32, 48])[:, None]
_MOST_SPLITS = int(_SPLITS.max())


class Item(IntEnum):
    """The columns of an item."""

    FIRST_TOKEN = 0
    TOKENS = 1
    SLOT = 2
    START = 3
    END = 4
    PART = 5  # which of its tokens' partial results this is, or -1 for their whole result


class WorkSize(NamedTuple):
    wide_items: int
    narrow_items: int
    parts: int


@dataclass(frozen=True)
class WorkList:
    """A Schedule on the device."""

    bounds: Tensor  # [3]: wide items are items[bounds[0]:bounds[1]], and narrow ones follow up to bounds[2]
    items: Tensor  # [any, len(Item)]
    part_starts: Tensor  # [tokens + 1]: token t's partial results are part_starts[t]:part_starts[t + 1]
    positions: Tensor  # [tokens]: each token's place among its slot's keys
    pages: Tensor  # [slots, pages]
    size: WorkSize  # an upper bound, so that one captured launch serves many steps
    skips: Tensor | None = None  # [tokens] int64, for trees: bit d hides the key d places before the token's own
    places: Tensor | None = None  # [tokens]: where a bias counts distances from, if `positions` are not the true ones


class Schedule(NamedTuple):
    items: Ints  # the wide ones, then the narrow ones, each longest first
    wide_items: int
    part_starts: Ints

    @property
    def size(self) -> WorkSize:
        return WorkSize(self.wide_items, len(self.items) - self.wide_items, int(self.part_starts[-1]))


NO_WORK = Schedule(np.zeros((0, len(Item)), np.int64), 0, np.zeros(1, np.int64))


class Span(NamedTuple):
    """Keys start:end are the same for rows first_row:end_row."""

    first_row: int
    end_row: int
    start: int
    end: int


@dataclass(frozen=True)
class Lane:
    """One of the two kernels, as the planner sees it."""

    tokens: int  # in a tile
    capacity: int  # items that run at once
    overhead: int
    merging: int = 0

    def pieces(self, lengths: Ints) -> Ints:
        """Into how many items to split each range, so that the last of them ends soonest."""
        total, longest = int(lengths.sum()), int(lengths.max())
        if 2 * longest * self.capacity <= total or longest <= ALIGNMENT:
            return np.ones_like(lengths)
        chunks = -(-longest // (_SPLITS * ALIGNMENT)) * ALIGNMENT
        pieces = -(-lengths // chunks)
        # Items near the full size run in waves. Small ones fill the gaps.
        waves = -(-(pieces * (2 * lengths > chunks)).sum(1) // self.capacity)
        evenly = (total + self.overhead * pieces.sum(1)) / self.capacity
        merging = _SPLITS[:, 0] * 2 + self.merging * (_SPLITS[:, 0] > 1)
        cost = np.maximum(evenly, waves * (chunks[:, 0] + self.overhead)) + merging
        cost[pieces.sum(1) > self.most_items(len(lengths))] = np.inf
        return pieces[cost.argmin()]

    def most_items(self, ranges: int) -> int:
        return min(ranges + 2 * self.capacity, ranges * _MOST_SPLITS)


@dataclass(frozen=True)
class Planner:
    wide: Lane
    narrow: Lane
    min_saving: int
    all_wide_from: int | None = None  # if set, the narrow kernel only takes whole steps, of fewer keys than this
    token_cost: int = 16  # of one partial result, in keys read
    causal: bool = True  # if not, every token's position is at or past its row's last key

    @classmethod
    def for_device(
        cls, device: torch.device, heads: int, kv_heads: int, persistent: bool = False, latent: bool = False
    ) -> "Planner":
        """`persistent` says that the CUDA kernel takes the wide items."""

        def lane(tile: Tile | Persistent) -> Lane:
            capacity = multiprocessors(device) * tile.blocks_per_sm // kv_heads
            return Lane(max(1, tile.rows // (heads // kv_heads)), max(1, capacity), tile.overhead, tile.merging)

        tiles = tuning(device)
        if persistent and tiles.persistent:
            return cls(lane(tiles.persistent), lane(tiles.narrow), tiles.min_saving, tiles.persistent.least_keys)
        return cls(lane(tiles.latent if latent else tiles.wide), lane(tiles.narrow), tiles.min_saving)

    def largest_size(self, tokens: int, rows: int) -> WorkSize:
        """No schedule exceeds this. A tree has fewer spans than rows, and each range may end in a part of a tile."""
        return self._size((MAX_NESTING + 1) * tokens // self.wide.tokens + 3 * rows, 2 * rows)

    def usual_sizes(self, tokens: int, rows: int) -> list[WorkSize]:
        """Sizes to capture, cheapest first. Few schedules exceed the last, and the others each spare a launch."""
        tiles, few = 3 * tokens // self.wide.tokens + 1, tokens <= self.narrow.tokens
        narrow = self._size(0, rows + rows // 8)
        if self.all_wide_from is None:
            sizes = [narrow] * (few or tokens == rows) + [self._size(tiles + rows // 16, rows + rows // 8)] * (not few)
        else:
            sizes = [narrow] * few + [self._size(tiles + 2 * rows, 0)]
        return [size._replace(parts=0) for size in sizes if tokens == rows] + sizes

    def _size(self, wide_ranges: int, narrow_ranges: int) -> WorkSize:
        wide, narrow = self.wide.most_items(wide_ranges), self.narrow.most_items(narrow_ranges)
        return WorkSize(wide, narrow, wide * self.wide.tokens + narrow * self.narrow.tokens)

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        """Row i has counts[i] queries, at most ends[i] keys, and shared[i] keys in common with row i - 1."""
        rows, first_tokens = len(slots), counts.cumsum() - counts
        spans = self._spans(counts, shared)
        ranges = np.zeros((rows + len(spans), len(Item)), np.int64)  # each row's own keys, then the spans
        own = ranges[:rows]
        own[:, Item.FIRST_TOKEN], own[:, Item.TOKENS] = first_tokens, counts
        own[:, Item.SLOT], own[:, Item.END] = slots, ends
        for index, (first, last, start, end) in enumerate(spans, rows):
            ranges[index] = first_tokens[first], counts[first:last].sum(), slots[first], start, end, 0
            own[first:last, Item.START] = end

        is_wide = ranges[:, Item.TOKENS] > self.narrow.tokens
        if self.all_wide_from is not None:
            is_wide[:] = counts.sum() > self.narrow.tokens or ends.sum() >= self.all_wide_from
        tiles, source = self._tiles(ranges, rows)
        is_wide = is_wide[source]
        lengths = tiles[:, Item.END] - tiles[:, Item.START]
        pieces = np.empty_like(lengths)
        for lane, chosen in (self.wide, is_wide), (self.narrow, ~is_wide):
            if chosen.any():
                pieces[chosen] = lane.pieces(lengths[chosen])

        # A token's partial results are those of its spans, outermost first, and then its own.
        first_part = np.zeros(len(ranges), np.int64)
        for index, span in enumerate(spans, rows):
            first_part[index] = first_part[span.first_row]
            first_part[span.first_row : span.end_row] += pieces[source.searchsorted(index)]
        tiles[:, Item.PART] = first_part[source]
        own_tiles = int(source.searchsorted(rows))
        parts = (tiles[:, Item.PART] + pieces)[:own_tiles]
        whole = parts == 1
        tiles[:own_tiles, Item.PART] -= whole
        part_starts = np.zeros(counts.sum() + 1, np.int64)
        (parts - whole).repeat(tiles[:own_tiles, Item.TOKENS]).cumsum(out=part_starts[1:])

        items, is_wide = _split(tiles, lengths, pieces), is_wide.repeat(pieces)
        order = np.lexsort((items[:, Item.START] - items[:, Item.END], ~is_wide))
        return Schedule(items[order], int(is_wide.sum()), part_starts)

    def _spans(self, counts: Ints, shared: list[int]) -> list[Span]:
        """The tree's nodes that are worth reading once, parents first. A node left out falls to its children."""
        if max(shared) < ALIGNMENT:
            return []
        nodes: list[tuple[int, int, int]] = []
        path = [(0, 0)]  # the depth and first row of each node above the current row
        for row, depth in enumerate([*shared[1:], 0], 1):
            depth, first = depth - depth % ALIGNMENT, row - 1
            while path[-1][0] > depth:
                end, first = path.pop()
                nodes.append((first, row, end))
            if path[-1][0] < depth:
                path.append((depth, first))

        spans: list[Span] = []
        covered, nesting = np.zeros_like(counts), np.zeros_like(counts)
        tiles = -(-counts // self.wide.tokens)
        for first, last, end in reversed(nodes):
            start, tokens = int(covered[first]), int(counts[first:last].sum())
            saving = (int(tiles[first:last].sum()) - -(-tokens // self.wide.tokens)) * (end - start)
            if saving >= self.min_saving + self.token_cost * tokens and nesting[first] < MAX_NESTING:
                spans.append(Span(first, last, start, end))
                covered[first:last] = end
                nesting[first:last] += 1
        return spans

    def _tiles(self, ranges: Ints, rows: int) -> tuple[Ints, Ints]:
        """Cuts ranges with many tokens into tiles. Also gives the range that each tile came from."""
        size, source = self.wide.tokens, np.arange(len(ranges))
        count = -(-ranges[:, Item.TOKENS] // size)
        if count.max() == 1:
            return ranges, source
        tiles, source, before = ranges.repeat(count, 0), source.repeat(count), ordinals(count) * size
        after = np.maximum(tiles[:, Item.TOKENS] - before - size, 0)
        tiles[:, Item.FIRST_TOKEN] += before
        tiles[:, Item.TOKENS] -= before + after
        if self.causal:  # a row's earlier tokens cannot see its later keys
            tiles[:, Item.END] -= after * (source < rows)
        return tiles, source


def latent_bundles(heads: int) -> int:
    """Latent rows are too wide for one block to take all heads, so bundles of them each stand in for a KV head."""
    return heads // math.gcd(heads, 16)


def _split(tiles: Ints, lengths: Ints, pieces: Ints) -> Ints:
    if pieces.max() == 1:
        return tiles
    items, ordinal = tiles.repeat(pieces, 0), ordinals(pieces)
    chunk = (-(-lengths // (pieces * ALIGNMENT)) * ALIGNMENT).repeat(pieces)
    items[:, Item.START] += ordinal * chunk
    items[:, Item.END] = np.minimum(items[:, Item.END], items[:, Item.START] + chunk)
    items[:, Item.PART] += ordinal
    return items


def ordinals(counts: Ints) -> Ints:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - (ends - counts).repeat(counts)
