"""The one way to give the forward pass something beside token ids."""

from banyan.layers.forward_batch import ForwardBatch
from banyan.runner.step import Launch, Step


class StepInput:
    """What it keeps for each request is a column of the slot table, and for each step a section of the step buffer."""

    def prepare(self, step: Step) -> None:
        """On the host, before the graph. It may make the step eager, or add to what is done before the launch."""

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        """Inside the graph."""
        return batch

    def warm_up(self, tokens: int) -> None:
        """Compiles whatever it launches outside the graphs, for so many tokens."""
