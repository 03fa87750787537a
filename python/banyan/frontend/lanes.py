"""Threads for the work that grows with a request's body, such as parsing it or rendering its template.

A lane is a thread pool for one size of body. So work queues only behind work of about its own size, and a
request that is queued waits on the event loop and holds no thread.
"""

import asyncio
import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 2  # in a lane. Their work holds the GIL, so more would only take turns away from the event loop.
FIRST_LANE_WEIGHT = 1 << 14  # the greatest weight in the first lane
GROWTH = 8  # from each lane's greatest weight to the next's
INLINE_WEIGHT = 1 << 20  # the heaviest body that is parsed on the event loop
OBJECT_WEIGHT = 256  # validating one JSON object takes as long as reading this many bytes of text
# A job on a heavy body holds the GIL in long calls, and the event loop needs several turns to serve one client. So the
# loop gets this long to itself before each such job, or a client would wait for all the jobs of a request together.
REST_SECONDS = 0.005

_GC_THRESHOLDS = gc.get_threshold()
_NEVER = 1 << 30


class Lane:
    def __init__(self, greatest_weight: int) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "lane")
        self._greatest_weight = greatest_weight
        self._is_heavy = greatest_weight > INLINE_WEIGHT

    def at_least(self, weight: int) -> "Lane":
        """This lane, or a heavier one if `weight` needs it. A short body may name a long stored file."""
        return self if weight <= self._greatest_weight else lane_for(weight)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._is_heavy:
            await asyncio.sleep(REST_SECONDS)
        return await asyncio.wrap_future(self._threads.submit(function, *args, **kwargs))

    async def run_or_inline(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For work that is linear in the body. With a light body it runs on the event loop, which is cheaper."""
        if not self._is_heavy:
            return function(*args, **kwargs)
        return await self.run(function, *args, **kwargs)

    @contextlib.contextmanager
    def holding_body(self) -> Iterator[None]:
        """Puts off full garbage collections while a heavy body's objects live. Each would walk them all, with the GIL.

        The first body to leave allows them again, so bodies that overlap cannot put them off for ever.
        """
        if not self._is_heavy:
            yield
            return
        young, middle, _ = _GC_THRESHOLDS
        gc.set_threshold(young, middle, _NEVER)
        try:
            yield
        finally:
            gc.set_threshold(*_GC_THRESHOLDS)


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
