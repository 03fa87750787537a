"""Threads for the work that grows with a request's body, such as parsing it or rendering its template.

A lane is a thread pool for one size of body. So work queues only behind work of about its own size, and a
request that is queued waits on the event loop and holds no thread.
"""

import asyncio
import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 2  # in a lane. Their work holds the GIL, so more would only take turns away from the event loop.
FIRST_LANE_WEIGHT = 1 << 14  # the greatest weight in the first lane
GROWTH = 8  # from each lane's greatest weight to the next's
INLINE_WEIGHT = 1 << 20  # the heaviest body that is parsed on the event loop
OBJECT_WEIGHT = 256  # validating one JSON object takes as long as reading this many bytes of text


class Lane:
    def __init__(self, greatest_weight: int) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "lane")
        self._greatest_weight = greatest_weight

    def at_least(self, weight: int) -> "Lane":
        """This lane, or a heavier one if `weight` needs it. A short body may name a long stored file."""
        return self if weight <= self._greatest_weight else lane_for(weight)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *args, **kwargs))

    async def run_or_inline(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For work that is linear in the body. With a light body it runs on the event loop, which is cheaper."""
        if self._greatest_weight <= INLINE_WEIGHT:
            return function(*args, **kwargs)
        return await self.run(function, *args, **kwargs)


def lane_for(weight: int) -> Lane:
    """`weight` is in bytes of plain text."""
    greatest = FIRST_LANE_WEIGHT
    while greatest < weight:
        greatest *= GROWTH
    return _lane(greatest)


def weigh(body: bytes) -> int:
    return len(body) + OBJECT_WEIGHT * body.count(b"{")


_lane = functools.cache(Lane)
BACKGROUND = Lane(sys.maxsize)  # for work of any size that no client of the server waits for
