"""The first part of a step: the model's forward pass, replayed from a graph where one fits."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

import banyan_kernel
from banyan.distributed.groups import ALONE, Place
from banyan.distributed.relay import Relay
from banyan.layers.forward_batch import Attend, ForwardBatch
from banyan.models.interface import Model
from banyan.runner.adapters import Adapters
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.encoders.cross_planner import CrossPlanner
from banyan.runner.encoders.mrope import Mrope
from banyan.runner.flashinfer import FlashInferAttention
from banyan.runner.graphs import Graphs
from banyan.runner.kv.groups import GroupedCache
from banyan.runner.slots import SlotTable
from banyan_kernel import Residual
from banyan_kernel.worklist import NO_WORK, Planner, WorkSize


class Spans(NamedTuple):
    """What a bidirectional model needs to know of each token in a step."""

    last_places: Tensor  # of its row. Attention is told that the token is there, and so shows it the whole row.
    segments: Tensor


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
    spans: Spans | None = None
    mrope: Mrope | None = None
    cross: CrossPlanner | None = None
    groups: GroupedCache | None = None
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
        if self.cross:
            self.cross.warm_up(shape.tokens)
        if self.groups:
            self.groups.clear(shape.tokens)
        self._launch(shape, self._plan_flashinfer(Rows.none(), min(shape.tokens, self.slots.padding_slot)))

    def capture(self, sizes: list[int]) -> None:
        self._attends = {tokens: self._plan_flashinfer(Rows.none(), tokens) for tokens in sizes}
        self._graphs.capture(self.shapes(sizes), "Capturing the model")

    def run(
        self, rows: Rows, shared: list[int], keep_stream: bool, embeddings: Sequence[tuple[int, Tensor]] | None = None
    ) -> tuple[int, Residual | None]:
        """Returns the padded count of tokens. With `keep_stream`, runs eagerly and gives all their states too."""
        planner = self.cross or self.groups or self.planner
        planned = self.flashinfer is None and len(rows.slots) > 0
        schedule = planner.plan(rows.slots, rows.counts, rows.ends, shared) if planned else NO_WORK
        adapted = self.adapters is not None and self.adapters.are_used(rows)
        needed = Shape(int(rows.counts.sum()), (planned and (self.cross or self.groups) or schedule).size, adapted)
        eager = keep_stream or embeddings is not None or (not self.captures_prefill and needed.tokens > rows.logits)
        if self.place.peers.size > 1:  # ranks with other rows launch the same shape, in a graph or not
            any_eager, tokens, *work = self.place.hosts.most([eager, needed.tokens, *needed.work])
            needed, eager = Shape(tokens, WorkSize(*work)), bool(any_eager)
        captured = None if eager else self._graphs.fit(needed)
        self.buffer.fill(rows, schedule, (captured or needed).tokens)
        if self.cross:
            self.cross.fill((captured or needed).tokens)
        if self.groups and planned:
            self.groups.fill(rows, (captured or needed).tokens)
        elif self.groups:
            self.groups.clear((captured or needed).tokens)
        attend = self._plan_flashinfer(rows, captured.tokens if captured else None)
        if self.relay:
            self.relay.receive(needed.tokens)
        stream = None if captured else self._launch(needed, attend, keep_stream, embeddings or ())
        if captured:
            self._graphs.run(captured)
        if self.relay:
            self.relay.send(needed.tokens)
        return (captured or needed).tokens, stream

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
        places, segments = (span[:count] for span in self.spans) if self.spans else (tokens.places, None)
        work = inputs.work_list(places, slots.pages, shape.work, tokens.skips if self.branches else None)
        attend = attend or self._attends.get(count) or partial(banyan_kernel.attention, work=work)
        taps = {layer: tapped[:count] for layer, tapped in self.taps.items()}
        hidden, logit_tokens = self.hidden[:count], inputs.logit_tokens[:count]
        narrows = len(hidden) < count and not keep_stream and self.model.cache_group.layers not in taps
        wanted = logit_tokens if narrows and self.place.narrows else None
        batch = ForwardBatch(
            tokens.ids, tokens.positions, tokens.addresses, self.kv, attend, wanted, taps, embeddings, segments
        )
        if self.mrope:
            cos_sin, rows = self.mrope.table(tokens.positions, inputs.token_slots)
            batch = replace(batch, cos_sin=cos_sin, positions=rows)
        if self.cross:
            batch = self.cross.extend(batch, inputs.token_slots, work)
        if self.groups:
            batch = self.groups.bind(batch, inputs, work)
        if self.relay and not self.place.embeds:
            batch = replace(batch, entering=self.relay.states[:count])
        with self.adapters.attached(inputs.token_slots, wanted) if self.adapters and shape.adapted else nullcontext():
            stream = self.model.forward(batch)
        if self.relay and not self.place.samples:
            banyan_kernel.take_rows(stream, out=self.relay.states[:count])
        else:
            banyan_kernel.take_rows(stream, logit_tokens if wanted is None else None, hidden)
        return stream
