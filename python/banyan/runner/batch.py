"""One step's inputs, in one buffer that one copy fills. Eager steps and replays read the same memory."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from banyan.protocol.plan import StepPlan
from banyan.runner.host_copies import staging
from banyan_kernel.slots import UNMASKED
from banyan_kernel.worklist import NO_WORK, Ints, Item, Schedule, WorkList, WorkSize, ordinals


class Shape(NamedTuple):
    """The sizes of a launch. They may exceed the step's own, and the rest is padding."""

    tokens: int
    work: WorkSize = NO_WORK.size
    adapted: bool = False  # whether it runs adapters

    def holds(self, other: "Shape") -> bool:
        enough = self.tokens >= other.tokens and self.adapted == other.adapted
        return enough and all(ours >= theirs for ours, theirs in zip(self.work, other.work))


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
        return cls(slots, counts, starts + counts, samples, np.array(plan.drafts) if plan.drafts else 0 * slots)

    @classmethod
    def none(cls) -> "Rows":
        return cls(*np.zeros((5, 0), np.int64))

    @property
    def logits(self) -> int:
        """A row of logits follows each row's last token and each draft."""
        return len(self.slots) + int(self.drafts.sum())


class Inputs(NamedTuple):
    """The parts of the buffer, as tensors or arrays. Up to `sources`, each starts at the same place in every step."""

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
    # The work list:
    part_starts: Any
    bounds: Any
    items: Any

    def work_list(self, places: Tensor, pages: Tensor, size: WorkSize, skips: Tensor | None = None) -> WorkList:
        return WorkList(self.bounds, self.items, self.part_starts, places, pages, size, skips)


class StepBuffer:
    def __init__(self, rows: int, logits: int, largest: Shape, padding_slot: int, device: torch.device) -> None:
        self._fixed, self._padding_slot = [rows] * 5 + [logits] * 5, padding_slot
        size = self._layout(largest.tokens)[1] + (largest.work.wide_items + largest.work.narrow_items) * len(Item)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def inputs(self, tokens: int) -> Inputs:
        return _cut(self._buffer, *self._layout(tokens))

    def fill(self, rows: Rows, schedule: Schedule, tokens: int) -> None:
        """Uploads a step, padded to `tokens`."""
        parts, items_at = self._layout(tokens)
        source, array = staging(items_at + schedule.items.size, self._buffer.device)
        array.fill(0)
        to, count, real, logits = _cut(array, parts, items_at), len(rows.slots), int(rows.counts.sum()), rows.logits
        for slots in to.slots, to.logit_slots, to.token_slots:
            slots.fill(self._padding_slot)
        to.slots[:count], to.counts[:count], to.appends[:count] = rows.slots, rows.counts, rows.samples
        to.token_slots[:real], to.sources[:] = rows.slots.repeat(rows.counts), np.arange(tokens)
        if real > count:
            to.offsets[:real] = ordinals(rows.counts)

        firsts, logit_tokens = np.arange(count), rows.counts.cumsum() - 1
        if logits > count:
            to.drafts[:count], to.logit_nodes[:logits] = rows.drafts, ordinals(rows.drafts + 1)
            firsts += rows.drafts.cumsum() - rows.drafts
            logit_tokens = (logit_tokens - rows.drafts).repeat(rows.drafts + 1) + to.logit_nodes[:logits]
            to.nodes[logit_tokens] = to.logit_nodes[:logits]
        to.first_logits[:count], to.logit_tokens[:logits] = firsts, logit_tokens
        to.logit_slots[:logits], to.logit_offsets[:logits] = to.token_slots[logit_tokens], to.offsets[logit_tokens]
        to.mask_rows.fill(UNMASKED)

        planned = len(schedule.part_starts)
        to.part_starts[:planned], to.part_starts[planned:] = schedule.part_starts, schedule.part_starts[-1]
        to.bounds[1:], to.items[:] = (schedule.wide_items, len(schedule.items)), schedule.items
        self._buffer[: len(source)].copy_(source, non_blocking=True)

    def _layout(self, tokens: int) -> tuple[list[slice], int]:
        """Where each part lies, and where the items start."""
        parts, start = [], 0
        for length in *self._fixed, tokens, tokens, tokens, tokens, tokens + 1, 3:
            parts.append(slice(start, start + length))
            start += length + -length % 4  # Triton compiles a kernel anew for a pointer that is no multiple of 16 bytes
        return parts, start


def _cut(flat: Any, parts: list[slice], items_at: int) -> Inputs:
    count = (len(flat) - items_at) // len(Item)
    items = flat[items_at : items_at + count * len(Item)].reshape(count, len(Item))
    return Inputs._make([*map(flat.__getitem__, parts), items])
