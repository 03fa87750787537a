"""One step's inputs, in one buffer that one copy fills. Eager steps and replays read the same memory."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from banyan.protocol.plan import StepPlan
from banyan.protocol.sizes import round_up
from banyan.runner.host_copies import staging
from banyan_kernel.attention.worklist import (
    NO_WORK,
    Ints,
    Schedule,
    WorkItem,
    WorkList,
    WorkPlanner,
    WorkSize,
    ordinals,
)
from banyan_kernel.slots import UNMASKED

ALIGNMENT = 4  # cells. Triton compiles a kernel anew for a pointer that is no multiple of 16 bytes.


class Shape(NamedTuple):
    """The sizes of a launch. They may exceed the step's own, and the rest is padding."""

    tokens: int
    work: tuple[WorkSize, ...] = ()  # of each work list
    adapted: bool = False  # whether it runs adapters
    long_rows: bool = False  # whether recurrent layers launch their kernels for prompts

    def holds(self, other: "Shape") -> bool:
        if self.tokens < other.tokens or self.adapted != other.adapted:
            return False
        if other.long_rows and not self.long_rows:
            return False
        return all(ours >= theirs for sizes in zip(self.work, other.work) for ours, theirs in zip(*sizes))


class Rows(NamedTuple):
    """A plan's columns as arrays."""

    slots: Ints
    counts: Ints
    ends: Ints  # an upper bound on each row's length after the step
    samples: Ints
    drafts: Ints

    @classmethod
    def of(cls, plan: StepPlan) -> "Rows":
        slots, counts, starts, samples = np.array([plan.slots, plan.counts, plan.starts, plan.samples], np.int64)
        drafts = np.array(plan.drafts) if plan.drafts else np.zeros_like(slots)
        return cls(slots, counts, starts + counts, samples, drafts)

    @classmethod
    def none(cls) -> "Rows":
        return cls(*np.zeros((5, 0), np.int64))

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def logits(self) -> int:
        """A row of logits follows each row's last token and each draft."""
        return len(self.slots) + int(self.drafts.sum())


class WorkListCells(NamedTuple):
    part_starts: Any
    bounds: Any
    items: Any
    size: WorkSize


class Inputs(NamedTuple):
    """The parts of the buffer, as tensors or arrays. Up to `sources`, each starts at the same cell in every step."""

    sections: list[Any]  # that inputs and cache groups have added
    # For each row:
    slots: Any
    counts: Any
    drafts: Any
    appends: Any
    first_logits: Any
    # For each row of logits:
    logit_slots: Any
    logit_offsets: Any
    logit_nodes: Any
    logit_tokens: Any
    mask_rows: Any
    # For each token:
    sources: Any
    token_slots: Any
    offsets: Any  # within its row
    nodes: Any
    work_lists: list[WorkListCells]

    def work_list(self, number: int, positions: Tensor, pages: Tensor, skips: Tensor | None = None) -> WorkList:
        cells = self.work_lists[number]
        return WorkList(cells.bounds, cells.items, cells.part_starts, positions, pages, cells.size, skips)


class StepBuffer:
    """Sections and work lists are added at start-up, before anything keeps a view of it."""

    def __init__(self, rows: int, logits: int, tokens: int, padding_slot: int, device: torch.device) -> None:
        self._rows = rows
        self._logits = logits
        self._padding_slot = padding_slot
        self._device = device
        self._section_lengths: list[int] = []
        self._planners: list[WorkPlanner] = []
        self._largest = Shape(tokens)
        self._allocate()

    def add_section(self, length: int) -> int:
        self._section_lengths.append(length)
        self._allocate()
        return len(self._section_lengths) - 1

    def add_work_list(self, planner: WorkPlanner, tokens: int, rows: int) -> int:
        """`tokens` and `rows` are the most that the planner will be given."""
        self._planners.append(planner)
        self._largest = self._largest._replace(work=(*self._largest.work, planner.largest_size(tokens, rows)))
        self._allocate()
        return len(self._planners) - 1

    def usual_shapes(self, tokens: int, rows: int) -> list[Shape]:
        """What to capture for so many tokens, cheapest first. Either all work lists merge partial results, or none."""
        choices = product(*(planner.usual_sizes(tokens, rows) for planner in self._planners))
        return [Shape(tokens, sizes) for sizes in choices if len({size.parts > 0 for size in sizes}) <= 1]

    def shape_of(self, rows: Rows, schedules: Mapping[int, Schedule]) -> Shape:
        sizes = [schedules.get(number, NO_WORK).size for number in range(len(self._planners))]
        return Shape(rows.tokens, tuple(sizes))

    def inputs(self, shape: Shape) -> Inputs:
        return self._cut(self._buffer, shape)

    def fill(
        self, rows: Rows, shape: Shape, schedules: Mapping[int, Schedule], sections: Mapping[int, Ints] | None = None
    ) -> None:
        """Uploads a step, padded to `shape`."""
        source, array = staging(self._length(shape), self._device)
        array.fill(0)
        cells = self._cut(array, shape)
        self._fill_rows(cells, rows, shape.tokens)
        for number, values in (sections or {}).items():
            cells.sections[number][: len(values)] = values
        for number, schedule in schedules.items():
            _fill_work_list(cells.work_lists[number], schedule)
        self._buffer[: len(source)].copy_(source, non_blocking=True)

    def _fill_rows(self, cells: Inputs, rows: Rows, padded_tokens: int) -> None:
        num_rows = len(rows.slots)
        num_tokens = rows.tokens
        num_logits = rows.logits
        for slots in cells.slots, cells.logit_slots, cells.token_slots:
            slots.fill(self._padding_slot)
        cells.mask_rows.fill(UNMASKED)
        cells.sources[:] = np.arange(padded_tokens)
        cells.slots[:num_rows] = rows.slots
        cells.counts[:num_rows] = rows.counts
        cells.appends[:num_rows] = rows.samples
        cells.token_slots[:num_tokens] = rows.slots.repeat(rows.counts)
        if num_tokens > num_rows:
            cells.offsets[:num_tokens] = ordinals(rows.counts)

        first_logits = np.arange(num_rows)
        logit_tokens = rows.counts.cumsum() - 1
        if num_logits > num_rows:
            nodes = ordinals(rows.drafts + 1)
            first_logits += rows.drafts.cumsum() - rows.drafts
            logit_tokens = (logit_tokens - rows.drafts).repeat(rows.drafts + 1) + nodes
            cells.drafts[:num_rows] = rows.drafts
            cells.logit_nodes[:num_logits] = nodes
            cells.nodes[logit_tokens] = nodes
        cells.first_logits[:num_rows] = first_logits
        cells.logit_tokens[:num_logits] = logit_tokens
        cells.logit_slots[:num_logits] = cells.token_slots[logit_tokens]
        cells.logit_offsets[:num_logits] = cells.offsets[logit_tokens]

    def _allocate(self) -> None:
        self._buffer = torch.zeros(self._length(self._largest), dtype=torch.int32, device=self._device)

    def _lengths(self, shape: Shape) -> list[int]:
        """Of the parts, in the order of Inputs."""
        lengths = [*self._section_lengths, *[self._rows] * 5, *[self._logits] * 5, *[shape.tokens] * 4]
        for size in shape.work:
            lengths += [shape.tokens + 1, len(NO_WORK.bounds), size.items * len(WorkItem)]
        return lengths

    def _length(self, shape: Shape) -> int:
        return sum([round_up(length, ALIGNMENT) for length in self._lengths(shape)])

    def _cut(self, flat: Any, shape: Shape) -> Inputs:
        parts = []
        start = 0
        for length in self._lengths(shape):
            parts.append(flat[start : start + length])
            start += round_up(length, ALIGNMENT)
        first_column = len(self._section_lengths)
        first_list = len(parts) - 3 * len(shape.work)
        work_lists = []
        for number, size in enumerate(shape.work):
            part_starts, bounds, items = parts[first_list + 3 * number :][:3]
            work_lists.append(WorkListCells(part_starts, bounds, items.reshape(-1, len(WorkItem)), size))
        return Inputs._make([parts[:first_column], *parts[first_column:first_list], work_lists])


def _fill_work_list(cells: WorkListCells, schedule: Schedule) -> None:
    planned = len(schedule.part_starts)
    cells.part_starts[:planned] = schedule.part_starts
    cells.part_starts[planned:] = schedule.part_starts[-1]
    cells.bounds[:] = schedule.bounds
    cells.items[: len(schedule.items)] = schedule.items
