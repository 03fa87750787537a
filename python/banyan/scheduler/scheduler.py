"""Continuous batching: decides what each step computes, and applies what comes back."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count as counter

from banyan.cache.keys import Marks
from banyan.config import SchedulerConfig
from banyan.grammar.masks import Grammars
from banyan.grammar.trees import mask_drafts
from banyan.messages import (
    Capacity,
    Finish,
    GenerateRequest,
    Load,
    RequestError,
    TokenBatch,
    Tokens,
    Tune,
)
from banyan.plan import Forced, Mover, Processing, StepPlan, StepResult, TokenMasks
from banyan.scheduler import hooks, prefaces
from banyan.scheduler.adapters import AdapterPlaces
from banyan.scheduler.batch import Batch
from banyan.scheduler.grouped_memory import GroupedMemory
from banyan.scheduler.memory import Memory
from banyan.scheduler.pipeline import microbatch
from banyan.scheduler.policy import new_queue, tier_of
from banyan.scheduler.prefills import Prefills
from banyan.scheduler.request import Request, Seat, Tier
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.statistics import Totals
from banyan.scheduler.transfers import Transfers

LIGHT_STEP = 256  # up to about this many tokens, a step's products take little longer than reading the weights
PACED_DECODES = range(16, 193)  # enough of them to be worth shielding, and few enough to leave room in a light step
PACED_WAITING, PACED_BACKLOG = 8, 2048  # more requests or uncached tokens are a burst, which large steps clear soonest


@dataclass(slots=True)
class _Step:
    """A step in flight, and the memory that must outlast it."""

    plan: StepPlan
    seats: list[Seat]
    verifying: dict[int, tuple[int, int]] = field(default_factory=dict)  # by row: the offer, and how many drafts
    leaving: list[Seat] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)


class Scheduler:
    """The calls for a step are `plan`, `masks`, `processings` and `commit`. The step before commits after `plan`."""

    def __init__(
        self,
        config: SchedulerConfig,
        capacity: Capacity,
        grammars: Grammars,
        adaptive: bool = True,
        mover: Mover | None = None,
    ) -> None:
        self.totals = Totals()
        self.admitting = True  # if not, only requests that have run before get seats
        self._held: list[Request] = []  # the others, out of the queue meanwhile so that they block none
        self._config = config
        self._capacity = capacity
        self._longest = capacity.max_request_tokens  # drafting may reach past a request's own end, up to this
        self._grammars = grammars
        self._speculation = DraftPolicy(capacity.drafts, adaptive)
        whole = capacity.pooling is not None and capacity.pooling.whole
        self._splits = config.chunked_prefill_size > 0 and not whole
        slots = capacity.max_running_requests
        self._budget = max(config.chunked_prefill_size, 0 if self._splits else capacity.context_length + slots)
        self._largest_step = self._budget  # which the runner's buffers hold, however the budget is tuned
        self._left = 0  # of the budget, in the step being planned
        # With no more seats than the budget has tokens, every running request gets a token in every step.
        slots = min(slots, self._budget)
        caching = not (config.disable_radix_cache or whole)
        self._memory = (
            GroupedMemory(slots, capacity, caching, self._budget)
            if capacity.side_groups
            else Memory(slots, capacity.num_pages, capacity.page_size, caching)
        )
        self._queue = new_queue(config.schedule_policy, self._memory)
        self._prefills = Prefills(self._memory)
        self._transfers = mover and Transfers(self._memory, mover)
        self.adapters = AdapterPlaces(capacity.adapter_places, capacity.adapters, self._requeue, self._retract)
        self._batch = Batch(capacity.page_size)
        self._requests: dict[int, Request] = {}
        self._live = 0  # of those requests, the ones that are not background
        self._hooked = 0  # and the ones that have Hooks
        self._arrivals = counter()
        self._marks = Marks()
        self._waiting_tokens = 0
        self._refused: tuple[Request, int] | None = None  # who did not fit, at which version of the memory
        self._steps: deque[_Step] = deque()
        self._outbox: list[Tokens] = []

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def transferring(self) -> list[Seat]:
        """The seats that are held outside the batch while their KV moves."""
        return self._transfers.seats if self._transfers else []

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def midway(self) -> bool:
        """Whether some request has begun to run, with a seat now or not."""
        return any(request.cached_tokens is not None for request in self._requests.values())

    def cached_tokens(self, source: GenerateRequest) -> int:
        """How much of a prompt the cache would supply now."""
        source, preface = prefaces.lay_out(source, self._capacity)
        return self._memory.cached_tokens(Request(source, (False, 0), 0, self._longest, self._marks, preface))

    def add(self, source: GenerateRequest) -> None:
        if adapter := source.adapter:
            source = self.adapters.open(source)
        limit, (source, preface) = self._longest, prefaces.lay_out(source, self._capacity)
        request = Request(source, tier_of(source, self._config), next(self._arrivals), limit, self._marks, preface)
        in_text = (span.stop - span.start for span in request.wholes if span.start >= request.text_start)
        self._requests[source.id] = request
        self._live += not source.background
        self._hooked += source.hooks is not None
        self._waiting_tokens += request.num_prompt
        if request.num_prompt + min(source.sampling.max_tokens, 1) > limit:
            message = f"The prompt has {request.num_prompt:,} tokens, and with its output must fit in {limit:,}."
            self._end(request, Finish("error", message=message))
        elif (widest := max(in_text, default=0)) > self._largest_step:
            message = (
                f"{widest:,} tokens of the prompt must be computed together, and a step holds {self._largest_step:,}. "
                "Send a smaller input, or start the server with a larger --chunked-prefill-size."
            )
            self._end(request, Finish("error", message=message, status=400))
        elif adapter and not source.adapter:
            self._end(request, Finish("error", message=f"The adapter {adapter!r} has been unloaded.", status=400))
        elif source.constraint is not None:
            self.totals.grammars_asked += 1
            self._grammars.prepare(source.id, source.constraint, request.stop_ids)
        else:
            self._enqueue(request)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._end(request, Finish("abort"))

    def stop(self, request_id: int) -> None:
        """Drops a request whose end the detokenizer has already reported."""
        if request := self._requests.get(request_id):
            self._retire(request)

    def flush(self) -> None:
        """Empties the prefix cache. No step may be in flight, here or in `retract_all`."""
        self.land_transfers(wait=True)
        if running := len(self._batch.seats) + len(self.transferring):
            raise RequestError(f"{running:,} running request(s) hold KV. Wait, or pause with the mode `retract`.")
        self._memory.cache.clear()
        if self._transfers:
            self._transfers.flush()

    def retract_all(self) -> None:
        self.land_transfers(wait=True)
        for seat in self._batch.seats.copy():
            seat.request.status = "retracted"
            self._vacate(seat)

    def tune(self, order: Tune) -> None:
        """Applies all of the order, or none."""
        largest, budget = self._config.chunked_prefill_size if self._splits else -1, order.chunked_prefill_size
        # The runner's buffers hold the first budget, and every seat needs a token of it.
        if budget is not None and not (seats := min(self._capacity.max_running_requests, largest)) <= budget <= largest:
            allowed = (
                f"be from {seats:,} to {largest:,}" if self._splits else "not change from -1: prompts are not split"
            )
            raise RequestError(f"`chunked_prefill_size` must {allowed}.", "server_args.chunked_prefill_size")
        self._speculation.tune(order)
        if budget and self._splits:
            self._budget = budget
        if order.schedule_policy is not None:
            before, self._queue = self._queue, new_queue(order.schedule_policy, self._memory)
            while request := before.first():
                before.pop()
                self._queue.push(request)

    def land_transfers(self, wait: bool = False) -> None:
        """Acts on the transfers that have ended. With `wait`, those of the host tier all have."""
        if not (landed := self._transfers and self._transfers.land(wait)):
            return
        self._refused = None
        for request in landed.available:
            self._queue.push(request)
        for request, failure in landed.failed:
            self._end(request, failure)
        for seat in landed.freed:
            self._free(seat)
        for seat, cached in landed.filled:
            self._start(seat, cached)
            self._publish(seat)

    def plan(self) -> StepPlan | None:
        """The next step. With none, and none in flight, nothing can run until a message or a grammar arrives."""
        self._enqueue_prepared()
        while self._held and self.admitting:
            self._queue.push(self._held.pop())
        self.adapters.settle()
        self._memory.let_go()
        behind, growing = self._plan_decodes()
        retractions = self.totals.retractions
        admitting = self._grow(growing) and retractions == self.totals.retractions
        self._pace(behind)
        # Forced text is output, so it goes ahead of prompts.
        behind.sort(key=lambda seat: (seat.request.tier, seat.forced is None, seat.request.rank))
        for seat in behind:
            if admitting:
                self._admit(ahead_of=seat.request.tier)
            if seat.request.seat is seat and seat.request.status == "running":
                self._plan_chunk(seat)
        if admitting:
            self._admit(ahead_of=None)
        planned = self._batch.plan(self.totals.steps + 1)
        if planned is None:
            return None
        self.totals.steps += 1
        self._memory.describe(*planned)
        step = _Step(*planned)
        if self._speculation.offers:
            step.verifying = {row: (seat.offer or 0, seat.drafts) for row, seat in enumerate(step.seats) if seat.drafts}
            step.plan = self._speculation.add_drafts(step.plan, step.seats, self._longest)
        if self._hooked:
            step.plan = hooks.add_hooks(step.plan, step.seats)
        self._steps.append(step)
        return step.plan

    def processings(self) -> Sequence[Processing]:
        """The calls of custom processors for the newest step."""
        return hooks.processings(self._steps[-1].plan, self._steps[-1].seats) if self._hooked else ()

    def masks(self) -> TokenMasks | None:
        """What the rows of the newest step may sample. Text that a grammar dictates is output here and now."""
        step = self._steps[-1]
        guided = {
            row: guide
            for row, seat in enumerate(step.seats)
            if (guide := seat.request.guide) and step.plan.samples[row] and seat.request.status == "running"
        }
        if not guided:
            return None
        rows = [row for row, guide in guided.items() if guide.restricts]
        bits, outcomes = self._grammars.masks([guided[row] for row in rows])
        for row, outcome in zip(rows, outcomes):
            seat = step.seats[row]
            if isinstance(outcome, Finish):
                self._end(seat.request, outcome)
            elif outcome and seat.request.source.logprobs is None and not seat.request.stepwise:
                seat.planned -= step.verifying.pop(row, (0, 0))[1]  # no draft will be accepted
                self._jump(seat, outcome)
        if not step.plan.drafts:
            return TokenMasks(rows, bits)
        settled = {row for row, outcome in zip(rows, outcomes) if outcome}
        trees = {row: (guide, None if row in settled else step.seats[row].tree) for row, guide in guided.items()}
        return mask_drafts(self._grammars, TokenMasks(rows, bits), step.plan.drafts, trees)

    def commit(self, result: StepResult) -> None:
        """Applies the oldest step in flight."""
        for row, finish in result.failures.items():  # ended while their step is in flight, as an abort would be
            self._steps[0].seats[row].spoiled = True
            if (request := self._steps[0].seats[row].request).status != "finished":
                self._end(request, finish)
        step = self._steps.popleft()
        for row, states in result.states.items():
            if (seat := step.seats[row]).request.status != "finished":
                seat.request.capture(seat.computed, states)
        for row, scores in result.prompt_logprobs.items():
            step.seats[row].request.prompt_logprobs += scores
        for row, tree in result.trees.items():
            step.seats[row].tree = tree
        logprobs, drafts = result.logprobs, step.plan.drafts
        for row, (seat, count, run) in enumerate(zip(step.seats, step.plan.counts, result.token_ids)):
            request = seat.request
            start, known = seat.computed, len(request.tokens)
            if request.status == "finished":
                # Its token is discarded, but its KV is good for the cache, unless it is that of drafts.
                if start + count <= known and not (drafts and drafts[row]) and not seat.spoiled:
                    seat.computed += count
                continue
            if drafts and drafts[row]:  # those that were rejected leave no KV
                count = len(run)
                self._record(seat, step.verifying.get(row), count)
            seat.computed = start + count
            if start < seat.prefill_end:
                self._publish(seat)
            if start + count >= known:
                tokens = request.append(run, logprobs.get(row))
                tokens.verified = row in step.verifying
                self._outbox.append(tokens)
                if tokens.finish is not None:
                    self._retire(request)
        if step.duplicates:
            self._memory.free(step.duplicates)
        for seat in step.leaving:
            self._release(seat)

    def _record(self, seat: Seat, verified: tuple[int, int] | None, run_length: int) -> None:
        if verified is not None:
            offer, drafts = verified
            seat.planned -= drafts + 1 - run_length
            self._speculation.record(offer, run_length)
            self.totals.verifications += 1
            self.totals.verified_tokens += run_length
            self.totals.drafted_tokens += drafts

    def take_output(self) -> TokenBatch:
        """All that has been output since the last call."""
        rows, self._outbox = self._outbox, []
        self.totals.output_tokens += sum([len(row.token_ids) for row in rows])
        running = len(self._batch.seats)
        load = Load(running, len(self._requests) - running, self._memory.used_tokens, self._waiting_tokens)
        return TokenBatch(rows, load)

    def audit(self) -> None:
        """Raises AuditError unless every slot and page has exactly one owner."""
        seats = self._batch.seats + [seat for step in self._steps for seat in step.leaving] + self.transferring
        self._memory.audit(seats, (page for step in self._steps for page in step.duplicates))

    def _enqueue_prepared(self) -> None:
        for request_id, guide in self._grammars.take_prepared():
            self.totals.grammars_prepared += 1
            if request := self._requests.get(request_id):
                if isinstance(guide, Finish):
                    self._end(request, guide)
                else:
                    request.guide = guide
                    self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        if not (self._transfers and self._transfers.claim(request)):
            self._queue.push(request)

    def _plan_decodes(self) -> tuple[list[Seat], list[Seat]]:
        """Starts the budget. Returns the seats that are behind the host's tokens, and those that need pages."""
        seats, reach = self._batch.seats, self._speculation.reach
        left, behind, growing = self._budget, [], []
        if self._capacity.stages > 1:
            oldest = self._steps[0].plan.step if self._steps else self.totals.steps + 1
            seats = microbatch(seats, self._capacity.stages, oldest)
        if self._speculation.offers:
            self._speculation.allot(seats, self._budget)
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

    def _pace(self, behind: list[Seat]) -> None:
        """Spreads a few prompts over several decode steps, where they cost less and stall nobody."""
        decodes, waiting = self._budget - self._left, len(self._requests) - len(self._batch.seats)
        if not (self._capacity.weight_bound and self._splits and decodes in PACED_DECODES and waiting <= PACED_WAITING):
            return
        backlog = sum(len(seat.request.tokens) - seat.planned for seat in behind)
        for request in self._requests.values() if waiting else ():
            if request.seat is None:
                backlog += len(request.tokens) - self._memory.cached_tokens(request)
        if backlog <= PACED_BACKLOG:
            self._left = min(self._left, max(LIGHT_STEP - decodes, backlog // 4))

    def _grow(self, seats: list[Seat]) -> bool:
        """Finds pages for the seats, by retraction if it must. Returns whether none of them has to sit out."""
        served = True
        for seat in sorted(seats, key=_rank):
            request = seat.request
            reach = min(seat.planned + seat.count + self._speculation.reach, self._longest)
            length = max(reach, len(request.tokens))
            while request.status == "running" and not self._memory.grow(seat, length):
                if self._memory_is_returning():
                    self._left += seat.count
                    seat.count, served = 0, False
                    break
                self._retract(max(self._batch.seats, key=_rank))
        return served

    def _plan_chunk(self, seat: Seat) -> None:
        if seat.request.source.background and self._live and self._splits:
            self._left = min(self._left, LIGHT_STEP)  # background comes last, so this costs no live request
        # A preface has a pass of its own, so it may overdraw the budget.
        allowed = self._left + max(seat.request.text_start - seat.planned, 0) if self._left > 0 else 0
        seat.count = min(min(len(seat.request.tokens), seat.room) - seat.planned, allowed)
        self._left -= seat.count
        if seat.request.wholes and seat.count:
            self._keep_whole(seat)

    def _keep_whole(self, seat: Seat) -> None:
        """Ends the chunk before a whole span that it would cut, or after one that it begins with.

        Later prompts then get nothing, so a span that waits for room is sure to find it.
        """
        start, end = seat.planned, seat.planned + seat.count
        if span := next((span for span in seat.request.wholes if span.start < end < span.stop), None):
            seat.count, self._left = 0, 0
            room = min(self._largest_step - sum(other.count for other in self._batch.seats), seat.room - start)
            seat.count = (span.stop if span.start == start and span.stop - start <= room else span.start) - start

    def _admit(self, ahead_of: Tier | None) -> None:
        memory = self._memory
        while (request := self._queue.first()) and self._refused != (request, memory.version):
            if ahead_of is not None and request.tier >= ahead_of:
                return
            if not self.admitting and request.cached_tokens is None:
                self._queue.pop()
                self._held.append(request)
                self.adapters.leave(request)
                continue
            seat = None
            if memory.free_slots:
                if self._left <= 0:
                    return
                if (request.source.adapter and not self.adapters.claim(request)) or self._prefills.follow(request):
                    self._queue.pop()
                    continue
                if not self._splits and len(request.tokens) - memory.cached_tokens(request) > self._left:
                    return
                seat = memory.seat(request)
            if seat is None:
                self._refused = (request, memory.version)
                self._make_way(request)
            else:
                self._queue.pop()
                self._take(seat)

    def _take(self, seat: Seat) -> None:
        request = seat.request
        request.status, request.seat = "loading", seat
        self._waiting_tokens -= len(request.tokens)
        self._prefills.lead(seat)
        if not (self._transfers and self._transfers.fill(seat)):
            self._start(seat, seat.computed)
            self._plan_chunk(seat)

    def _start(self, seat: Seat, cached: int) -> None:
        request = seat.request
        request.status = "running"
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted = request.counted(cached), time.monotonic()
            self.totals.prompt_tokens += request.counted(request.num_prompt)
            self.totals.cached_tokens += request.cached_tokens
        self._batch.add(seat)

    def _make_way(self, first: Request) -> None:
        """Retracts requests of later tiers, as many as it takes to seat a step's worth of those that wait."""
        memory = self._memory
        if self._memory_is_returning():
            return
        victims = sorted((seat for seat in self._batch.seats if seat.request.tier > first.tier), key=_rank)
        if victims and memory.lacks_side_pages(first):
            self._retract(victims.pop())
            return
        slots, pages, tokens = len(memory.free_slots), memory.spare_pages, self._budget
        claimants = []
        while victims and tokens > 0 and (request := self._queue.first()) and request.tier == first.tier:
            self._queue.pop()
            claimants.append(request)
            needed = memory.pages_needed(request)
            slots, pages, tokens = slots - 1, pages - needed, tokens - needed * memory.page_size
            while victims and (slots < 0 or pages < 0):
                seat = victims.pop()
                slots, pages = slots + 1, pages + self._batch.own_pages(seat)
                self._retract(seat)
        for request in reversed(claimants):
            self._queue.put_back(request)

    def _requeue(self, request: Request) -> None:
        self._queue.push(request)

    def _memory_is_returning(self) -> bool:
        copying = bool(self._transfers and self._transfers.is_returning)
        return copying or any(step.leaving or step.duplicates for step in self._steps)

    def _retract(self, seat: Seat) -> None:
        self.totals.retractions += 1
        self._left += seat.count
        seat.request.status = "retracted"
        self._vacate(seat)

    def _jump(self, seat: Seat, forced: list[int]) -> None:
        """The step in flight samples the first forced token, and the next catches up with the others at once."""
        request = seat.request
        position = len(request.tokens) + 1
        tokens = request.append(forced, None)
        self._outbox.append(tokens)
        if tokens.finish is not None:
            self._retire(request)
        elif len(forced) > 1:
            seat.forced, seat.decoding = Forced(seat.slot, position, forced[1:]), False

    def _publish(self, seat: Seat) -> None:
        in_tree = seat.in_tree
        if duplicates := self._memory.publish(seat):
            if self._in_flight(seat):
                self._steps[-1].duplicates += duplicates
            else:
                self._memory.free(duplicates)
        if seat.in_tree > in_tree and seat.request.status == "running":
            self._batch.remove(seat)
            self._batch.add(seat)
        for follower in self._prefills.advance(seat):
            self._queue.push(follower)

    def _end(self, request: Request, finish: Finish) -> None:
        self._outbox.append(request.report([], None, finish))
        self._retire(request)

    def _retire(self, request: Request) -> None:
        """The one way out, from every state."""
        del self._requests[request.source.id]
        self._live -= not request.source.background
        self._hooked -= request.source.hooks is not None
        status, request.status = request.status, "finished"
        if self._transfers:
            self._transfers.end(request)
        if request.source.adapter:
            self.adapters.close(request)
        if request.seat is None:
            self._waiting_tokens -= len(request.tokens)
        elif status == "running":
            self._vacate(request.seat)

    def _vacate(self, seat: Seat) -> None:
        self._batch.remove(seat)
        if self._in_flight(seat):
            self._steps[-1].leaving.append(seat)
        else:
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        if not (self._transfers and self._transfers.keep(seat)):
            self._free(seat)

    def _free(self, seat: Seat) -> None:
        request = seat.request
        request.seat = None
        self._memory.release(seat)
        self.adapters.leave(request)
        for follower in self._prefills.resign(seat):
            self._queue.push(follower)
        if request.status == "retracted":
            request.status = "waiting"
            self._waiting_tokens += len(request.tokens)
            self._queue.push(request)

    def _in_flight(self, seat: Seat) -> bool:
        return bool(self._steps) and seat.last_step >= self._steps[0].plan.step


def _rank(seat: Seat) -> tuple[Tier, int]:
    return seat.request.rank
