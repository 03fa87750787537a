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

Ints = NDArray[np.int64]

MOST_PIECES = 132  # of one range, about: the merge reads them all for each token


class Pieces(NamedTuple):
    """In the order of their launch."""

    tiles: Ints  # which tile's range a piece is from
    ordinals: Ints  # among the pieces of that range
    offsets: Ints  # from the range's start
    lengths: Ints


@dataclass(frozen=True)
class Balancer:
    """Costs are counted in keys."""

    blocks: int
    overhead: int  # what starting a piece costs
    least_gain: int  # what cutting has to save
    many_waves: int  # nothing is cut if a share has room for this many of the longest range
    alignment: int  # of every offset

    def pieces(self, lengths: Ints, alike: list[range]) -> Pieces:
        """The tiles in each range of `alike` have the same keys, and are cut at the same places."""
        longest = int(lengths.max())
        total = int(lengths.sum()) + self.overhead * len(lengths)
        share = (total + self.overhead * (self.blocks - 1)) // self.blocks
        share = max(share, self.overhead + max(self.alignment, longest // MOST_PIECES))
        order = np.argsort(-lengths, kind="stable")
        sorted_lengths = lengths[order]
        if share < self.many_waves * longest and self._time(sorted_lengths.tolist()) > share + self.least_gain:
            return Pieces(*np.array(self._cut(lengths.tolist(), alike, share)).T)
        return Pieces(order, np.zeros_like(order), np.zeros_like(order), sorted_lengths)

    def _time(self, lengths: list[int]) -> int:
        """When the last block ends, if the ranges run whole in this order."""
        loads = [0] * self.blocks
        for length in lengths:
            heapq.heapreplace(loads, loads[0] + self.overhead + length)
        return max(loads)

    def _cut(self, lengths: list[int], alike: list[range], share: int) -> list[tuple[int, int, int, int]]:
        pieces = []
        loads = [0] * self.blocks
        # Tiles that are cut alike cannot fill a block exactly, so they go first and the others even out the loads.
        for tiles in alike:
            length = lengths[tiles[0]]
            size = self._even_size(length, len(tiles), share, most_extra=self.blocks // len(alike))
            for ordinal, offset in enumerate(range(0, length, size)):
                for tile in tiles:
                    pieces.append((tile, ordinal, offset, min(size, length - offset)))
                    heapq.heapreplace(loads, loads[0] + self.overhead + size)

        placed = {tile for tiles in alike for tile in tiles}
        waiting = [(-length, tile, 0, 0) for tile, length in enumerate(lengths) if tile not in placed]
        heapq.heapify(waiting)
        while waiting:
            negated_length, tile, ordinal, offset = heapq.heappop(waiting)
            length = -negated_length
            room = self._aligned(max(1, share - loads[0] - self.overhead))
            if length <= room or len(loads) == 1:
                pieces.append((tile, ordinal, offset, length))
                heapq.heapreplace(loads, loads[0] + self.overhead + length)
            else:
                pieces.append((tile, ordinal, offset, room))
                heapq.heappop(loads)
                heapq.heappush(waiting, (room - length, tile, ordinal + 1, offset + room))
        return pieces

    def _even_size(self, length: int, tiles: int, share: int, most_extra: int) -> int:
        """The largest size of piece with which these tiles end within a share, or else the one that ends soonest."""

        def time(count: int) -> int:
            waves = (tiles * count + self.blocks - 1) // self.blocks
            return max(share, waves * (length // count + self.overhead))

        count = min(range(1, 2 + most_extra // tiles), key=time)
        return self._aligned((length + count - 1) // count)

    def _aligned(self, keys: int) -> int:
        return keys + -keys % self.alignment
