"""Cuts one step's attention into work items, on the host.

An item is a tile of adjacent query tokens against one range of one slot's keys. A prefix that many rows
share is a range for all their tokens together, so it is read once and multiplied on tensor cores. A long
range is split to fill the device. A token in several items gets a partial result from each, and these
are merged by log-sum-exp. Ranges are upper bounds: the kernels clip them by the tokens' true positions.
"""

import itertools
import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from banyan_kernel.attention.balance import Balancer, Pieces, most_alike_cuts
from banyan_kernel.attention.balance import Ints as Ints
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import Persistent, Tile, multiprocessors, tuning

ALIGNMENT = 64  # every range starts at a multiple of this
MAX_NESTING = 4  # shared spans above one row: each costs it a partial result


class WorkItem(IntEnum):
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
    expanded_items: int = 0  # see expansion.py

    @property
    def items(self) -> int:
        return self.wide_items + self.narrow_items + self.expanded_items


@dataclass(frozen=True)
class WorkList:
    """A Schedule on the device."""

    bounds: Tensor  # as Schedule.bounds: wide items are items[bounds[0]:bounds[1]], and so on
    items: Tensor  # [any, len(WorkItem)]
    part_starts: Tensor  # [tokens + 1]: token t's partial results are part_starts[t]:part_starts[t + 1]
    positions: Tensor  # [tokens]: each token's index among its slot's keys
    pages: Tensor  # [slots, pages]
    size: WorkSize  # an upper bound, so that one captured launch serves many steps
    skips: Tensor | None = None  # [tokens] int64, for trees: bit d hides the key that lies d before the token's own
    bias_positions: Tensor | None = (
        None  # [tokens]: where a bias counts distances from, if `positions` are not the true ones
    )


class Schedule(NamedTuple):
    items: Ints  # the wide ones, the narrow ones, the expanded tiles and the expanded rows, each in the order of launch
    wide_items: int
    part_starts: Ints
    expanded_tiles: int = 0
    expanded_rows: int = 0

    @property
    def size(self) -> WorkSize:
        expanded = self.expanded_tiles + self.expanded_rows
        narrow = len(self.items) - self.wide_items - expanded
        return WorkSize(self.wide_items, narrow, int(self.part_starts[-1]), expanded)

    @property
    def bounds(self) -> list[int]:
        """Where each kind of item starts, and where the last ends."""
        first_row = len(self.items) - self.expanded_rows
        return [0, self.wide_items, first_row - self.expanded_tiles, first_row, len(self.items)]


NO_WORK = Schedule(np.zeros((0, len(WorkItem)), np.int64), 0, np.zeros(1, np.int64))


class SharedSpan(NamedTuple):
    """Keys start:end are the same for rows first_row:end_row."""

    first_row: int
    end_row: int
    start: int
    end: int


@dataclass(frozen=True)
class KernelLane:
    """What the planner knows of a kernel: the wide one, for tiles of many tokens, or the narrow one, for decoding."""

    tokens: int  # in a tile
    capacity: int  # items that run at once
    overhead: int  # what starting an item costs, in keys
    merging: int = 0  # what launching the merge costs, in keys
    many_waves: int = 2  # with this many waves of items, an uneven last wave is not worth cutting
    # A light tile is at most half full. These are what a key costs it, relative to a full tile: first if few blocks
    # have light tiles, and then if all have, so that memory bounds them.
    light_key_costs: tuple[float, float] = (1, 1)

    @classmethod
    def of(cls, tile: Tile | Persistent, rows: int, device: torch.device, heads: int, kv_heads: int) -> "KernelLane":
        """For a kernel whose blocks take `rows` (token, head) pairs of one KV head."""
        tokens = rows // (heads // kv_heads)
        capacity = multiprocessors(device) * tile.blocks_per_sm // kv_heads
        return cls(max(1, tokens), max(1, capacity), tile.overhead, tile.merging, tile.many_waves)

    def pieces(self, lengths: Ints, tokens: Ints, alike: list[range], merges_anyway: bool) -> Pieces:
        least_gain = self.overhead if merges_anyway else max(self.overhead, self.merging)
        balancer = Balancer(self.capacity, self.overhead, least_gain, self.many_waves, ALIGNMENT)
        is_light = 2 * tokens <= self.tokens
        light_keys = int(lengths[is_light].sum())
        full_keys = int(lengths.sum()) - light_keys
        least, memory_bound = self.light_key_costs
        # Full tiles leave the memory's bandwidth to the light ones.
        light_key_cost = min(1, max(least, memory_bound - full_keys / max(1, light_keys)))
        return balancer.pieces(lengths, np.where(is_light, light_key_cost, 1.0), alike)

    def most_items(self, ranges: int) -> int:
        return ranges + self.capacity + most_alike_cuts(ranges, self.capacity) if ranges else 0


@dataclass(frozen=True)
class WorkPlanner:
    wide: KernelLane
    narrow: KernelLane
    min_saving: int  # in keys read: a shared span that saves less is not worth a merge
    all_wide_from: int | None = None  # if set, the narrow kernel only takes whole steps, of fewer keys than this
    token_cost: int = 16  # of one partial result, in keys read
    causal: bool = True  # if not, every token's position is at or past its row's last key

    @classmethod
    def for_device(cls, device: torch.device, heads: int, kv_heads: int, latent: bool = False) -> "WorkPlanner":
        """Plans for the portable kernels."""
        tiles = tuning(device)
        wide = tiles.latent if latent else tiles.wide
        return cls(
            wide=KernelLane.of(wide, wide.rows, device, heads, kv_heads),
            narrow=KernelLane.of(tiles.narrow, tiles.narrow.rows, device, heads, kv_heads),
            min_saving=tiles.min_saving,
        )

    def largest_size(self, tokens: int, rows: int) -> WorkSize:
        """No schedule exceeds this. A tree has fewer spans than rows, and each range may end in a part of a tile."""
        return self._size((MAX_NESTING + 1) * tokens // self.wide.tokens + 3 * rows, 2 * rows)

    def usual_sizes(self, tokens: int, rows: int) -> list[WorkSize]:
        """Sizes to capture, cheapest first. Few schedules exceed the last, and the others each spare a launch."""
        tiles = 3 * tokens // self.wide.tokens + 1
        narrow_ranges = rows + rows // 8
        is_few = tokens <= self.narrow.tokens
        sizes = []
        if self.all_wide_from is None:
            if is_few or tokens == rows:
                sizes.append(self._size(0, narrow_ranges))
            if not is_few:
                sizes.append(self._size(tiles + rows // 16, narrow_ranges))
        else:
            if is_few and self.all_wide_from > 0:
                sizes.append(self._size(0, narrow_ranges))
            sizes.append(self._size(tiles + 2 * rows, 0))
        if tokens == rows:
            return [size._replace(parts=0) for size in sizes] + sizes
        return sizes

    def _size(self, wide_ranges: int, narrow_ranges: int) -> WorkSize:
        wide = self.wide.most_items(wide_ranges)
        narrow = self.narrow.most_items(narrow_ranges)
        return WorkSize(wide, narrow, wide * self.wide.tokens + narrow * self.narrow.tokens)

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        """Row i has counts[i] queries, at most ends[i] keys, and shared[i] keys in common with row i - 1."""
        spans = self._spans(counts, shared)
        ranges = _ranges(slots, counts, ends, spans)
        is_wide = ranges[:, WorkItem.TOKENS] > self.narrow.tokens
        if self.all_wide_from is not None:
            is_wide[:] = counts.sum() > self.narrow.tokens or ends.sum() >= self.all_wide_from
        tiles, source = self._tiles(ranges, len(slots))
        span_starts = source.searchsorted(np.arange(len(slots), len(ranges) + 1)).tolist()
        span_tiles = [range(first, end) for first, end in itertools.pairwise(span_starts)]

        is_wide = is_wide[source]
        wide = _pieces(self.wide, tiles, np.flatnonzero(is_wide), span_tiles)
        narrow = _pieces(self.narrow, tiles, np.flatnonzero(~is_wide), span_tiles)
        pieces = Pieces(*map(np.concatenate, zip(wide, narrow)))
        pieces_in_tile = np.bincount(pieces.tiles, minlength=len(tiles))

        # A token's partial results are those of its spans, outermost first, and then its own.
        first_part = np.zeros(len(ranges), np.int64)
        for index, (span, its_tiles) in enumerate(zip(spans, span_tiles), len(slots)):
            first_part[index] = first_part[span.first_row]
            first_part[span.first_row : span.end_row] += pieces_in_tile[its_tiles[0]]
        tiles[:, WorkItem.PART] = first_part[source]
        own_tiles = tiles[: span_starts[0]]
        parts = own_tiles[:, WorkItem.PART] + pieces_in_tile[: len(own_tiles)]
        is_whole = parts == 1
        own_tiles[:, WorkItem.PART] -= is_whole
        part_starts = np.zeros(counts.sum() + 1, np.int64)
        (parts - is_whole).repeat(own_tiles[:, WorkItem.TOKENS]).cumsum(out=part_starts[1:])

        items = tiles[pieces.tiles]
        items[:, WorkItem.START] += pieces.offsets
        items[:, WorkItem.END] = items[:, WorkItem.START] + pieces.lengths
        items[:, WorkItem.PART] += pieces.ordinals
        return Schedule(items, len(wide.tiles), part_starts)

    def _spans(self, counts: Ints, shared: list[int]) -> list[SharedSpan]:
        """The shared prefixes that are worth reading once, parents first. A node left out falls to its children."""
        if max(shared) < ALIGNMENT:
            return []
        nodes: list[tuple[int, int, int]] = []  # of the radix tree, children first: first row, end row, depth
        path = [(0, 0)]  # the depth and first row of each node above the current row
        for row, depth in enumerate([*shared[1:], 0], 1):
            depth -= depth % ALIGNMENT
            first = row - 1
            while path[-1][0] > depth:
                end, first = path.pop()
                nodes.append((first, row, end))
            if path[-1][0] < depth:
                path.append((depth, first))

        spans: list[SharedSpan] = []
        covered = np.zeros_like(counts)
        nesting = np.zeros_like(counts)
        tiles = cdiv_each(counts, self.wide.tokens)
        for first, last, end in reversed(nodes):
            start = int(covered[first])
            tokens = int(counts[first:last].sum())
            tiles_saved = int(tiles[first:last].sum()) - cdiv(tokens, self.wide.tokens)
            saving = tiles_saved * (end - start)
            if saving >= self.min_saving + self.token_cost * tokens and nesting[first] < MAX_NESTING:
                spans.append(SharedSpan(first, last, start, end))
                covered[first:last] = end
                nesting[first:last] += 1
        return spans

    def _tiles(self, ranges: Ints, rows: int) -> tuple[Ints, Ints]:
        """Cuts ranges with many tokens into tiles. Also gives the range that each tile came from."""
        size = self.wide.tokens
        source = np.arange(len(ranges))
        count = cdiv_each(ranges[:, WorkItem.TOKENS], size)
        if count.max() == 1:
            return ranges, source
        tiles = ranges.repeat(count, 0)
        source = source.repeat(count)
        after = narrow_to_tiles(tiles, count, size)
        if self.causal:  # a row's earlier tokens cannot see its later keys
            tiles[:, WorkItem.END] -= after * (source < rows)
        return tiles, source


def narrow_to_tiles(copies: Ints, counts: Ints, size: int) -> Ints:
    """`copies` has counts[i] copies of item i, and each is narrowed in place to the item's next `size` tokens.

    Returns how many of its item's tokens follow each tile.
    """
    before = ordinals(counts) * size
    after = np.maximum(copies[:, WorkItem.TOKENS] - before - size, 0)
    copies[:, WorkItem.FIRST_TOKEN] += before
    copies[:, WorkItem.TOKENS] -= before + after
    return after


def latent_bundles(heads: int) -> int:
    """MLA's latents are too wide for one block to take all heads, so bundles of heads each stand in for a KV head."""
    return heads // math.gcd(heads, 16)


def _ranges(slots: Ints, counts: Ints, ends: Ints, spans: list[SharedSpan]) -> Ints:
    """As items: each row's own keys, and then the spans."""
    first_tokens = counts.cumsum() - counts
    ranges = np.zeros((len(slots) + len(spans), len(WorkItem)), np.int64)
    own = ranges[: len(slots)]
    own[:, WorkItem.FIRST_TOKEN] = first_tokens
    own[:, WorkItem.TOKENS] = counts
    own[:, WorkItem.SLOT] = slots
    own[:, WorkItem.END] = ends
    for index, (first, last, start, end) in enumerate(spans, len(slots)):
        ranges[index] = first_tokens[first], counts[first:last].sum(), slots[first], start, end, 0
        own[first:last, WorkItem.START] = end
    return ranges


def _pieces(lane: KernelLane, tiles: Ints, chosen: Ints, span_tiles: list[range]) -> Pieces:
    """The pieces of the tiles whose indices are `chosen`."""
    if not len(chosen):
        return Pieces(chosen, chosen, chosen, chosen)
    # A row may straddle two tiles of a span, and its own parts follow theirs. So they need equally many.
    alike = []
    for span in span_tiles:
        first, end = chosen.searchsorted([span.start, span.stop]).tolist()
        if end - first > 1:
            alike.append(range(first, end))
    lengths = tiles[chosen, WorkItem.END] - tiles[chosen, WorkItem.START]
    pieces = lane.pieces(lengths, tiles[chosen, WorkItem.TOKENS], alike, merges_anyway=bool(span_tiles))
    return pieces._replace(tiles=chosen[pieces.tiles])


def cdiv_each(sizes: Ints, unit: int) -> Ints:
    return (sizes + unit - 1) // unit


def ordinals(counts: Ints) -> Ints:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - (ends - counts).repeat(counts)
