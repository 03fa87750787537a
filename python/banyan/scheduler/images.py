"""Holds a prompt's chunk back while the vision tower encodes its images, a slice of time before each step.

The tower works in rounds. A round has the images that the chunks of one plan had to wait for. None of this is needed
for a right answer: a runner that lacks an image's vectors encodes it within the step, and only the other rows wait.
"""

from banyan.protocol.messages import MultimodalItem
from banyan.protocol.plan import ROUND_TOKENS, Runner
from banyan.scheduler.request import Allocation, Request

Round = dict[Allocation, list[MultimodalItem]]


class ImageRounds:
    def __init__(self, slice_seconds: float | None) -> None:
        """With None, no chunk is held back."""
        self.seconds_taken = 0.0  # by the tower, before the step that is being planned
        self._slice_seconds = slice_seconds
        self._current: Round = {}
        self._next: Round = {}  # each plan makes it anew
        self._next_tokens = 0

    @property
    def in_progress(self) -> bool:
        return bool(self._current or self._next)

    def advance(self, runner: Runner) -> None:
        """Gives the tower its slice. This comes before each plan."""
        self.seconds_taken = 0.0
        if not self.in_progress:
            return
        assert self._slice_seconds is not None
        if not any(map(_is_running, self._current)):
            self._current = {allocation: items for allocation, items in self._next.items() if _is_running(allocation)}
            runner.start_encoding([item for items in self._current.values() for item in items])
        self._next = {}
        self._next_tokens = 0
        self.seconds_taken = self._slice_seconds
        if runner.continue_encoding(self._slice_seconds):
            for allocation, items in self._current.items():
                allocation.encoded_len = items[-1].stop
            self._current = {}

    def has_room_for(self, request: Request) -> bool:
        """A request that could not join the next round would only hold memory if it were admitted."""
        return self._next_tokens < ROUND_TOKENS or not request.items

    def ready_tokens(self, allocation: Allocation) -> int:
        """How much of the allocation's chunk may run now. If nothing may, its images join the next round."""
        if self._slice_seconds is None:
            return allocation.count
        request = allocation.request
        start = allocation.planned_len
        encoded_len = max(start, allocation.encoded_len)
        missing = [item for item in request.items if item.stop > encoded_len]
        if not missing or missing[0].start >= start + allocation.count:
            return allocation.count
        if start < allocation.encoded_len:
            # Encoder KV is computed whole, so any further images of it are encoded within the step.
            return allocation.count if request.encoder_kv else missing[0].start - start
        if allocation not in self._current:
            self._join_next(allocation, missing)
        return 0

    def _join_next(self, allocation: Allocation, missing: list[MultimodalItem]) -> None:
        """Images far behind the first are left for later, since their vectors might be evicted before their turn."""
        for item in missing:
            if self._next_tokens >= ROUND_TOKENS or item.start >= missing[0].start + ROUND_TOKENS:
                return
            self._next.setdefault(allocation, []).append(item)
            self._next_tokens += item.length


def _is_running(allocation: Allocation) -> bool:
    request = allocation.request
    return request.allocation is allocation and request.status == "running"
