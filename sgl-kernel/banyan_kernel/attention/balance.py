"""Cuts tiles' ranges of keys into pieces, so that all the blocks of a kernel end together.

A block takes the next piece whenever it is free, and the planner plays that through on the host. Every block is owed an
equal share of the keys. The longest range goes to the freest block, and is cut where it would overfill that block. Its
rest waits with the other ranges. Each such cut fills a block, so there are fewer cuts than blocks.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banyan_kernel.sizes import cdiv, round_up

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MOST_PIECES = 132  # about the most that one range is cut into, since the merge reads them all for each token


class Pieces(NamedTuple):
    """The pieces of the tiles' ranges, in the order of their launch."""

    tiles: Ints  # which tile's range a piece is from
    ordinals: Ints  # among the pieces of that range
    offsets: Ints  # from the range's start
    lengths: Ints


class Cutting(NamedTuple):
    """One way to cut tiles that have the same keys."""

    size: int  # of every piece but a tile's last
    time: int  # when they all have ended, if nothing else runs


def most_alike_cuts(ranges: int, blocks: int) -> int:
    """The most cuts in tiles that have the same keys. It bounds the size of a work list.

    All such tiles get equally many cuts. So if they outnumber the blocks, even halving them takes more cuts than that.
    """
    return 2 * blocks if ranges > blocks else blocks


@dataclass(frozen=True)
class Balancer:
    """Costs are counted in keys of a full tile."""

    blocks: int
    overhead: int  # what starting a piece costs
    least_gain: int  # what cutting has to save
    many_waves: int  # nothing is cut if a share has room for this many of the longest range
    alignment: int  # of every offset

    def pieces(self, lengths: Ints, key_costs: Floats, alike: list[range]) -> Pieces:
        """The tiles in each range of `alike` have the same keys, and are cut at the same places."""
        costs = (lengths * key_costs).astype(np.int64)
        longest = int(costs.max())
        total = int(costs.sum()) + self.overhead * len(lengths)
        share = (total + self.overhead * (self.blocks - 1)) // self.blocks
        share = max(share, self.overhead + max(self.alignment, longest // MOST_PIECES))
        order = np.argsort(-costs, kind="stable")
        if share < self.many_waves * longest and self._time(costs[order].tolist()) > share + self.least_gain:
            return Pieces(*np.array(self._cut(lengths.tolist(), key_costs.tolist(), alike, share)).T)
        return Pieces(order, np.zeros_like(order), np.zeros_like(order), lengths[order])

    def _time(self, costs: list[int]) -> int:
        """When the last block ends, if the ranges run whole in this order."""
        loads = [0] * self.blocks
        for cost in costs:
            heapq.heapreplace(loads, loads[0] + self.overhead + cost)
        return max(loads)

    def _cut(
        self, lengths: list[int], key_costs: list[float], alike: list[range], share: int
    ) -> list[tuple[int, int, int, int]]:
        """Each piece as a row of Pieces: its tile, ordinal, offset and length."""
        pieces = []
        loads = [0] * self.blocks
        # Tiles that are cut alike cannot fill a block exactly, so they go first and the others even out the loads.
        most_cuts = most_alike_cuts(len(lengths), self.blocks)
        for tiles in alike:
            length = lengths[tiles[0]]
            cutting = self._best_cutting(length, len(tiles), share, most_cuts // len(alike))
            size = round_up(cutting.size, self.alignment)
            for ordinal, offset in enumerate(range(0, length, size)):
                keys = min(size, length - offset)
                for tile in tiles:
                    pieces.append((tile, ordinal, offset, keys))
                    heapq.heapreplace(loads, loads[0] + self.overhead + int(keys * key_costs[tile]))

        placed = {tile for tiles in alike for tile in tiles}
        waiting = [(-length * key_costs[tile], tile, 0, 0) for tile, length in enumerate(lengths) if tile not in placed]
        heapq.heapify(waiting)
        while waiting:
            _, tile, ordinal, offset = heapq.heappop(waiting)
            length = lengths[tile] - offset
            key_cost = key_costs[tile]
            room = round_up(max(1, int((share - loads[0] - self.overhead) / key_cost)), self.alignment)
            if length <= room or len(loads) == 1:
                pieces.append((tile, ordinal, offset, length))
                heapq.heapreplace(loads, loads[0] + self.overhead + int(length * key_cost))
            else:
                pieces.append((tile, ordinal, offset, room))
                heapq.heappop(loads)
                heapq.heappush(waiting, ((room - length) * key_cost, tile, ordinal + 1, offset + room))
        return pieces

    def _best_cutting(self, length: int, tiles: int, share: int, most_cuts: int) -> Cutting:
        """The one with the fewest cuts that ends within a share. If there is none, the one that ends soonest."""
        best = self._equal_pieces(length, tiles, cuts=0)
        for cuts in range(1, most_cuts // tiles + 1):
            candidates = [self._equal_pieces(length, tiles, cuts)]
            if tiles * cuts < self.blocks:
                candidates.append(self._short_last_pieces(length, tiles, cuts))
            for candidate in candidates:
                if best.time <= share:
                    return best
                if candidate.time < best.time:
                    best = candidate
        return best

    def _equal_pieces(self, length: int, tiles: int, cuts: int) -> Cutting:
        pieces = cuts + 1
        waves = cdiv(tiles * pieces, self.blocks)
        size = cdiv(length, pieces)
        return Cutting(size, time=waves * (size + self.overhead))

    def _short_last_pieces(self, length: int, tiles: int, cuts: int) -> Cutting:
        """Each cut gives a long piece, which has a block to itself. The spare blocks take the short rests, in waves."""
        spare_blocks = self.blocks - tiles * cuts
        waves = cdiv(tiles, spare_blocks)
        # Both kinds of block end together if size + overhead = waves * (length - cuts * size + overhead).
        size = cdiv(waves * length + (waves - 1) * self.overhead, 1 + waves * cuts)
        return Cutting(size, time=size + self.overhead)
