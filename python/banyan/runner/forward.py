"""The first part of a step: the model's forward pass, replayed from a graph where one fits."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from torch import Tensor

import banyan_kernel
from banyan.distributed.groups import ALONE, Place
from banyan.distributed.relay import Relay
from banyan.layers.forward_batch import Attend, ForwardBatch
from banyan.models.interface import Model
from banyan.runner.batch import Inputs, Rows, Shape, StepBuffer
from banyan.runner.flashinfer import FlashInferAttention
from banyan.runner.graphs import Graphs
from banyan.runner.inputs.lora import Adapters
from banyan.runner.slots import SlotTable
from banyan_kernel import Residual
from banyan_kernel.worklist import NO_WORK, Ints, Planner, Schedule, WorkList, WorkSize


class Extension(Protocol):
    """Gives the batch what only some models need. It runs inside the graph."""

    def bind(self, batch: ForwardBatch, inputs: Inputs, work: WorkList, /) -> ForwardBatch: ...


class WorkLists(Extension, Protocol):
    """Plans in the planner's place, for a model whose layers need more work lists than the step's own."""

    size: WorkSize  # that holds each list of the last plan

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        """Returns the step's own, and keeps the others."""

    def fill(self, rows: Rows, tokens: int) -> None:
        """Uploads those, padded to `tokens`. Without rows, they are empty."""


@dataclass
class ForwardPass:
    """Stores the step's KV, and leaves in `hidden` the state for each row of logits."""

    model: Model
    kv: Tensor
    slots: SlotTable
    buffer: StepBuffer
    hidden: Tensor
    planner: Planner
    flashinfer: FlashInferAttention | None = None
    taps: dict[int, Tensor] = field(default_factory=dict)
    branches: bool = False  # whether drafts may be trees other than chains
    captures_prefill: bool = True
    lists: WorkLists | None = None
    extensions: Sequence[Extension] = ()  # with `lists` among them
    adapters: Adapters | None = None
    place: Place = ALONE
    relay: Relay | None = None  # in a pipeline

    def __post_init__(self) -> None:
        self._graphs = Graphs(self._launch, self.kv.device)
        self._attends: dict[int, Attend | None] = {}  # FlashInfer's, for the captured sizes

    def shapes(self, sizes: list[int]) -> list[Shape]:
        """What to capture for these token counts, cheapest first."""
        kinds = (False, True) if self.adapters else (False,)  # a step without adapters pays nothing for them
        if self.flashinfer:
            return [Shape(tokens, adapted=kind) for tokens in sizes for kind in kinds]
        usual, rows = self.planner.usual_sizes, self.slots.padding_slot
        return [
            Shape(tokens, work, kind) for tokens in sizes for work in usual(tokens, min(tokens, rows)) for kind in kinds
        ]

    def warm_up(self, shape: Shape) -> None:
        """Runs nothing but padding, which compiles the shape's kernels."""
        self.buffer.fill(Rows.none(), NO_WORK, shape.tokens)
        if self.lists:
            self.lists.fill(Rows.none(), shape.tokens)
        self._launch(shape, self._plan_flashinfer(Rows.none(), min(shape.tokens, self.slots.padding_slot)))

    def capture(self, sizes: list[int]) -> None:
        self._attends = {tokens: self._plan_flashinfer(Rows.none(), tokens) for tokens in sizes}
        self._graphs.capture(self.shapes(sizes), "Capturing the model")

    def run(
        self, rows: Rows, shared: list[int], keep_stream: bool, embeddings: Sequence[tuple[int, Tensor]] | None = None
    ) -> tuple[int, Residual | None]:
        """Returns the padded count of tokens. With `keep_stream`, runs eagerly and gives all their states too."""
        planned = self.flashinfer is None and len(rows.slots) > 0
        schedule = (self.lists or self.planner).plan(rows.slots, rows.counts, rows.ends, shared) if planned else NO_WORK
        size = self.lists.size if self.lists and planned else schedule.size
        needed = Shape(int(rows.counts.sum()), size, self.adapters is not None and self.adapters.are_used(rows))
        eager = keep_stream or embeddings is not None or (not self.captures_prefill and needed.tokens > rows.logits)
        if self.place.peers.size > 1:  # ranks with other rows launch the same shape, in a graph or not
            any_eager, tokens, *work = self.place.hosts.most([eager, needed.tokens, *needed.work])
            needed, eager = Shape(tokens, WorkSize(*work)), bool(any_eager)
        captured = None if eager else self._graphs.fit(needed)
        padded = (captured or needed).tokens
        self.buffer.fill(rows, schedule, padded)
        if self.lists:
            self.lists.fill(rows, padded)
        attend = self._plan_flashinfer(rows, captured.tokens if captured else None)
        if self.relay:
            self.relay.receive(needed.tokens)
        stream = None
        if captured:
            self._graphs.run(captured)
        else:
            stream = self._launch(needed, attend, keep_stream, embeddings or ())
        if self.relay:
            self.relay.send(needed.tokens)
        return padded, stream

    def _plan_flashinfer(self, rows: Rows, graph_rows: int | None) -> Attend | None:
        if self.flashinfer is None:
            return None
        return self.flashinfer.plan(rows.counts, rows.ends, self.slots.host_pages[rows.slots], graph_rows)

    def _launch(
        self,
        shape: Shape,
        attend: Attend | None = None,
        keep_stream: bool = False,
        embeddings: Sequence[tuple[int, Tensor]] = (),
    ) -> Residual:
        inputs, slots, count = self.buffer.inputs(shape.tokens), self.slots.device, shape.tokens
        tokens = banyan_kernel.prepare_tokens(slots, inputs.token_slots, inputs.offsets, inputs.nodes)
        work = inputs.work_list(tokens.places, slots.pages, shape.work, tokens.skips if self.branches else None)
        attend = attend or self._attends.get(count) or partial(banyan_kernel.attention, work=work)
        taps = {layer: tapped[:count] for layer, tapped in self.taps.items()}
        hidden, logit_tokens = self.hidden[:count], inputs.logit_tokens[:count]
        narrows = len(hidden) < count and not keep_stream and self.model.cache_group.layers not in taps
        wanted = logit_tokens if narrows and self.place.narrows else None
        batch = ForwardBatch(tokens.ids, tokens.positions, tokens.addresses, self.kv, attend, wanted, taps, embeddings)
        for extension in self.extensions:
            batch = extension.bind(batch, inputs, work)
        if self.relay and not self.place.embeds:
            batch = replace(batch, entering=self.relay.states[:count])
        with self.adapters.attached(inputs.token_slots, wanted) if self.adapters and shape.adapted else nullcontext():
            stream = self.model.forward(batch)
        if self.relay and not self.place.samples:
            banyan_kernel.take_rows(stream, out=self.relay.states[:count])
        else:
            banyan_kernel.take_rows(stream, logit_tokens if wanted is None else None, hidden)
        return stream
