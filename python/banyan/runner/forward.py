"""The first half of a step: the model's forward pass, replayed from a graph where one fits."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

import banyan_kernel
from banyan.layers.forward_batch import Attend, ForwardBatch
from banyan.models.decoder import Decoder
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.flashinfer import FlashInferAttention
from banyan.runner.graphs import Launch, capture
from banyan.runner.slots import SlotTable
from banyan_kernel.fusion import Residual
from banyan_kernel.worklist import NO_WORK, Planner, WorkList

NO_ROWS = Rows(*np.zeros((4, 0), np.int64))


class ForwardPass:
    """Stores the step's KV, and leaves each row's last state in `hidden`."""

    def __init__(
        self,
        model: Decoder,
        kv: Tensor,
        slots: SlotTable,
        buffer: StepBuffer,
        hidden: Tensor,
        planner: Planner,
        flashinfer: FlashInferAttention | None,
    ) -> None:
        self.planner = planner
        self._model, self._kv, self._slots, self._buffer, self._hidden = model, kv, slots, buffer, hidden
        self._flashinfer = flashinfer
        self._every_row = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        self._shapes: list[Shape] = []
        self._graphs: dict[Shape, Launch] = {}
        self._captures_prefill = False

    def shapes(self, sizes: list[int]) -> list[Shape]:
        """What to capture for these token counts, smallest first."""
        if self._flashinfer:
            return [Shape(tokens, NO_WORK.size) for tokens in sizes]
        usual, max_rows = self.planner.usual_sizes, len(self._hidden)
        return [Shape(tokens, work) for tokens in sizes for work in usual(tokens, min(tokens, max_rows))]

    def warm_up(self, shape: Shape) -> None:
        """Runs nothing but padding, which compiles the shape's kernels."""
        self._buffer.fill(NO_ROWS, NO_WORK, shape.tokens)
        self._launch(shape, self._plan_flashinfer(NO_ROWS, min(shape.tokens, len(self._hidden))))

    def capture(self, sizes: list[int], prefill: bool) -> None:
        self._shapes, self._captures_prefill = self.shapes(sizes), prefill
        launches: dict[Shape, Launch] = {
            shape: partial(self._launch, shape, self._plan_flashinfer(NO_ROWS, shape.tokens)) for shape in self._shapes
        }
        self._graphs = capture(launches, self._kv.device, "Capturing the model")

    def run(self, rows: Rows, shared: list[int], keep_stream: bool) -> Residual | None:
        """With `keep_stream`, runs eagerly and returns every token's state."""
        schedule = NO_WORK if self._flashinfer else self.planner.plan(rows.slots, rows.counts, rows.ends, shared)
        needed = Shape(int(rows.counts.sum()), schedule.size)
        eager = keep_stream or (needed.tokens > len(rows.slots) and not self._captures_prefill)
        captured = None if eager else self._smallest_that_holds(needed)
        self._buffer.fill(rows, schedule, (captured or needed).tokens)
        attend = self._plan_flashinfer(rows, captured.tokens if captured else None)
        if captured is None:
            return self._launch(needed, attend, keep_stream)
        self._graphs[captured]()
        return None

    def _smallest_that_holds(self, needed: Shape) -> Shape | None:
        first = bisect_left(self._shapes, needed.tokens, key=lambda shape: shape.tokens)
        return next((shape for shape in self._shapes[first:] if shape.holds(needed)), None)

    def _plan_flashinfer(self, rows: Rows, graph_rows: int | None) -> Attend | None:
        if self._flashinfer is None:
            return None
        return self._flashinfer.plan(rows.counts, rows.ends, self._slots.host_pages[rows.slots], graph_rows)

    def _launch(self, shape: Shape, attend: Attend | None, keep_stream: bool = False) -> Residual:
        inputs, slots = self._buffer.inputs(shape.tokens), self._slots.device
        ids, positions, addresses = banyan_kernel.prepare_tokens(slots, inputs.token_slots, inputs.offsets)
        work = WorkList(inputs.bounds, inputs.items, inputs.part_starts, positions, slots.pages, shape.work)
        attend = attend or partial(banyan_kernel.attention, work=work)
        hidden, last_tokens = self._hidden[: shape.tokens], inputs.last_tokens[: shape.tokens]
        wanted = last_tokens if len(hidden) < shape.tokens and not keep_stream else None
        stream = self._model.forward(ForwardBatch(ids, positions, addresses, self._kv, attend, wanted))
        banyan_kernel.take_rows(stream, last_tokens if wanted is None else self._every_row, hidden)
        return stream
