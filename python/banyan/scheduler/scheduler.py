"""Continuous batching: takes requests in, makes each step's plan and masks, and applies what comes back."""

from collections.abc import Iterable, Sequence
from itertools import count

from banyan.grammar.masks import Grammars
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import Tune
from banyan.protocol.messages import Finish, GenerateRequest, Load, TokenBatch, Tokens
from banyan.protocol.plan import Forced, Processing, StepPlan, StepResult, TokenMasks
from banyan.protocol.transfer import KVConnector
from banyan.scheduler.admissions import Admissions
from banyan.scheduler.budget import Budget
from banyan.scheduler.constraints import grammar_masks, processor_calls
from banyan.scheduler.encoder_kv import lay_out
from banyan.scheduler.planner import Planner
from banyan.scheduler.policy import tier_of
from banyan.scheduler.prompt import Prompts
from banyan.scheduler.recent_outputs import RecentOutputs
from banyan.scheduler.request import Allocation, Client, Request
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.statistics import Totals
from banyan.scheduler.step import ScheduledStep, Verification
from banyan.settings.config import SchedulerConfig


class Scheduler:
    """A step's calls are `plan`, `masks`, `processings`, `emit_dictated` and `commit`.

    With overlap, the step before commits between its `plan` and its `masks`.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        capacity: Capacity,
        grammars: Grammars,
        adaptive: bool = True,
        connector: KVConnector | None = None,
        totals: Totals | None = None,
    ) -> None:
        self.totals = totals or Totals()
        self.admissions = Admissions(config, capacity, self.totals, connector)
        self._config = config
        self._capacity = capacity
        self._grammars = grammars
        self._speculation = DraftPolicy(capacity, adaptive)
        self._recent_outputs = RecentOutputs(0 if config.disable_radix_cache else capacity.drafter.recent_tokens)
        self._budget = Budget(config, capacity, self.admissions, self._speculation)
        self.images = self._budget.images
        self._planner = Planner(
            capacity, self.admissions.batch, self.admissions.memory, self._speculation, self._recent_outputs
        )
        self._requests: dict[int, Request] = {}
        self._num_foreground = 0  # requests that are not background
        self._num_with_extras = 0
        self._arrivals = count()
        self._last_client = Client()
        self._prompts = Prompts()
        self._steps = self.admissions.steps
        self._outbox: list[Tokens] = []

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def midway(self) -> bool:
        """Whether some request has begun to run, whether or not it has an allocation now."""
        return any(request.cached_tokens is not None for request in self._requests.values())

    def cached_tokens(self, source: GenerateRequest) -> int:
        """How much of a prompt the cache would supply now."""
        return self.admissions.memory.cached_tokens(self._new_request(source, arrival=0))

    def add(self, sources: Iterable[GenerateRequest], continues: bool = False) -> None:
        """Takes the prompts and choices of one client request, or with `continues` more of the last one's."""
        client = self._last_client if continues else Client()
        for source in sources:
            self._add(source, client)
            self._last_client = client

    def _add(self, source: GenerateRequest, client: Client) -> None:
        adapter_name = source.adapter
        if adapter_name:
            source = self.admissions.adapters.open(source)
        request = self._new_request(source, next(self._arrivals))
        request.client = client
        self._requests[source.id] = request
        self._num_foreground += not source.background
        self._num_with_extras += source.extras is not None
        self.admissions.waiting_tokens += request.num_prompt
        refusal = self._refusal(request, adapter_name)
        if refusal is not None:
            self._end(request, refusal)
        elif source.constraint is not None:
            self.totals.grammars_asked += 1
            self._grammars.prepare(source.id, source.constraint, request.stop_ids)
        else:
            self.admissions.enqueue(request)

    def abort(self, request_id: int) -> None:
        if request_id in self._requests:
            self._end(self._requests[request_id], Finish("abort"))

    def stop(self, request_id: int) -> None:
        """Drops a request whose end the detokenizer has already reported."""
        if request_id in self._requests:
            self._retire(self._requests[request_id])

    def flush(self) -> None:
        """Empties the prefix cache. No step may be in flight, here or in `retract_all`."""
        self.poll_transfers(wait=True)
        self.admissions.flush()
        self._recent_outputs.clear()

    def retract_all(self) -> None:
        self.poll_transfers(wait=True)
        self.admissions.retract_all()

    def tune(self, settings: Tune) -> None:
        """Applies all of the settings, or none."""
        self._budget.check(settings.chunked_prefill_size)
        self._speculation.tune(settings)
        self._budget.resize(settings.chunked_prefill_size)
        if settings.schedule_policy is not None:
            self.admissions.reorder(settings.schedule_policy)

    def poll_transfers(self, wait: bool = False) -> None:
        """Acts on the transfers that have ended. With `wait`, those of the host tier all have."""
        outcomes = self.admissions.transfers.poll(wait)
        if outcomes is None:
            return
        for request, failure in outcomes.failed:
            self._end(request, failure)
        self.admissions.apply(outcomes)

    def plan(self) -> StepPlan | None:
        """The next step. With none, and none in flight, nothing can run until a message or a grammar arrives."""
        self._enqueue_compiled()
        self.admissions.adapters.settle()
        self.admissions.memory.trim()
        self._budget.share(self._requests.values(), has_foreground=self._num_foreground > 0)
        step = self._planner.plan(self.totals.steps + 1)
        self.admissions.look_ahead()
        if step is None:
            return None
        self.totals.steps += 1
        self._steps.append(step)
        return step.plan

    def masks(self) -> TokenMasks | None:
        """What the rows of the newest step may sample."""
        step = self._steps[-1]
        masks, step.dictated = grammar_masks(self._grammars, step)
        return masks

    def processings(self) -> Sequence[Processing]:
        """The calls of custom processors for the newest step."""
        return processor_calls(self._steps[-1]) if self._num_with_extras else ()

    def emit_dictated(self) -> None:
        """Outputs the text that grammars dictate for the newest step, without waiting for the device to sample it."""
        step = self._steps[-1]
        for row, outcome in step.dictated.items():
            allocation = step.rows[row]
            request = allocation.request
            if isinstance(outcome, Finish):
                self._end(request, outcome)
            elif request.source.logprobs is None and not request.stepwise:
                if row in step.verifying:  # no draft will be accepted
                    allocation.planned_len -= step.verifying.pop(row).drafts
                self._jump_forward(allocation, outcome)

    def commit(self, result: StepResult) -> None:
        """Applies the oldest step in flight."""
        step = self._steps[0]
        for row, failure in result.failures.items():  # these end while their step is in flight, as in an abort
            allocation = step.rows[row]
            allocation.spoiled = True
            if allocation.request.status != "finished":
                self._end(allocation.request, failure)
        self._steps.popleft()
        self.admissions.memory.commit(step.rows, step.plan, result)
        if result.seconds is not None:
            self._budget.step_time.record(step.plan, result.seconds)
        _keep_side_results(step, result)
        for row, allocation in enumerate(step.rows):
            self._commit_row(step, row, allocation, result)
        for allocation, copied in zip(step.rows, result.copied):  # after the rows, which verified the drafts before
            allocation.copying = bool(copied)
        self.admissions.release_after(step)

    def take_output(self) -> TokenBatch:
        """All that has been output since the last call."""
        rows = self._outbox
        self._outbox = []
        self.totals.output_tokens += sum([len(row.token_ids) for row in rows])
        running = len(self.admissions.batch.allocations)
        load = Load(
            running=running,
            waiting=len(self._requests) - running,
            used_tokens=self.admissions.memory.used_tokens,
            waiting_tokens=self.admissions.waiting_tokens,
        )
        return TokenBatch(rows, load)

    def _new_request(self, source: GenerateRequest, arrival: int) -> Request:
        source, encoder_kv = lay_out(source, self._capacity)
        return Request(
            source,
            tier=tier_of(source, self._config),
            arrival=arrival,
            max_length=self._capacity.max_request_tokens,
            prompt=self._prompts.of(source),
            encoder_kv=encoder_kv,
        )

    def _refusal(self, request: Request, adapter_name: str) -> Finish | None:
        limit = self._capacity.max_request_tokens
        if request.num_prompt + min(request.source.sampling.max_tokens, 1) > limit:
            message = f"The prompt has {request.num_prompt:,} tokens, and with its output must fit in {limit:,}."
            return Finish("error", message=message)
        in_text = [span.stop - span.start for span in request.whole_spans if span.start >= request.text_start]
        widest = max(in_text, default=0)
        if widest > self._budget.largest:
            message = (
                f"{widest:,} tokens of the prompt must be computed together, and a step holds "
                f"{self._budget.largest:,}. Send a smaller input, or start the server with a larger "
                "--chunked-prefill-size."
            )
            return Finish("error", message=message, status=400)
        if adapter_name and not request.source.adapter:
            return Finish("error", message=f"The adapter {adapter_name!r} has been unloaded.", status=400)
        return None

    def _enqueue_compiled(self) -> None:
        for request_id, matcher in self._grammars.take_prepared():
            self.totals.grammars_prepared += 1
            request = self._requests.get(request_id)
            if request is None:
                continue
            if isinstance(matcher, Finish):
                self._end(request, matcher)
            else:
                request.matcher = matcher
                self.admissions.enqueue(request)

    def _commit_row(self, step: ScheduledStep, row: int, allocation: Allocation, result: StepResult) -> None:
        request = allocation.request
        start = allocation.computed_len
        known_len = request.length
        computed = step.counts[row]
        has_drafts = step.plan.drafts and step.plan.drafts[row]
        if request.status == "finished":
            # Its token is discarded, but its KV is good for the cache, unless it is that of drafts.
            if start + computed <= known_len and not has_drafts and not allocation.spoiled:
                allocation.computed_len += computed
            return

        run = result.token_ids[row]
        if has_drafts:  # those that were rejected leave no KV
            computed = len(run)
            if row in step.verifying:
                self._record_verification(allocation, step.verifying[row], computed)
        allocation.computed_len = start + computed
        if start < allocation.prefill_len:
            self.admissions.publish(allocation)
        if allocation.computed_len >= known_len:
            tokens = request.append(run, result.logprobs.get(row))
            tokens.verified = row in step.verifying
            self._outbox.append(tokens)
            if tokens.finish is not None:
                self._retire(request)

    def _record_verification(self, allocation: Allocation, verification: Verification, run_length: int) -> None:
        rejected = verification.drafts + 1 - run_length
        allocation.planned_len -= rejected
        self._speculation.record(verification, run_length, was_copied=allocation.copying)
        self.totals.verifications += 1
        self.totals.verified_tokens += run_length
        self.totals.drafted_tokens += verification.drafts

    def _jump_forward(self, allocation: Allocation, forced: list[int]) -> None:
        """The step in flight samples the first forced token, and the next catches up with the others at once."""
        request = allocation.request
        position = request.length + 1
        tokens = request.append(forced, None)
        self._outbox.append(tokens)
        if tokens.finish is not None:
            self._retire(request)
        elif len(forced) > 1:
            allocation.forced = Forced(allocation.slot, position, forced[1:])
            allocation.decoding = False

    def _end(self, request: Request, finish: Finish) -> None:
        self._outbox.append(request.report([], None, finish))
        self._retire(request)

    def _retire(self, request: Request) -> None:
        """The one way out, from every state."""
        del self._requests[request.source.id]
        self._num_foreground -= not request.source.background
        self._num_with_extras -= request.source.extras is not None
        self._recent_outputs.add(request)
        self.admissions.end(request)


def _keep_side_results(step: ScheduledStep, result: StepResult) -> None:
    """Hands out what a step gave beside its tokens."""
    for row, states in result.states.items():
        allocation = step.rows[row]
        if allocation.request.status != "finished":
            allocation.request.capture(allocation.computed_len, states)
    for row, scores in result.prompt_logprobs.items():
        step.rows[row].request.prompt_logprobs += scores
    for row, tree in result.trees.items():
        step.rows[row].tree = tree
