"""Learns when conversations come back, which decides what the pool evicts.

Least recently used fails when conversations take turns and do not all fit: it always evicts the one that is next, so
nothing ever hits. Evicting recent ones instead keeps a stable part of them. Which is right depends on the traffic.
So this records how long after its end each request was continued, whether or not its pages were still there.

Time is counted in admitted requests, so it scales with the load and needs no clock.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from banyan.protocol.messages import GENERATION_PROMPT_TOKENS
from banyan.protocol.sizes import round_down

HISTORY = 4096  # ended requests that are remembered
AGES = np.unique(np.geomspace(1, 2 * HISTORY, 32).astype(int)) - 1  # where each range of ages begins
NOT_YET = -1

# A request is known again by one block of its prompt, a little before the end, where its next turn is still the same.
BLOCK_TOKENS = 32
BLOCKS_SEARCHED = 512  # from the end of a new prompt

# Least recently used is overruled only if the oldest pages have this chance of a return, and others are worth less.
AWAITED_CHANCE = 0.25
CLEARLY_LESS = 0.9
WARM_CHANCE = 0.5
YOUNG_RANGES = 14  # of ages. Finding a page of some age takes a walk past all younger ones.

# A conversation is overdue once it has been away twice as long as nearly all that came back, and at least this long.
LEAST_PATIENCE = 64
USUAL_PERCENTILE = 95

KeyOf = Callable[[int, int], bytes]
"""The tokens of a text from one position to another, in the prefix cache's form."""


class Continued(NamedTuple):
    """The ended request that a new one goes on from."""

    number: int | None = None
    computed_len: int = 0  # how much of the new prompt it is known to have computed
    own_from: int = 0  # the position from which their conversation's text is nobody else's


class Returns:
    def __init__(self) -> None:
        self.now = 0
        self._num_ended = 0
        self._ended_at = np.zeros(HISTORY, np.int64)  # a ring, as are the next two
        self._own_from = np.zeros(HISTORY, np.int64)
        self._returned_after = np.full(HISTORY, NOT_YET, np.int64)
        self._awaited: FIFOCache[int, int] = FIFOCache(HISTORY)  # by a block's hash: the number of its request
        # For each range of ages:
        self._worth = [0.0] * len(AGES)
        self._chance = [0.0] * len(AGES)
        self._patience = LEAST_PATIENCE
        self._estimated_at = 0
        self._reuse_began = math.inf  # no text from before this time has ever been asked for again

    def admitted(self, namespace: str, key_of: KeyOf, prompt_len: int) -> Continued:
        """Hears of a new request."""
        self.now += 1
        last_end = round_down(prompt_len, BLOCK_TOKENS)
        for end in range(last_end, max(0, last_end - BLOCKS_SEARCHED * BLOCK_TOKENS), -BLOCK_TOKENS):
            number = self._awaited.pop(_block_hash(namespace, key_of, end), None)
            if number is not None and number >= self._num_ended - HISTORY:
                ended_at = int(self._ended_at[number % HISTORY])
                self._returned_after[number % HISTORY] = self.now - ended_at
                self._reuse_began = min(self._reuse_began, ended_at)
                return Continued(number, end, int(self._own_from[number % HISTORY]))
        return Continued()

    def found_cached(self) -> None:
        """Hears that most of the newest request was cached, as a second question about a document is."""
        self._reuse_began = min(self._reuse_began, self.now)

    def ended(self, namespace: str, key_of: KeyOf, prompt_len: int, own_from: int) -> int | None:
        """Returns the request's number, unless it is too short to be known again."""
        end = round_down(prompt_len - GENERATION_PROMPT_TOKENS, BLOCK_TOKENS)
        if end <= 0:
            return None
        self._ended_at[self._num_ended % HISTORY] = self.now
        self._returned_after[self._num_ended % HISTORY] = NOT_YET
        self._own_from[self._num_ended % HISTORY] = own_from
        self._awaited[_block_hash(namespace, key_of, end)] = self._num_ended
        self._num_ended += 1
        return self._num_ended - 1

    def forget(self) -> None:
        """For an emptied cache, after which a miss says nothing of eviction."""
        self._awaited.clear()

    def cheapest_use(self, oldest_use: int) -> int | None:
        """The time of last use at which pages are worth least, if that is clearly less than the oldest are worth."""
        self._estimate()
        oldest = self._range_of(oldest_use)
        if self._chance[oldest] < AWAITED_CHANCE:
            return None
        cheapest = min(range(min(oldest + 1, YOUNG_RANGES)), key=self._worth.__getitem__)
        if self._worth[cheapest] >= CLEARLY_LESS * self._worth[oldest]:
            return None
        return self.now - int(AGES[cheapest])

    def is_warm(self, last_use: int) -> bool:
        """Whether pages last used at that time are more likely than not to be used again."""
        self._estimate()
        return self._chance[self._range_of(last_use)] >= WARM_CHANCE

    def is_one_off(self, last_use: int) -> bool:
        """Whether pages last used at that time are of traffic that never comes back, such as a batch job's."""
        return last_use < self._reuse_began and self.now - last_use > LEAST_PATIENCE

    def is_overdue(self, ended_at: int) -> bool:
        self._estimate()
        return self.now - ended_at > self._patience

    def _range_of(self, last_use: int) -> int:
        return int(AGES.searchsorted(self.now - last_use, side="right")) - 1

    def _estimate(self) -> None:
        """An age's worth is the hits that its pages will yield for the time that they are kept, at best."""
        count = min(self._num_ended, HISTORY)
        if self.now - self._estimated_at <= count // 16:
            return
        self._estimated_at = self.now
        hazard = self._hazard(count)
        waits = self._returned_after[self._returned_after != NOT_YET]
        if len(waits):
            self._patience = max(LEAST_PATIENCE, 2 * int(np.percentile(waits, USUAL_PERCENTILE)))

        # Row i follows pages that are in range i now, through the ranges from there on.
        is_ahead = np.triu(np.ones((len(AGES), len(AGES))))
        staying_away = np.where(is_ahead, 1 - hazard, 1)
        away_at_start = is_ahead * staying_away.cumprod(axis=1) / staying_away
        range_widths = np.diff(AGES, append=2 * AGES[-1])

        # Column j has the expected totals if those pages are kept to the end of range j.
        hits = (away_at_start * hazard).cumsum(axis=1)
        time_kept = (away_at_start * range_widths).cumsum(axis=1)
        hit_density = hits / np.maximum(time_kept, 1)
        self._worth = hit_density.max(axis=1).tolist()
        self._chance = hits[:, -1].tolist()

    def _hazard(self, count: int) -> np.ndarray:
        """For each range of ages, the share of the requests that reached it and were continued within it."""
        returned_after = self._returned_after[:count]
        has_returned = returned_after != NOT_YET
        ages = np.where(has_returned, returned_after, self.now - self._ended_at[:count])
        ranges = AGES.searchsorted(ages, side="right") - 1
        num_in_range = np.bincount(ranges, minlength=len(AGES))
        num_reached = num_in_range[::-1].cumsum()[::-1]
        num_returned = np.bincount(ranges[has_returned], minlength=len(AGES))
        return num_returned / (num_reached + 1)  # one more keeps the hazard under 1, and avoids dividing by 0


def _block_hash(namespace: str, key_of: KeyOf, end: int) -> int:
    return hash((namespace, end, key_of(end - BLOCK_TOKENS, end)))
