"""One step on its way through the runner: first on the host, and then inside a graph."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import banyan_kernel
from banyan.protocol.messages import Finish
from banyan.protocol.plan import NO_ROWS, StepPlan
from banyan.runner.batch import Inputs, Rows, Shape
from banyan.runner.slots import PageTable
from banyan_kernel import Residual
from banyan_kernel.attention.worklist import Ints, Schedule
from banyan_kernel.slots import Slots, StepTokens


@dataclass(slots=True)
class Step:
    """What the inputs, the cache groups and the output make of a plan before it is launched."""

    plan: StepPlan
    rows: Rows
    # For the step buffer, by the numbers that it gave out. What is left out is empty, or zero.
    schedules: dict[int, Schedule] = field(default_factory=dict)
    sections: dict[int, Ints] = field(default_factory=dict)
    # Work on the device that has to wait for the slot table and the step buffer, and comes before the model:
    before_launch: list[Callable[["Step"], None]] = field(default_factory=list)
    first_keys: Ints | None = None  # by row: where its text begins, if encoder KV comes first
    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)  # as in ForwardBatch
    deepstack: list[tuple[int, Tensor]] = field(default_factory=list)  # as in ForwardBatch
    rope_offsets: NDArray[np.int32] | None = None  # [tokens, 3]: what M-RoPE adds to each position, on each axis
    failures: dict[int, Finish] = field(default_factory=dict)  # by row
    eager: bool = False  # it has inputs or outputs that no graph holds
    keeps_stream: bool = False  # the final states of all its tokens are wanted
    adapted: bool = False  # some row has a LoRA adapter
    long_rows: bool = False  # some row is so long that recurrent layers run it in chunks
    commits: bool = False  # some cache group has work to do after sampling
    graph_tokens: int | None = None  # set once it is known that a graph of this size runs it

    @classmethod
    def of(cls, plan: StepPlan) -> "Step":
        return cls(plan, Rows.of(plan))

    @classmethod
    def padding(cls) -> "Step":
        return cls.of(NO_ROWS)


@dataclass(slots=True)
class Launch:
    """What inputs and cache groups bind to. Inside a graph, all of it is the same at every replay."""

    shape: Shape
    inputs: Inputs
    slots: Slots
    tokens: StepTokens
    skips: Tensor | None  # if drafts may be trees
    wanted: Tensor | None  # as in ForwardBatch
    step: Step | None  # None in a graph
    scope: ExitStack  # is left once the model has run

    def addresses(self, table: PageTable) -> Tensor:
        """Where the tokens' KV goes, in the layers that this table serves."""
        if table.slots is self.slots:
            return self.tokens.addresses
        inputs = self.inputs
        return banyan_kernel.prepare_tokens(table.slots, inputs.token_slots, inputs.offsets, inputs.nodes).addresses

    def take_logit_states(self, stream: Residual, out: Tensor) -> None:
        """Copies the final state of each token that has a row of logits."""
        logit_tokens = self.inputs.logit_tokens[: self.shape.tokens]
        is_narrowed = self.wanted is not None
        banyan_kernel.take_rows(stream, None if is_narrowed else logit_tokens, out[: len(logit_tokens)])
