"""Requests that arrive together with one uncached prefix compute it once: one leads, and the others wait."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from banyan.cache.keys import TOKEN_BYTES, common_length
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request

# Waiting costs a step or two, which a chat template's header is not worth, until a crowd repeats it.
MIN_SAVED_TOKENS = 64
MAX_REPEATED_TOKENS = 512


@dataclass(eq=False, slots=True)
class _Leader:
    text: tuple[str, bytes]  # the salt, and the tokens that it is computing
    seat: Allocation
    start: int  # where its computing began
    followers: list[tuple[int, Request]] = field(default_factory=list)  # each with the length it waits for


_text = attrgetter("text")


class Prefills:
    """The prompts being computed, and the requests that wait for their pages."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sorted: list[_Leader] = []  # by text, so a prompt's longest overlap is with a neighbour
        self._by_seat: dict[Allocation, _Leader] = {}
        self._repeated = 0  # tokens computed again rather than waited for, since a leader last ended

    def lead(self, seat: Allocation) -> None:
        if seat.prefill_end - seat.computed >= self._memory.page_size:
            text = seat.request.namespace, seat.request.key(0, seat.prefill_end)
            leader = self._by_seat[seat] = _Leader(text, seat, seat.computed)
            insort(self._sorted, leader, key=_text)

    def follow(self, request: Request) -> bool:
        """Keeps the request if a leader is about to cache enough of its prefix."""
        salt, key = text = request.namespace, self._memory.reusable(request)
        index = bisect_left(self._sorted, text, key=_text)
        best, length = None, 0
        for leader in self._sorted[max(index - 1, 0) : index + 1]:
            # A leader of a later tier might be kept from running by the follower's own.
            if leader.text[0] == salt and leader.seat.request.tier <= request.tier:
                overlap = common_length(leader.text[1], key) // TOKEN_BYTES
                if overlap > length:
                    best, length = leader, overlap
        length = request.boundary(length, self._memory.page_size)
        if best is None or length <= best.start or (saved := length - self._memory.cached_tokens(request)) <= 0:
            return False
        if length - best.start < MIN_SAVED_TOKENS and self._repeated + saved <= MAX_REPEATED_TOKENS:
            self._repeated += saved
            return False
        self._memory.expect(best.seat, length)
        best.followers.append((length, request))
        return True

    def advance(self, seat: Allocation) -> list[Request]:
        """The followers whose pages the seat has now published."""
        leader = self._by_seat.get(seat)
        if leader is None or seat.computed >= seat.prefill_end:
            return self.resign(seat)
        served = [request for length, request in leader.followers if length <= seat.computed]
        leader.followers = [entry for entry in leader.followers if entry[0] > seat.computed]
        return served

    def resign(self, seat: Allocation) -> list[Request]:
        """All the seat's followers, who have nothing more to wait for."""
        leader = self._by_seat.pop(seat, None)
        if leader is None:
            return []
        del self._sorted[self._sorted.index(leader, bisect_left(self._sorted, leader.text, key=_text))]
        self._repeated = 0
        return [request for _, request in leader.followers]
