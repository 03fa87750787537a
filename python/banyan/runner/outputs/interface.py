"""What becomes of a step's final states: tokens, pooled vectors, or the next pipeline stage's input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from banyan.protocol.capacity import Draft
from banyan.protocol.plan import Processing, TokenMasks
from banyan.runner.in_flight import InFlightStep
from banyan.runner.step import Launch, Step
from banyan_kernel import Residual


class StepOutput(ABC):
    taps: dict[int, Tensor]  # where the model leaves the stream that enters these layers, by token
    offers: tuple[Draft, ...] = ()  # the trees that it can draft

    @abstractmethod
    def prepare(self, step: Step) -> None:
        """On the host, before the graph."""

    @abstractmethod
    def take(self, stream: Residual, launch: Launch) -> None:
        """Inside the graph: copies what it needs of the final states into memory that outlasts a replay."""

    def after_forward(self, step: InFlightStep, stream: Residual | None) -> None:  # noqa: B027
        """`stream` is there if the step ran eagerly."""

    def finish(self, step: InFlightStep, masks: TokenMasks | None, processings: Sequence[Processing]) -> None:  # noqa: B027
        """The second part of a step. It launches the rest, and starts the downloads."""

    def warm_up(self, tokens: int) -> None:  # noqa: B027
        """Compiles what follows a forward pass of so many tokens of padding."""

    def capture(self, token_counts: list[int]) -> None:  # noqa: B027
        """Captures what follows the forward pass's graphs of these sizes. With none, it drops its graphs."""
