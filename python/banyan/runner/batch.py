"""One step's inputs, in one buffer that one copy fills. Eager steps and replays read the same memory."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from banyan.plan import StepPlan
from banyan.runner.transfer import staging
from banyan_kernel.worklist import Ints, Item, Schedule, WorkSize

Array = TypeVar("Array", Tensor, NDArray[np.int32])


class Shape(NamedTuple):
    """The sizes that a forward pass is launched with. They may exceed the step's own, and the rest is padding."""

    tokens: int
    work: WorkSize

    def holds(self, other: "Shape") -> bool:
        return self.tokens >= other.tokens and all(ours >= theirs for ours, theirs in zip(self.work, other.work))


class Rows(NamedTuple):
    """A plan's columns as arrays."""

    slots: Ints
    counts: Ints
    ends: Ints  # an upper bound on each row's length after the step
    samples: Ints

    @classmethod
    def of(cls, plan: StepPlan) -> "Rows":
        slots, counts, starts, samples = np.array([plan.slots, plan.counts, plan.starts, plan.samples], np.int64)
        return cls(slots, counts, starts + counts, samples)


@dataclass(frozen=True, slots=True)
class Inputs(Generic[Array]):
    """The parts of the buffer. The first five have an entry for each row, and lie at the same place in every step."""

    slots: Array
    counts: Array
    appends: Array
    mask_rows: Array
    last_tokens: Array
    bounds: Array
    token_slots: Array
    offsets: Array  # of each token within its row
    part_starts: Array
    items: Array


class StepBuffer:
    def __init__(self, max_rows: int, largest: Shape, padding_slot: int, device: torch.device) -> None:
        self._max_rows, self._padding_slot = max_rows, padding_slot
        size = self._size(largest.tokens, largest.work.wide_items + largest.work.narrow_items)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def inputs(self, tokens: int) -> Inputs[Tensor]:
        return self._parts(self._buffer, tokens)

    def fill(self, rows: Rows, schedule: Schedule, tokens: int) -> None:
        """Uploads a step, padded to `tokens`."""
        size, count, ends = self._size(tokens, len(schedule.items)), len(rows.slots), rows.counts.cumsum()
        source, array = staging(size, self._buffer.device)
        array.fill(0)
        to, real = self._parts(array, tokens), int(rows.counts.sum())
        to.slots[:count], to.slots[count:] = rows.slots, self._padding_slot
        to.counts[:count], to.appends[:count], to.last_tokens[:count] = rows.counts, rows.samples, ends - 1
        to.mask_rows.fill(-1)
        to.bounds[1:] = schedule.wide_items, len(schedule.items)
        to.token_slots[:real], to.token_slots[real:] = rows.slots.repeat(rows.counts), self._padding_slot
        if real > count:
            to.offsets[:real] = np.arange(real) - (ends - rows.counts).repeat(rows.counts)
        planned = len(schedule.part_starts)
        to.part_starts[:planned], to.part_starts[planned:] = schedule.part_starts, schedule.part_starts[-1]
        to.items[:] = schedule.items
        self._buffer[:size].copy_(source, non_blocking=True)

    def _lengths(self, tokens: int) -> list[int]:
        return [self._max_rows] * 5 + [3, tokens, tokens, tokens + 1]

    def _size(self, tokens: int, items: int) -> int:
        return sum(map(_aligned, self._lengths(tokens))) + items * len(Item)

    def _parts(self, flat: Array, tokens: int) -> Inputs[Array]:
        parts, start = [], 0
        for length in self._lengths(tokens):
            parts.append(flat[start : start + length])
            start += _aligned(length)
        items = (len(flat) - start) // len(Item)
        parts.append(flat[start : start + items * len(Item)].reshape(items, len(Item)))
        return Inputs(*parts)


def _aligned(length: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4
