"""Shares a step's tokens: first among the decodes, then among the chunks of prompts, then among newcomers."""

import math
from collections.abc import Collection

from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import RequestError
from banyan.protocol.sizes import round_down
from banyan.scheduler.admissions import Admissions, largest_step, splits_prompts, step_budget
from banyan.scheduler.images import ImageRounds
from banyan.scheduler.pipeline import microbatch
from banyan.scheduler.request import Allocation, Request, Tier
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.step_time import StepTime
from banyan.settings.config import SchedulerConfig

LIGHT_STEP = 256  # up to about this many tokens, a step's matmuls take little longer than reading the weights
PACED_DECODES = range(16, 193)  # enough of them to be worth shielding, and few enough to leave room in a light step
# More waiting requests or uncached tokens than these are a burst, which large steps clear soonest.
PACED_WAITING = 8
PACED_BACKLOG = 2048
STEP_UNIT = 128  # a step that its time limits ends at a multiple of this, so that no tile or graph is part empty


class Budget:
    def __init__(
        self, config: SchedulerConfig, capacity: Capacity, admissions: Admissions, speculation: DraftPolicy
    ) -> None:
        self.largest = largest_step(config, capacity)
        self.step_time = StepTime()
        self._first_budget = step_budget(config, capacity)
        self._step_tokens = self._first_budget
        self._stall_seconds = config.prefill_stall_ms / 1000 if config.prefill_stall_ms > 0 else math.inf
        self._capacity = capacity
        self._admissions = admissions
        self._speculation = speculation
        self._memory = admissions.memory
        self._running = admissions.batch.allocations
        self._max_length = capacity.max_request_tokens  # drafting may reach past a request's own end, up to this
        self._splits_prompts = splits_prompts(config, capacity)
        # While the tower runs, it has half of the time by which streams may be stalled.
        slices_tower = capacity.has_tower and self._splits_prompts and config.prefill_stall_ms > 0
        self.images = ImageRounds(self._stall_seconds / 2 if slices_tower else None)
        self._tokens_left = 0  # in the step being planned
        self._seconds_left = math.inf
        self._has_foreground = False
        self._refused: tuple[Request, int] | None = None  # who did not fit, at which version of the memory

    def check(self, tokens: int | None) -> None:
        """The runner's buffers hold the first budget, and every slot needs a token of it."""
        most = self._first_budget if self._splits_prompts else -1
        least = min(self._capacity.max_running_requests, most)
        if tokens is None or least <= tokens <= most:
            return
        allowed = f"be from {least:,} to {most:,}"
        if not self._splits_prompts:
            allowed = "not change from -1: prompts are not split"
        raise RequestError(f"`chunked_prefill_size` must {allowed}.", "server_args.chunked_prefill_size")

    def resize(self, tokens: int | None) -> None:
        if tokens and self._splits_prompts:
            self._step_tokens = tokens

    def share(self, requests: Collection[Request], has_foreground: bool) -> None:
        """Sets each allocation's `count` for the next step, and admits or retracts as the memory allows."""
        self._has_foreground = has_foreground
        prefilling, growing = self._plan_decodes()
        may_admit = self._grow(growing)
        self._pace(prefilling, requests)
        prefilling.sort(key=_chunk_order)
        for allocation in prefilling:
            request = allocation.request
            if may_admit:
                self._admit(ahead_of=request)
            if request.allocation is allocation and request.status == "running":
                self._plan_chunk(allocation)
        if may_admit:
            self._admit(ahead_of=None)

    def _plan_decodes(self) -> tuple[list[Allocation], list[Allocation]]:
        """Starts the budget. Returns the allocations that are behind the host's tokens, and those that need pages."""
        allocations = self._running
        if self._capacity.stages > 1:
            steps = self._admissions.steps
            oldest_in_flight = steps[0].plan.step if steps else self._admissions.totals.steps + 1
            allocations = microbatch(allocations, self._capacity.stages, oldest_in_flight)
        self._speculation.allot(allocations, self._step_tokens)
        draft_reach = self._speculation.reach
        decode_tokens = 0
        prefilling = []
        growing = []
        for allocation in allocations:
            request = allocation.request
            if allocation.decoding:
                # The request's last token needs no KV.
                count = min(1, request.max_length - 1 - allocation.planned_len) + allocation.drafts
                allocation.count = count
                decode_tokens += count
                needed_len = allocation.planned_len + count + draft_reach
                if allocation.reserved_len < needed_len and allocation.reserved_len < self._max_length:
                    growing.append(allocation)
            else:
                allocation.count = 0
                prefilling.append(allocation)
                if allocation.reserved_len < request.length:
                    growing.append(allocation)
        self._tokens_left = self._step_tokens - decode_tokens
        self._seconds_left = math.inf
        if decode_tokens and self._splits_prompts:
            self._seconds_left = self._stall_seconds - self.images.seconds_taken
        return prefilling, growing

    def _pace(self, prefilling: list[Allocation], requests: Collection[Request]) -> None:
        """Spreads a few prompts over several decode steps, where they cost less and stall nobody."""
        decodes = self._step_tokens - self._tokens_left
        waiting = len(requests) - len(self._running)
        can_pace = self._capacity.spreads_prompts and self._splits_prompts
        if not can_pace or decodes not in PACED_DECODES or waiting > PACED_WAITING:
            return
        backlog = sum(allocation.request.length - allocation.planned_len for allocation in prefilling)
        if waiting:
            queued = [request for request in requests if request.allocation is None]
            backlog += sum(request.length - self._memory.cached_tokens(request) for request in queued)
        if backlog <= PACED_BACKLOG:
            self._tokens_left = min(self._tokens_left, max(LIGHT_STEP - decodes, backlog // 4))

    def _grow(self, allocations: list[Allocation]) -> bool:
        """Finds pages for the allocations, by retraction if it must. Returns whether there were enough without."""
        had_enough = True
        for allocation in sorted(allocations, key=_rank):
            request = allocation.request
            reach = min(allocation.planned_len + allocation.count + self._speculation.reach, self._max_length)
            length = max(reach, request.length)
            while request.status == "running" and not self._memory.grow(allocation, length):
                had_enough = False
                if self._admissions.is_returning:
                    self._tokens_left += allocation.count
                    allocation.count = 0
                    break
                self._retract(max(self._running, key=_rank))
        return had_enough

    def _plan_chunk(self, allocation: Allocation) -> None:
        request = allocation.request
        if request.source.background and self._has_foreground and self._splits_prompts:
            # Background requests come last, so no other loses by this.
            self._tokens_left = min(self._tokens_left, LIGHT_STEP)
        allowed = 0
        if self._tokens_left > 0:
            # Encoder KV has a pass of its own, so it may overdraw the budget.
            encoder_tokens = max(request.text_start - allocation.planned_len, 0)
            allowed = self._tokens_left + encoder_tokens
        ready = min(request.length, allocation.reserved_len) - allocation.planned_len
        allocation.count = min(ready, allowed)
        if allocation.count and request.items:
            allocation.count = self.images.ready_tokens(allocation)
        self._tokens_left -= allocation.count
        if allocation.count and allocation.planned_len >= request.text_start:
            self._keep_in_time(allocation)
        if request.whole_spans and allocation.count:
            self._keep_spans_whole(allocation)
        if allocation.count:
            self._admissions.queue.serve(request, request.length - allocation.planned_len - allocation.count)

    def _keep_in_time(self, allocation: Allocation) -> None:
        """Shortens the chunk that would keep decoding requests waiting too long. Later prompts then get nothing."""
        token_seconds = self.step_time.seconds_per_token(allocation.planned_len, allocation.count)
        if allocation.count * token_seconds <= self._seconds_left:
            self._seconds_left -= allocation.count * token_seconds
            return
        other_tokens = sum(other.count for other in self._running) - allocation.count
        step_tokens = round_down(other_tokens + int(self._seconds_left / token_seconds), STEP_UNIT)
        allocation.count = min(allocation.count, max(step_tokens - other_tokens, STEP_UNIT))
        self._tokens_left = 0

    def _keep_spans_whole(self, allocation: Allocation) -> None:
        """Ends the chunk before a whole span that it would cut, or after one that it begins with.

        Later prompts then get nothing, so a span that waits for room is sure to find it.
        """
        start = allocation.planned_len
        end = start + allocation.count
        span = next((span for span in allocation.request.whole_spans if span.start < end < span.stop), None)
        if span is None:
            return
        allocation.count = 0
        self._tokens_left = 0
        step_room = self.largest - sum(other.count for other in self._running)
        fits = span.start == start and span.stop <= min(start + step_room, allocation.reserved_len)
        allocation.count = (span.stop if fits else span.start) - start

    def _admit(self, ahead_of: Request | None) -> None:
        queue = self._admissions.queue
        while request := queue.first():
            if self._refused == (request, self._memory.version):
                return
            if ahead_of is not None and request.precedence >= ahead_of.precedence:
                return
            if self._admissions.holds(request):
                queue.pop()
                continue
            allocation = None
            if self._memory.free_slots:
                if self._tokens_left <= 0 or self._speculation.crowds_out_newcomers(len(self._running)):
                    return
                if not self.images.has_room_for(request):
                    return
                if self._admissions.defers(request):
                    queue.pop()
                    continue
                if not self._splits_prompts and self._uncached_tokens(request) > self._tokens_left:
                    return
                verdict = self._admissions.hold_back(request)
                if verdict == "postponed":
                    continue
                if verdict == "wait":
                    return
                if self._admissions.defers_for_restore(request):
                    queue.pop()
                    continue
                allocation = self._admissions.allocate(request)
            if allocation is None:
                self._refused = (request, self._memory.version)
                self._make_way(request)
                continue
            queue.pop()
            if self._admissions.admit(allocation):
                self._plan_chunk(allocation)

    def _make_way(self, first: Request) -> None:
        """Retracts requests of later tiers, as many as it takes to admit a step's worth of those that wait."""
        if self._admissions.is_returning:
            return
        victims = sorted((each for each in self._running if each.request.tier > first.tier), key=_rank)
        if not victims:
            return
        queue = self._admissions.queue
        slots = len(self._memory.free_slots)
        pages = self._memory.spare_pages
        tokens = self._step_tokens
        num_victims = len(victims)
        claimants = []
        while victims and tokens > 0 and (request := queue.first()) and request.tier == first.tier:
            queue.pop()
            claimants.append(request)
            needed = self._memory.pages_needed(request)
            slots -= 1
            pages -= needed
            tokens -= needed * self._memory.page_size
            while victims and (slots < 0 or pages < 0):
                victim = victims.pop()
                slots += 1
                pages += self._admissions.batch.own_pages(victim)
                self._retract(victim)
        for request in reversed(claimants):
            queue.put_back(request)
        if len(victims) == num_victims:  # full attention has room, so it is a window or a state that does not fit
            self._retract(victims.pop())

    def _uncached_tokens(self, request: Request) -> int:
        return request.length - self._memory.cached_tokens(request)

    def _retract(self, allocation: Allocation) -> None:
        self._tokens_left += allocation.count
        self._admissions.retract(allocation)


def _rank(allocation: Allocation) -> tuple[Tier, int]:
    return allocation.request.rank


def _chunk_order(allocation: Allocation) -> tuple[Tier, bool, tuple[Tier, int], int]:
    """Forced text is output, so within a tier it goes ahead of prompts."""
    request = allocation.request
    return request.tier, allocation.forced is None, request.precedence, request.arrival
