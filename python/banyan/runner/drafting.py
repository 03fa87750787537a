"""The last part of a speculative step: the drafter takes in what was accepted, and drafts the next trees."""

from functools import partial

import numpy as np
from torch import Tensor

from banyan.protocol.capacity import VERIFIED_TOKENS, Draft
from banyan.protocol.plan import Drafting
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.graphs import Graphs, buckets
from banyan.runner.slots import SlotTable
from banyan.speculative.drafter import Drafter, TreeShape
from banyan_kernel.worklist import NO_WORK, Planner

# What verifying a token adds to a step, in plain steps.
TOKEN_COSTS = {"cuda": 1 / 512, "cpu": 1 / 16}


class DraftPass:
    """`planner` is for the drafter's attention, if it has any. `step` is the model's buffer."""

    def __init__(
        self,
        drafter: Drafter,
        shapes: list[TreeShape],
        planner: Planner | None,
        slots: SlotTable,
        step: StepBuffer,
        tips: Tensor,
    ) -> None:
        device, rows, tokens = tips.device, len(tips), len(tips) * shapes[0].width
        self._drafter, self._shapes, self._planner, self._slots = drafter, shapes, planner, slots
        self._step, self._tips = step, tips
        largest = Shape(tokens, planner.largest_size(tokens, rows) if planner else NO_WORK.size)
        self._buffer = StepBuffer(rows, rows, largest, slots.padding_slot, device)
        self._catching_up = Graphs(self._catch_up, device)
        self._drafts = [Graphs(partial(self._draft, shape), device) for shape in shapes]
        self.offers = tuple(
            Draft(shape.nodes, shape.depth, self._reach(shape), drafter.cost(shape), TOKEN_COSTS[device.type])
            for shape in shapes
        )

    def warm_up(self, tokens: int) -> None:
        """After a step of `tokens` tokens of padding."""
        self._catch_up(Shape(tokens))
        for shape in self._shapes:
            for size in self._sizes(shape, [min(-(-tokens // shape.width), self._most_rows(shape))]):
                self._buffer.fill(Rows.none(), NO_WORK, size.tokens)
                self._draft(shape, size)

    def capture(self, sizes: list[int]) -> None:
        if self._drafter.taps:
            self._catching_up.capture([Shape(tokens) for tokens in sizes], "Capturing the drafter")
        for shape, graphs in zip(self._shapes, self._drafts):
            rows = buckets(min(max(sizes, default=0), self._most_rows(shape)))
            graphs.capture(self._sizes(shape, rows), "Capturing drafts")

    def run(self, tokens: int, rows: Rows, shared: list[int], drafting: Drafting | None) -> None:
        """`tokens` is what the step was padded to."""
        self._catching_up.run(Shape(tokens))
        if drafting is None:
            return
        # A row that is not drafted for turns into padding, so that the others keep their numbers.
        shape, graphs, drafted = self._shapes[drafting.offer], self._drafts[drafting.offer], np.array(drafting.rows)
        slots, counts = np.where(drafted, rows.slots, self._slots.padding_slot), np.full(len(drafted), shape.width)
        ends, schedule = np.where(drafted, rows.ends, 1) + self._reach(shape), NO_WORK
        if self._planner:
            shared = (drafted * np.roll(drafted, 1) * shared).tolist()
            schedule = self._planner.plan(slots, counts, ends, shared)
        needed = Shape(int(counts.sum()), schedule.size)
        size = graphs.fit(needed) or needed
        self._buffer.fill(Rows(slots, counts, ends, drafted, 0 * counts), schedule, size.tokens)
        graphs.run(size)

    def _reach(self, shape: TreeShape) -> int:
        return (shape.depth - 1) * shape.width if self._planner else 0

    def _most_rows(self, shape: TreeShape) -> int:
        return min(len(self._tips), VERIFIED_TOKENS // shape.nodes)

    def _sizes(self, shape: TreeShape, row_counts: list[int]) -> list[Shape]:
        planner, width = self._planner, shape.width
        if planner is None:
            return [Shape(rows * width) for rows in row_counts]
        return [Shape(rows * width, work) for rows in row_counts for work in planner.usual_sizes(rows * width, rows)]

    def _catch_up(self, size: Shape) -> None:
        inputs = self._step.inputs(size.tokens)
        self._drafter.catch_up(self._slots.device, inputs.token_slots, inputs.offsets, inputs.sources)

    def _draft(self, shape: TreeShape, size: Shape) -> None:
        inputs, slots, rows = self._buffer.inputs(size.tokens), self._slots.device, size.tokens // shape.width
        work = inputs.work_list(inputs.offsets, slots.pages, size.work)
        self._drafter.draft(shape, slots, inputs.slots[:rows], self._tips[:rows], work)
