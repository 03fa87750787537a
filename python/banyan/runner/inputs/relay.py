"""Takes a step's residual stream from the pipeline stage before. The transfer stays outside the graphs."""

from dataclasses import replace

from banyan.distributed.groups import Group
from banyan.layers.forward_batch import ForwardBatch
from banyan.models.interface import Model
from banyan.runner.inputs.interface import StepInput
from banyan.runner.step import Launch, Step


class RelayInput(StepInput):
    def __init__(self, model: Model, stages: Group, step_tokens: int) -> None:
        self._stages = stages
        self._stream = model.embedding.new_zeros(step_tokens, model.spec.hidden_size)

    def prepare(self, step: Step) -> None:
        step.before_launch.append(self._receive)

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        return replace(batch, entering=self._stream[: launch.shape.tokens])

    def _receive(self, step: Step) -> None:
        self._stages.receive(self._stream[: step.rows.tokens], self._stages.rank - 1)
