"""Continuous batching: takes requests in, makes each step's plan and masks, and applies what comes back."""

from collections.abc import Sequence
from itertools import count as counter

from banyan.cache.keys import Marks
from banyan.grammar.masks import Grammars
from banyan.grammar.trees import mask_drafts
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import Tune
from banyan.protocol.messages import Finish, GenerateRequest, Load, TokenBatch, Tokens
from banyan.protocol.plan import Forced, Processing, StepPlan, StepResult, TokenMasks
from banyan.protocol.transfer import Mover
from banyan.scheduler import encoder_kv, extras
from banyan.scheduler.admissions import Admissions, Step
from banyan.scheduler.budget import Budget
from banyan.scheduler.policy import tier_of
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.statistics import Totals
from banyan.settings.config import SchedulerConfig


class Scheduler:
    """The calls for a step are `plan`, `masks`, `processings` and `commit`. The step before commits after `plan`."""

    def __init__(
        self,
        config: SchedulerConfig,
        capacity: Capacity,
        grammars: Grammars,
        adaptive: bool = True,
        mover: Mover | None = None,
        totals: Totals | None = None,
    ) -> None:
        self.totals = totals or Totals()
        self._config, self._capacity, self._grammars = config, capacity, grammars
        self._longest = capacity.max_request_tokens
        self._speculation = DraftPolicy(capacity.drafts, adaptive)
        self.seating = Admissions(config, capacity, self.totals, mover)
        self._budget = Budget(config, capacity, self.seating, self._speculation)
        self._requests: dict[int, Request] = {}
        self._live = 0  # of those requests, the ones that are not background
        self._hooked = 0  # and the ones that have RequestExtras
        self._arrivals = counter()
        self._marks = Marks()
        self._steps = self.seating.steps
        self._outbox: list[Tokens] = []

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def midway(self) -> bool:
        """Whether some request has begun to run, with a seat now or not."""
        return any(request.cached_tokens is not None for request in self._requests.values())

    def cached_tokens(self, source: GenerateRequest) -> int:
        """How much of a prompt the cache would supply now."""
        source, preface = encoder_kv.lay_out(source, self._capacity)
        return self.seating.memory.cached_tokens(Request(source, (False, 0), 0, self._longest, self._marks, preface))

    def add(self, source: GenerateRequest) -> None:
        if adapter := source.adapter:
            source = self.seating.adapters.open(source)
        limit, (source, preface) = self._longest, encoder_kv.lay_out(source, self._capacity)
        request = Request(source, tier_of(source, self._config), next(self._arrivals), limit, self._marks, preface)
        in_text = (span.stop - span.start for span in request.wholes if span.start >= request.text_start)
        self._requests[source.id] = request
        self._live += not source.background
        self._hooked += source.extras is not None
        self.seating.waiting_tokens += request.num_prompt
        if request.num_prompt + min(source.sampling.max_tokens, 1) > limit:
            message = f"The prompt has {request.num_prompt:,} tokens, and with its output must fit in {limit:,}."
            self._end(request, Finish("error", message=message))
        elif (widest := max(in_text, default=0)) > (largest := self._budget.largest):
            message = (
                f"{widest:,} tokens of the prompt must be computed together, and a step holds {largest:,}. "
                "Send a smaller input, or start the server with a larger --chunked-prefill-size."
            )
            self._end(request, Finish("error", message=message, status=400))
        elif adapter and not source.adapter:
            self._end(request, Finish("error", message=f"The adapter {adapter!r} has been unloaded.", status=400))
        elif source.constraint is not None:
            self.totals.grammars_asked += 1
            self._grammars.prepare(source.id, source.constraint, request.stop_ids)
        else:
            self.seating.enqueue(request)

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
        self.seating.flush()

    def retract_all(self) -> None:
        self.land_transfers(wait=True)
        self.seating.retract_all()

    def tune(self, order: Tune) -> None:
        """Applies all of the order, or none."""
        self._budget.check(order.chunked_prefill_size)
        self._speculation.tune(order)
        self._budget.resize(order.chunked_prefill_size)
        if order.schedule_policy is not None:
            self.seating.reorder(order.schedule_policy)

    def land_transfers(self, wait: bool = False) -> None:
        """Acts on the transfers that have ended. With `wait`, those of the host tier all have."""
        if self.seating.transfers:
            self.seating.collect(self.seating.transfers.collect(wait), self._end)

    def plan(self) -> StepPlan | None:
        """The next step. With none, and none in flight, nothing can run until a message or a grammar arrives."""
        self._enqueue_prepared()
        seating = self.seating
        seating.adapters.settle()
        seating.memory.let_go()
        self._budget.share(self._requests.values(), self._live > 0)
        planned = seating.batch.plan(self.totals.steps + 1)
        if planned is None:
            return None
        self.totals.steps += 1
        seating.memory.describe(*planned)
        step = Step(*planned)
        if self._speculation.offers:
            step.verifying = {row: (seat.offer or 0, seat.drafts) for row, seat in enumerate(step.seats) if seat.drafts}
            step.plan = self._speculation.add_drafts(step.plan, step.seats, self._longest)
        if self._hooked:
            step.plan = extras.add_hooks(step.plan, step.seats)
        self._steps.append(step)
        return step.plan

    def processings(self) -> Sequence[Processing]:
        """The calls of custom processors for the newest step."""
        return extras.processings(self._steps[-1].plan, self._steps[-1].seats) if self._hooked else ()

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
                self.seating.publish(seat)
            if start + count >= known:
                tokens = request.append(run, logprobs.get(row))
                tokens.verified = row in step.verifying
                self._outbox.append(tokens)
                if tokens.finish is not None:
                    self._retire(request)
        self.seating.release_after(step)

    def _record(self, seat: Allocation, verified: tuple[int, int] | None, run_length: int) -> None:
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
        seating, running = self.seating, len(self.seating.batch.seats)
        load = Load(running, len(self._requests) - running, seating.memory.used_tokens, seating.waiting_tokens)
        return TokenBatch(rows, load)

    def _enqueue_prepared(self) -> None:
        for request_id, guide in self._grammars.take_prepared():
            self.totals.grammars_prepared += 1
            if request := self._requests.get(request_id):
                if isinstance(guide, Finish):
                    self._end(request, guide)
                else:
                    request.guide = guide
                    self.seating.enqueue(request)

    def _jump(self, seat: Allocation, forced: list[int]) -> None:
        """The step in flight samples the first forced token, and the next catches up with the others at once."""
        request = seat.request
        position = len(request.tokens) + 1
        tokens = request.append(forced, None)
        self._outbox.append(tokens)
        if tokens.finish is not None:
            self._retire(request)
        elif len(forced) > 1:
            seat.forced, seat.decoding = Forced(seat.slot, position, forced[1:]), False

    def _end(self, request: Request, finish: Finish) -> None:
        self._outbox.append(request.report([], None, finish))
        self._retire(request)

    def _retire(self, request: Request) -> None:
        """The one way out, from every state."""
        del self._requests[request.source.id]
        self._live -= not request.source.background
        self._hooked -= request.source.extras is not None
        self.seating.end(request)
