"""Which waiting request goes next."""

import heapq
from collections.abc import Callable

from banyan.protocol.messages import GenerateRequest
from banyan.scheduler.fair_queue import FIRST_SWEEP, FairQueue
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Request, Tier
from banyan.settings.config import SchedulerConfig

LPM_ROUND = 128
LPM_MATCHES = 8  # for each request that leaves a round, so many may be matched against the cache again


def tier_of(source: GenerateRequest, config: SchedulerConfig) -> Tier:
    priority = source.priority if config.enable_priority_scheduling else 0
    return source.background, priority if config.schedule_low_priority_values_first else -priority


class _Unmetered:
    """A queue whose order does not depend on what has been served."""

    def serve(self, request: Request, tokens_left: int) -> None:
        pass


class ArrivalQueue(_Unmetered):
    """By tier, then by arrival. A request that ends while it waits is dropped at the front, or by a sweep."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[Tier, int], Request]] = []
        self._sweep_at = FIRST_SWEEP

    def push(self, request: Request) -> None:
        if len(self._heap) >= self._sweep_at:
            self._heap = [entry for entry in self._heap if entry[1].status != "finished"]
            heapq.heapify(self._heap)
            self._sweep_at = max(FIRST_SWEEP, 2 * len(self._heap))
        heapq.heappush(self._heap, (request.rank, request))

    def first(self) -> Request | None:
        while self._heap and self._heap[0][1].status == "finished":
            heapq.heappop(self._heap)
        return self._heap[0][1] if self._heap else None

    def pop(self) -> None:
        """Removes the request that `first` has just given."""
        heapq.heappop(self._heap)

    def put_back(self, request: Request) -> None:
        """Undoes `pop`."""
        self.push(request)


class PrefixQueue(_Unmetered):
    """Longest cached prefix first, within rounds of the oldest requests of the best tier.

    A round takes no newcomers, so nobody starves, and only its members are matched against the
    cache, so the length of the queue costs nothing.
    """

    def __init__(self, memory: Memory, cached_tokens: Callable[[Request], int]) -> None:
        self._memory = memory
        self._cached_tokens = cached_tokens
        self._later = ArrivalQueue()
        self._round: list[Request] = []  # the next to go is last
        self._sorted_at = 0  # a version of the memory
        self._popped = 0  # since then

    def push(self, request: Request) -> None:
        if self._round and request.tier < self._round[-1].tier:
            while self._round:
                self._later.push(self._round.pop())
        self._later.push(request)

    def first(self) -> Request | None:
        while self._round or self._start_round():
            if self._sorted_at != self._memory.version and (self._popped + 1) * LPM_MATCHES >= len(self._round):
                self._sort()
            if self._round[-1].status != "finished":
                return self._round[-1]
            self._round.pop()
        return None

    def pop(self) -> None:
        self._round.pop()
        self._popped += 1

    def put_back(self, request: Request) -> None:
        following = self._round[-1] if self._round else self._later.first()
        if following and following.tier != request.tier:
            self.push(request)
        else:
            self._round.append(request)

    def _sort(self) -> None:
        self._sorted_at = self._memory.version
        self._popped = 0
        self._round.sort(key=lambda request: (-self._cached_tokens(request), request.rank), reverse=True)

    def _start_round(self) -> bool:
        while len(self._round) < LPM_ROUND and (request := self._later.first()):
            if self._round and request.tier != self._round[0].tier:
                break
            self._round.append(request)
            self._later.pop()
        self._sort()
        return bool(self._round)


def new_queue(
    policy: str, memory: Memory, cached_tokens: Callable[[Request], int]
) -> FairQueue | ArrivalQueue | PrefixQueue:
    if policy == "fair":
        return FairQueue(memory, cached_tokens)
    return PrefixQueue(memory, cached_tokens) if policy == "lpm" else ArrivalQueue()
