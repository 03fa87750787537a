"""The default order of waiting requests: self-clocked fair queueing, by the prompt tokens that each needs computed.

The queue's clock advances as prompts are computed. A request is due when the clock has moved on by its own cost, and
the earliest due goes first. So a short or cached prompt passes a long one, and the long one's turn still comes. The
prompts of one client request are due one after another, so they share the server as one client would.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable

from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Request, Tier, Turn

REQUEST_COST = 64  # tokens, on top of those that are not cached
PASSED_ROUNDS = 2  # a request is passed by at most so many for each that was open when it came...
PASSED_EXTRA = 16  # ...and so many more
FIRST_SWEEP = 1024  # entries. Each later sweep of ended requests comes when their number has doubled.


class FairQueue:
    def __init__(self, memory: Memory, cached_tokens: Callable[[Request], int]) -> None:
        self._memory = memory
        self._cached_tokens = cached_tokens  # on the device or in the host tier
        self._clock = 0
        self._num_popped = 0
        self._waiting: OrderedDict[int, Request] = OrderedDict()  # by arrival number, in the order of their pushes
        self._heap: list[tuple[Tier, int, int]] = []  # tier, due and arrival; some are out of date
        self._cached: set[int] = set()  # the arrival numbers of those that were mostly cached
        self._sweep_at = FIRST_SWEEP
        self._first: Request | None = None

    def push(self, request: Request) -> None:
        if len(self._heap) >= self._sweep_at:
            self._sweep()
        if request.turn is None:
            request.turn = self._new_turn(request)
        self._waiting[request.arrival] = request
        if request.turn.is_cached:
            self._cached.add(request.arrival)
        heapq.heappush(self._heap, (request.tier, request.turn.due, request.arrival))

    def first(self) -> Request | None:
        earliest_due = self._earliest_due()
        self._first = earliest_due
        if earliest_due is not None:
            oldest = self._oldest()
            if oldest.tier == earliest_due.tier and self._is_overdue(oldest):
                self._first = oldest
        return self._first

    def pop(self) -> None:
        """Removes the request that `first` has just given."""
        assert self._first is not None
        self._remove(self._first.arrival)
        self._num_popped += 1

    def put_back(self, request: Request) -> None:
        """Undoes `pop`."""
        self._num_popped -= 1
        self.push(request)
        self._waiting.move_to_end(request.arrival, last=False)

    def serve(self, request: Request, tokens_left: int) -> None:
        """Hears that a chunk of the request's prompt has been planned."""
        if request.turn is not None:
            self._clock = max(self._clock, request.turn.due - tokens_left)

    def has_cached_waiting(self) -> bool:
        """Whether some request waits whose prompt was mostly cached when it came."""
        return bool(self._cached)

    def may_be_passed(self, request: Request) -> bool:
        return not self._is_overdue(request)

    def postpone(self, request: Request) -> bool:
        """Lets cached prompts pass the first request. Returns False if they would already."""
        turn = request.turn
        assert turn is not None
        if turn.due > self._clock + turn.cost // 2:
            return False
        request.turn = turn._replace(due=self._clock + turn.cost)
        heapq.heappush(self._heap, (request.tier, request.turn.due, request.arrival))
        return True

    def _new_turn(self, request: Request) -> Turn:
        cached_len = self._cached_tokens(request)
        cost = REQUEST_COST + request.length - cached_len
        due = max(self._clock, request.client.last_due) + cost
        request.client.last_due = due
        num_open = len(self._waiting) + self._memory.num_running
        overdue_at = self._num_popped + PASSED_ROUNDS * num_open + PASSED_EXTRA
        return Turn(cost, due, overdue_at, is_cached=request.is_mostly_cached(cached_len))

    def _is_overdue(self, request: Request) -> bool:
        return request.turn is not None and self._num_popped >= request.turn.overdue_at

    def _earliest_due(self) -> Request | None:
        while self._heap:
            _, due, arrival = self._heap[0]
            request = self._waiting.get(arrival)
            if request is not None and request.status == "finished":
                self._remove(arrival)
            elif request is not None and request.turn is not None and request.turn.due == due:
                return request
            heapq.heappop(self._heap)
        return None

    def _oldest(self) -> Request:
        while True:
            request = next(iter(self._waiting.values()))
            if request.status != "finished":
                return request
            self._remove(request.arrival)

    def _remove(self, arrival: int) -> None:
        del self._waiting[arrival]
        self._cached.discard(arrival)

    def _sweep(self) -> None:
        for request in list(self._waiting.values()):
            if request.status == "finished":
                self._remove(request.arrival)
        self._heap = [entry for entry in self._heap if entry[2] in self._waiting]
        heapq.heapify(self._heap)
        self._sweep_at = max(FIRST_SWEEP, 2 * len(self._heap))
