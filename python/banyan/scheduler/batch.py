"""The running requests, in the radix tree's order, and the plan that they make."""

from bisect import bisect_right
from dataclasses import replace

from banyan.cache.keys import common_length
from banyan.protocol.plan import Admission, PageWrite, Scoring, StepPlan
from banyan.scheduler.request import Allocation


class Batch:
    """Seats sorted by the tree pages that they hold, which puts those under any node side by side.

    The order and the overlaps change only when a seat comes, goes or publishes pages, so a
    step's cost does not depend on the length of what is shared.
    """

    def __init__(self, page_size: int) -> None:
        self.seats: list[Allocation] = []
        self._page_size = page_size
        self._prefixes: list[list[int]] = []
        self._shared: list[int] = []  # tokens in common with the seat before

    def add(self, seat: Allocation) -> None:
        prefix = seat.pages[: seat.in_tree]
        index = bisect_right(self._prefixes, prefix)
        self.seats.insert(index, seat)
        self._prefixes.insert(index, prefix)
        self._shared.insert(index, 0)
        for i in range(max(index, 1), min(index + 2, len(self.seats))):
            self._shared[i] = common_length(self._prefixes[i - 1], self._prefixes[i]) * self._page_size

    def remove(self, seat: Allocation) -> None:
        index = self.seats.index(seat)
        del self.seats[index], self._prefixes[index]
        shared = self._shared.pop(index)
        if index < len(self.seats):
            self._shared[index] = min(self._shared[index], shared)

    def own_pages(self, seat: Allocation) -> int:
        """How many of the seat's pages no other seat holds."""
        index = self.seats.index(seat)
        return len(seat.pages) - max(self._shared[index : index + 2]) // self._page_size

    def plan(self, step: int) -> tuple[StepPlan, list[Allocation]] | None:
        """Makes a row of each seat that has a `count`, and records that the device will run it."""
        rows = [seat for seat in self.seats if seat.count]
        if not rows:
            return None
        shared = self._shared.copy() if len(rows) == len(self.seats) else self._shared_between_rows()
        slots: list[int] = []
        starts: list[int] = []
        counts: list[int] = []
        plan = StepPlan(step, slots, starts, counts, [True] * len(rows), shared)
        for seat in rows:
            if not seat.decoding:
                _describe_chunk(plan, len(slots), seat)
            if seat.written < len(seat.pages):
                plan.page_writes.append(PageWrite(seat.slot, seat.written, seat.pages[seat.written :]))
                seat.written = len(seat.pages)
            slots.append(seat.slot)
            starts.append(seat.planned)
            counts.append(seat.count)
            seat.planned += seat.count
            seat.last_step = step
        return plan, rows

    def _shared_between_rows(self) -> list[int]:
        """Two rows share the least of the overlaps from one to the other."""
        between: list[int] = []
        least: int | None = None
        for seat, shared in zip(self.seats, self._shared):
            if least is None or shared < least:
                least = shared
            if seat.count:
                between.append(least)
                least = None
        return between


def _describe_chunk(plan: StepPlan, row: int, seat: Allocation) -> None:
    """Adds what a row needs when its tokens come from the host: a prompt, retracted output or forced text."""
    request, start, end = seat.request, seat.planned, seat.planned + seat.count
    if not seat.last_step:
        source = request.source
        settings = source.sampling, source.logprobs, bool(source.extras and source.extras.embeds), request.preface
        admission = Admission(seat.slot, request.tokens.copy(), request.num_prompt, start, *settings)
        if request.place is not None:
            admission = replace(admission, adapter=source.adapter, place=request.place)
        plan.admitted.append(admission)
    if seat.forced is not None:
        plan.forced.append(seat.forced)
        seat.forced = None
    unscored = request.unscored()
    first, last = max(unscored.start, start), min(unscored.stop, end)
    if first < last:
        plan.scorings.append(Scoring(row, first - start, request.tokens[first + 1 : last + 1]))
    plan.samples[row] = seat.decoding = len(request.tokens) == end < request.max_length
