"""The output of a model that generates: sampling, then the commit of accepted drafts, then the next drafts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from banyan.models.interface import Model
from banyan.protocol.plan import Processing, TokenMasks
from banyan.runner.host_copies import download, upload
from banyan.runner.in_flight import InFlightStep
from banyan.runner.inputs.lora import LoraInput
from banyan.runner.limits import SCORED_AT_ONCE
from banyan.runner.outputs.drafting import DraftPass
from banyan.runner.outputs.interface import StepOutput
from banyan.runner.outputs.logprobs import Scores
from banyan.runner.outputs.processors import Processors
from banyan.runner.outputs.sampler import Sampler
from banyan.runner.outputs.truncation import NO_TRUNCATION, truncate
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel import Residual, take_rows


class TokenOutput(StepOutput):
    def __init__(
        self,
        model: Model,
        slots: SlotTable,
        sampler: Sampler,
        drafts: DraftPass | None,
        processors: Processors,
        adapters: LoraInput | None,
    ) -> None:
        self.taps = drafts.taps if drafts else {}
        self.offers = drafts.offers if drafts else ()
        self._model = model
        self._slots = slots
        self._sampler = sampler
        self._drafts = drafts
        self._processors = processors
        self._adapters = adapters

    def prepare(self, step: Step) -> None:
        if step.plan.scorings or step.plan.captures:
            step.eager = step.keeps_stream = True
        if self._drafts:
            self._drafts.prepare(step.plan)

    def take(self, stream: Residual, launch: Launch) -> None:
        launch.take_logit_states(stream, self._sampler.hidden)

    def after_forward(self, step: InFlightStep, stream: Residual | None) -> None:
        if stream is not None and step.plan.scorings:
            self._score_prompts(step, stream)
        if stream is not None and step.plan.captures:
            self._capture_states(step, stream)

    def finish(self, step: InFlightStep, masks: TokenMasks | None, processings: Sequence[Processing]) -> None:
        if self._adapters:
            self._adapters.expect_logits(step.rows.slots, step.rows.drafts + 1)
        if masks is not None:
            self._sampler.set_masks(masks)
        self._sample(step, processings)
        step.chosen = download(self._sampler.chosen[: step.rows.logits])
        if step.plan.drafts:
            step.paths = download(self._sampler.paths[: len(step.plan.slots)])
        if self._drafts:
            self._drafts.run(step)

    def warm_up(self, tokens: int) -> None:
        self._sampler.sample_eagerly(min(tokens, len(self._sampler.hidden)))
        if self._drafts:
            self._drafts.warm_up(tokens)

    def capture(self, token_counts: list[int]) -> None:
        self._sampler.capture(max(token_counts, default=0))
        if self._drafts:
            self._drafts.capture(token_counts)

    def _sample(self, step: InFlightStep, processings: Sequence[Processing]) -> None:
        """Logprobs and custom processors need the logits, which a graph does not keep."""
        asked = self._asked_logprobs(step)
        if not asked and not processings:
            self._sampler.sample(step.rows.logits)
            return
        edit = partial(self._process, step, processings) if processings else None
        if not asked:
            self._sampler.sample_eagerly(step.rows.logits, edit)
            return
        step.scored = list(asked)
        scored = self._upload(step.scored)
        wanted = [self._slots.logprobs[slot] for slot in asked.values()]
        is_processed = [logprobs.mode.startswith("processed") for logprobs in wanted]
        logits = self._sampler.sample_eagerly(step.rows.logits, edit, scored if any(is_processed) else None)
        chosen = self._sampler.chosen.index_select(0, scored)
        if logits.adjusted is None:
            reported = logits.raw.index_select(0, scored)
        else:
            reported = logits.adjusted
            self._truncate(reported, chosen, list(asked.values()))
            if raw_rows := [index for index, processed in enumerate(is_processed) if not processed]:
                raw = self._upload(raw_rows)
                reported.index_copy_(0, raw, logits.raw.index_select(0, scored.index_select(0, raw)).float())
        step.scores = Scores(reported, chosen, wanted)

    def _asked_logprobs(self, step: InFlightStep) -> dict[int, int]:
        """The slot of each row of logits whose logprobs are asked for."""
        asked: dict[int, int] = {}
        if not self._slots.logprobs:
            return asked
        for logit_rows, slot, samples in zip(step.logit_rows(), step.plan.slots, step.plan.samples):
            if samples and slot in self._slots.logprobs:
                asked |= dict.fromkeys(logit_rows, slot)
        return asked

    def _truncate(self, logits: Tensor, chosen: Tensor, slots: list[int]) -> None:
        limits = self._slots.truncation(slots)
        if (limits != NO_TRUNCATION).any():
            truncate(logits, chosen, upload(limits, logits.device))

    def _process(self, step: InFlightStep, processings: Sequence[Processing], logits: Tensor) -> None:
        logit_rows = step.logit_rows()
        for call in processings:
            failure = self._processors.apply(call, logits[logit_rows[call.row].start])
            if failure:
                step.failures[call.row] = failure

    def _score_prompts(self, step: InFlightStep, stream: Residual) -> None:
        hidden = stream.value()
        for scoring in step.plan.scorings:
            slot = step.plan.slots[scoring.row]
            if self._adapters:
                self._adapters.expect_logits([slot], [SCORED_AT_ONCE])
            first = sum(step.plan.counts[: scoring.row]) + scoring.offset
            all_states = hidden[first : first + len(scoring.targets)]
            all_targets = self._upload(scoring.targets)
            for states, targets in zip(all_states.split(SCORED_AT_ONCE), all_targets.split(SCORED_AT_ONCE)):
                scores = Scores(self._model.logits(states), targets, [self._slots.logprobs[slot]] * len(states))
                step.prompt_scores.append((scoring.row, scores))

    def _capture_states(self, step: InFlightStep, stream: Residual) -> None:
        is_captured = np.isin(np.arange(len(step.rows.counts)), step.plan.captures)
        tokens = np.flatnonzero(is_captured.repeat(step.rows.counts)).astype(np.int32)
        hidden = take_rows(stream, upload(tokens, self._sampler.hidden.device))
        step.states = download(self._model.final_states(hidden).float())

    def _upload(self, indices: list[int]) -> Tensor:
        return upload(np.array(indices), self._sampler.hidden.device)
