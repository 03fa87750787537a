"""Runs the scheduler's plans on the device."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from banyan.distributed.groups import ALONE, Place
from banyan.protocol.control import AsyncControlRequest, StartProfile
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Processing, StepPlan, StepResult, TokenMasks
from banyan.runner.batch import Rows
from banyan.runner.control.profiler import Profile
from banyan.runner.control.release import Release
from banyan.runner.control.requests import RunnerControl
from banyan.runner.control.updates import Updates
from banyan.runner.device import choose_device
from banyan.runner.host_copies import download, fence, upload
from banyan.runner.in_flight import InFlightStep
from banyan.runner.limits import SCORED_AT_ONCE
from banyan.runner.outputs.logprobs import Scores
from banyan.runner.outputs.processors import Processors
from banyan.runner.parts import Parts
from banyan.runner.warm_up import drop_graphs, warm_up
from banyan.settings.config import Config, StartupError
from banyan_kernel import Residual, take_rows


class ModelRunner:
    """Implements plan.Runner. Only `collect` waits for the device."""

    def __init__(self, config: Config, place: Place = ALONE) -> None:
        device = choose_device(config.runner)
        self._processors = Processors(config.chat.custom_logit_processors or ())
        self._profile: Profile | None = None
        self._flights: deque[InFlightStep] = deque()
        try:
            self.parts = parts = Parts(config, place, device)
            warm_up(parts)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"{device} ran out of memory while warming up. Lower --mem-fraction-static, --max-total-tokens, "
                "--chunked-prefill-size or --max-running-requests."
            ) from error
        self.capacity = parts.capacity(config, self._processors.names)
        release = Release(parts.weights(), parts.pools, device, partial(drop_graphs, parts), partial(warm_up, parts))
        self._chores = RunnerControl(parts.adapters, Updates(config.model, parts.model, parts.vision), release, device)

    def forward(self, plan: StepPlan) -> None:
        parts = self.parts
        if not plan.slots:
            parts.forward.run(Rows.none(), [], False)
            return
        if not parts.place.samples:
            plan = replace(plan, scorings=[], captures=())
        if self._profile:
            self._profile.before_step(plan)
        if parts.cross:
            plan = parts.cross.begin(plan)
        rows = Rows.of(plan)
        if parts.pooler:
            parts.pooler.prepare(plan, rows)
        parts.slots.apply(plan)
        if parts.adapters and plan.admitted:
            parts.adapters.admit(plan.admitted)
        embeddings = self._upload_embeddings(plan) if plan.embeddings else None
        failures = parts.cross.compute_prefaces() if parts.cross else {}
        if parts.vision and plan.pictures:
            shown, failures = parts.vision.embed(plan)
            embeddings = shown + (embeddings or [])
        if parts.vision and parts.vision.mrope:
            parts.vision.mrope.prepare(plan)
        if parts.groups and plan.state_rows:
            parts.groups.route(rows, plan.state_rows)
        tokens, stream = parts.forward.run(rows, plan.shared, bool(plan.scorings or plan.captures), embeddings)
        flight = InFlightStep(plan, rows, tokens, failures=failures)
        if stream is not None and plan.scorings:
            flight.prompt_scores = self._score_prompts(plan, stream)
        if stream is not None and plan.captures:
            flight.states = self._capture(plan, rows, stream)
        self._flights.append(flight)

    def _upload_embeddings(self, plan: StepPlan) -> list[tuple[int, Tensor]]:
        found = []
        for given in plan.embeddings:
            vectors = np.frombuffer(given.vectors, np.float32).reshape(-1, self.capacity.hidden_size)
            found.append((sum(plan.counts[: given.row]), upload(vectors.copy(), self.parts.device)))
        return found

    def _capture(self, plan: StepPlan, rows: Rows, stream: Residual) -> Tensor:
        tokens = np.flatnonzero(np.isin(np.arange(len(rows.counts)), plan.captures).repeat(rows.counts))
        hidden = take_rows(stream, upload(tokens.astype(np.int32), self.parts.device))
        return download(self.parts.model.final_states(hidden).float())

    def _score_prompts(self, plan: StepPlan, stream: Residual) -> list[tuple[int, Scores]]:
        parts = self.parts
        hidden, found = stream.value(), []
        for scoring in plan.scorings:
            first = sum(plan.counts[: scoring.row]) + scoring.offset
            wanted = parts.slots.logprobs[plan.slots[scoring.row]]
            if parts.adapters:
                parts.adapters.expect_logits([plan.slots[scoring.row]], [SCORED_AT_ONCE])
            states = hidden[first : first + len(scoring.targets)].split(SCORED_AT_ONCE)
            for part, targets in zip(states, self._indices(scoring.targets).split(SCORED_AT_ONCE)):
                found.append((scoring.row, Scores(parts.model.logits(part), targets, [wanted] * len(part))))
        return found

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        parts, flight = self.parts, self._flights[-1]
        if parts.pooler:
            flight.states = parts.pooler.pool(flight.rows.counts) if flight.plan.pools else None
        elif parts.place.samples:
            self._draw(flight, masks, processings)
        else:  # an earlier stage of a pipeline, whose next plans bring the tokens that the last one draws
            parts.slots.set_lengths(flight.rows.slots, flight.rows.ends)
        flight.wait = fence(parts.device)
        if self._profile:
            self._profile.after_step()

    def _draw(self, flight: InFlightStep, masks: TokenMasks | None, processings: Sequence[Processing]) -> None:
        parts = self.parts
        sampler, wanted = parts.sampler, parts.slots.logprobs
        plan, count = flight.plan, flight.rows.logits
        if parts.adapters:
            parts.adapters.expect_logits(flight.rows.slots, flight.rows.drafts + 1)
        if masks is not None:
            sampler.set_masks(masks)
        edit = partial(self._process, flight, processings) if processings else None
        rows = zip(flight.logit_rows(), plan.slots, plan.samples) if wanted else ()
        if asked := {index: wanted[slot] for own, slot, samples in rows if samples and slot in wanted for index in own}:
            flight.scored, scored = list(asked), self._indices(list(asked))
            logits = sampler.sample_eagerly(count, edit).index_select(0, scored)
            flight.scores = Scores(logits, sampler.chosen.index_select(0, scored), list(asked.values()))
        elif edit:
            sampler.sample_eagerly(count, edit)
        else:
            sampler.sample(count)
        flight.chosen = download(sampler.chosen[:count])
        if plan.drafts:
            flight.paths = download(sampler.paths[: len(plan.slots)])
        if parts.drafts:
            parts.drafts.run(flight.tokens, flight.rows, plan.shared, plan.drafting)
        for table in parts.slots.device.trees if plan.drafting else ():
            parts.place.attention.share(table)  # each rank runs the whole drafter, and rounding may set them apart
        if plan.drafting and plan.drafting.reported:
            slots = self._indices([plan.slots[row] for row in plan.drafting.reported])
            flight.trees = [download(table.index_select(0, slots)) for table in parts.slots.device.trees]

    def _process(self, flight: InFlightStep, processings: Sequence[Processing], logits: Tensor) -> None:
        own = flight.logit_rows()
        for call in processings:
            if failure := self._processors.apply(call, logits[own[call.row].start]):
                flight.failures[call.row] = failure

    def collect(self) -> StepResult:
        return self._flights.popleft().collect()

    def start_profile(self, order: StartProfile) -> None:
        if self._profile and self._profile.is_active:
            raise RequestError("A profile is being recorded. Call /stop_profile first.")
        self._profile = Profile(order, self.parts.device)

    def stop_profile(self) -> str:
        if (profile := self._profile) is None:
            raise RequestError("No profile is being recorded. Call /start_profile first.")
        self._profile = None
        return profile.stop()

    def prepare(self, order: AsyncControlRequest) -> None:
        self._chores.prepare(order)

    def is_prepared(self) -> bool:
        return self._chores.is_prepared()

    def check(self, order: AsyncControlRequest) -> None:
        self._chores.check(order)

    def perform(self, order: AsyncControlRequest) -> str:
        return self._chores.perform(order)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(np.array(values), self.parts.device)
