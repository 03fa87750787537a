"""Shares a step's tokens: first among the decodes, then among the chunks of prompts, then among newcomers."""

from collections.abc import Collection

from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import RequestError
from banyan.scheduler.admissions import Admissions, largest_step, splits_prompts
from banyan.scheduler.pipeline import microbatch
from banyan.scheduler.request import Allocation, Request, Tier
from banyan.scheduler.speculation import DraftPolicy
from banyan.settings.config import SchedulerConfig

LIGHT_STEP = 256  # up to about this many tokens, a step's products take little longer than reading the weights
PACED_DECODES = range(16, 193)  # enough of them to be worth shielding, and few enough to leave room in a light step
PACED_WAITING, PACED_BACKLOG = 8, 2048  # more requests or uncached tokens are a burst, which large steps clear soonest


class Budget:
    def __init__(
        self, config: SchedulerConfig, capacity: Capacity, seating: Admissions, speculation: DraftPolicy
    ) -> None:
        self._capacity, self._seating, self._speculation = capacity, seating, speculation
        self._memory, self._seats = seating.memory, seating.batch.seats
        self._longest = capacity.max_request_tokens  # drafting may reach past a request's own end, up to this
        self._splits = splits_prompts(config, capacity)
        self.largest = self._tokens = largest_step(config, capacity)  # the first is what the runner's buffers hold
        self._left = 0  # in the step being planned
        self._has_live = False  # whether any request is not background
        self._refused: tuple[Request, int] | None = None  # who did not fit, at which version of the memory

    def check(self, tokens: int | None) -> None:
        """The runner's buffers hold the first budget, and every seat needs a token of it."""
        most = self.largest if self._splits else -1
        least = min(self._capacity.max_running_requests, most)
        if tokens is not None and not least <= tokens <= most:
            allowed = f"be from {least:,} to {most:,}" if self._splits else "not change from -1: prompts are not split"
            raise RequestError(f"`chunked_prefill_size` must {allowed}.", "server_args.chunked_prefill_size")

    def resize(self, tokens: int | None) -> None:
        if tokens and self._splits:
            self._tokens = tokens

    def share(self, requests: Collection[Request], has_live: bool) -> None:
        """Sets each seat's `count` for the next step, and admits or retracts as the memory allows."""
        self._has_live = has_live
        behind, growing = self._plan_decodes()
        admitting = self._grow(growing)
        self._pace(behind, requests)
        # Forced text is output, so it goes ahead of prompts.
        behind.sort(key=lambda seat: (seat.request.tier, seat.forced is None, seat.request.rank))
        for seat in behind:
            if admitting:
                self._admit(ahead_of=seat.request.tier)
            if seat.request.seat is seat and seat.request.status == "running":
                self._plan_chunk(seat)
        if admitting:
            self._admit(ahead_of=None)

    def _plan_decodes(self) -> tuple[list[Allocation], list[Allocation]]:
        """Starts the budget. Returns the seats that are behind the host's tokens, and those that need pages."""
        seats, reach = self._seats, self._speculation.reach
        left, behind, growing = self._tokens, [], []
        if self._capacity.stages > 1:
            oldest = steps[0].plan.step if (steps := self._seating.steps) else self._seating.totals.steps + 1
            seats = microbatch(seats, self._capacity.stages, oldest)
        if self._speculation.offers:
            self._speculation.allot(seats, self._tokens)
        for seat in seats:
            request = seat.request
            if seat.decoding:
                count = min(1, request.max_length - 1 - seat.planned) + seat.drafts  # the last token needs no KV
                seat.count = count
                left -= count
                if seat.planned + count + reach > seat.room < self._longest:
                    growing.append(seat)
            else:
                seat.count = 0
                behind.append(seat)
                if len(request.tokens) > seat.room:
                    growing.append(seat)
        self._left = left
        return behind, growing

    def _pace(self, behind: list[Allocation], requests: Collection[Request]) -> None:
        """Spreads a few prompts over several decode steps, where they cost less and stall nobody."""
        decodes, waiting = self._tokens - self._left, len(requests) - len(self._seats)
        if not (self._capacity.weight_bound and self._splits and decodes in PACED_DECODES and waiting <= PACED_WAITING):
            return
        backlog = sum(len(seat.request.tokens) - seat.planned for seat in behind)
        for request in requests if waiting else ():
            if request.seat is None:
                backlog += len(request.tokens) - self._memory.cached_tokens(request)
        if backlog <= PACED_BACKLOG:
            self._left = min(self._left, max(LIGHT_STEP - decodes, backlog // 4))

    def _grow(self, seats: list[Allocation]) -> bool:
        """Finds pages for the seats, by retraction if it must. Returns whether there were enough without."""
        served = True
        for seat in sorted(seats, key=_rank):
            request = seat.request
            reach = min(seat.planned + seat.count + self._speculation.reach, self._longest)
            length = max(reach, len(request.tokens))
            while request.status == "running" and not self._memory.grow(seat, length):
                served = False
                if self._seating.is_returning:
                    self._left += seat.count
                    seat.count = 0
                    break
                self._retract(max(self._seats, key=_rank))
        return served

    def _plan_chunk(self, seat: Allocation) -> None:
        if seat.request.source.background and self._has_live and self._splits:
            self._left = min(self._left, LIGHT_STEP)  # background comes last, so this costs no live request
        # A preface has a pass of its own, so it may overdraw the budget.
        allowed = self._left + max(seat.request.text_start - seat.planned, 0) if self._left > 0 else 0
        seat.count = min(min(len(seat.request.tokens), seat.room) - seat.planned, allowed)
        self._left -= seat.count
        if seat.request.wholes and seat.count:
            self._keep_whole(seat)

    def _keep_whole(self, seat: Allocation) -> None:
        """Ends the chunk before a whole span that it would cut, or after one that it begins with.

        Later prompts then get nothing, so a span that waits for room is sure to find it.
        """
        start, end = seat.planned, seat.planned + seat.count
        if span := next((span for span in seat.request.wholes if span.start < end < span.stop), None):
            seat.count, self._left = 0, 0
            room = min(self.largest - sum(other.count for other in self._seats), seat.room - start)
            seat.count = (span.stop if span.start == start and span.stop - start <= room else span.start) - start

    def _admit(self, ahead_of: Tier | None) -> None:
        memory, queue = self._memory, self._seating.queue
        while (request := queue.first()) and self._refused != (request, memory.version):
            if ahead_of is not None and request.tier >= ahead_of:
                return
            if self._seating.holds(request):
                queue.pop()
                continue
            seat = None
            if memory.free_slots:
                if self._left <= 0:
                    return
                if self._seating.defers(request):
                    queue.pop()
                    continue
                if not self._splits and len(request.tokens) - memory.cached_tokens(request) > self._left:
                    return
                seat = memory.seat(request)
            if seat is None:
                self._refused = (request, memory.version)
                self._make_way(request)
            else:
                queue.pop()
                if self._seating.take(seat):
                    self._plan_chunk(seat)

    def _make_way(self, first: Request) -> None:
        """Retracts requests of later tiers, as many as it takes to seat a step's worth of those that wait."""
        memory, queue = self._memory, self._seating.queue
        if self._seating.is_returning:
            return
        victims = sorted((seat for seat in self._seats if seat.request.tier > first.tier), key=_rank)
        if victims and memory.lacks_side_pages(first):
            self._retract(victims.pop())
            return
        slots, pages, tokens = len(memory.free_slots), memory.spare_pages, self._tokens
        claimants = []
        while victims and tokens > 0 and (request := queue.first()) and request.tier == first.tier:
            queue.pop()
            claimants.append(request)
            needed = memory.pages_needed(request)
            slots, pages, tokens = slots - 1, pages - needed, tokens - needed * memory.page_size
            while victims and (slots < 0 or pages < 0):
                seat = victims.pop()
                slots, pages = slots + 1, pages + self._seating.batch.own_pages(seat)
                self._retract(seat)
        for request in reversed(claimants):
            queue.put_back(request)

    def _retract(self, seat: Allocation) -> None:
        self._left += seat.count
        self._seating.retract(seat)


def _rank(seat: Allocation) -> tuple[Tier, int]:
    return seat.request.rank
