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
    allocation: Allocation
    start: int  # where its computing began
    followers: list[tuple[int, Request]] = field(default_factory=list)  # each with the length it waits for


_text = attrgetter("text")


class Prefills:
    """The prompts being computed, and the requests that wait for their pages."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sorted: list[_Leader] = []  # by text, so a prompt's longest overlap is with a neighbour
        self._by_allocation: dict[Allocation, _Leader] = {}
        self._repeated = 0  # tokens computed again rather than waited for, since a leader last ended

    def lead(self, allocation: Allocation) -> None:
        if allocation.prefill_len - allocation.computed_len < self._memory.page_size:
            return
        request = allocation.request
        text = request.namespace, request.key(0, allocation.prefill_len)
        leader = _Leader(text, allocation, allocation.computed_len)
        self._by_allocation[allocation] = leader
        insort(self._sorted, leader, key=_text)

    def follow(self, request: Request) -> bool:
        """Keeps the request if a leader is about to cache enough of its prefix."""
        leader, overlap = self._best_leader(request)
        length = request.boundary(overlap, self._memory.page_size)
        if leader is None or length <= leader.start:
            return False
        saved = length - self._memory.cached_tokens(request)
        if saved <= 0:
            return False
        if length - leader.start < MIN_SAVED_TOKENS and self._repeated + saved <= MAX_REPEATED_TOKENS:
            self._repeated += saved
            return False
        self._memory.expect(leader.allocation, length)
        leader.followers.append((length, request))
        return True

    def advance(self, allocation: Allocation) -> list[Request]:
        """The followers whose pages the allocation has now published."""
        leader = self._by_allocation.get(allocation)
        if leader is None or allocation.computed_len >= allocation.prefill_len:
            return self.resign(allocation)
        served = [request for length, request in leader.followers if length <= allocation.computed_len]
        leader.followers = [entry for entry in leader.followers if entry[0] > allocation.computed_len]
        return served

    def resign(self, allocation: Allocation) -> list[Request]:
        """All the allocation's followers, who have nothing more to wait for."""
        leader = self._by_allocation.pop(allocation, None)
        if leader is None:
            return []
        del self._sorted[self._sorted.index(leader, bisect_left(self._sorted, leader.text, key=_text))]
        self._repeated = 0
        return [request for _, request in leader.followers]

    def _best_leader(self, request: Request) -> tuple[_Leader | None, int]:
        """The one whose prompt overlaps most with the request's, and by how many tokens."""
        key = self._memory.reusable(request)
        index = bisect_left(self._sorted, (request.namespace, key), key=_text)
        best = None
        longest = 0
        for leader in self._sorted[max(index - 1, 0) : index + 1]:
            namespace, leader_key = leader.text
            # A leader of a later tier might be kept from running by the follower's own.
            if namespace != request.namespace or leader.allocation.request.tier > request.tier:
                continue
            overlap = common_length(leader_key, key) // TOKEN_BYTES
            if overlap > longest:
                best = leader
                longest = overlap
        return best, longest
