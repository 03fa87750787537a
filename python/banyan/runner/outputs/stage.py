"""Hands a step's residual stream to the next pipeline stage. The transfer stays outside the graphs."""

from typing import Any

from banyan.distributed.groups import Group
from banyan.models.interface import Model
from banyan.runner.in_flight import InFlightStep
from banyan.runner.outputs.interface import StepOutput
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel import Residual, take_rows


class StageOutput(StepOutput):
    def __init__(self, model: Model, slots: SlotTable, stages: Group, step_tokens: int) -> None:
        self.taps = {}
        self._slots = slots
        self._stages = stages
        self._stream = model.embedding.new_zeros(step_tokens, model.spec.hidden_size)
        self._sending: Any = None

    def prepare(self, step: Step) -> None:
        """This stage does not sample, so the plan tells it the lengths and the tokens that the last one drew."""
        self._slots.set_lengths(step.rows.slots, step.rows.ends - step.rows.counts)
        for tokens in step.plan.relayed:
            self._slots.write_tokens(tokens)

    def take(self, stream: Residual, launch: Launch) -> None:
        take_rows(stream, out=self._stream[: launch.shape.tokens])

    def after_forward(self, step: InFlightStep, stream: Residual | None) -> None:
        if self._sending is not None:
            self._sending.wait()
        self._sending = self._stages.send(self._stream[: step.rows.tokens], self._stages.rank + 1)
