"""M-RoPE: rotary positions with three axes, which are time, row and column.

Text has one position on all three: its index, plus the shift that the images before it have left in its slot. So a step
of text reads the model's own rope table, and nothing is launched for it here. A step with image tokens runs eagerly,
and its rope kernels get a table with a row for each token.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.rope import RopeSpec
from banyan.protocol.plan import StepPlan
from banyan.runner.host_copies import upload
from banyan.runner.inputs.interface import StepInput
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan.settings.config import StartupError

AXES = 3


def pair_axes(sections: Sequence[int], pairs: int, interleaved: bool) -> list[int]:
    """The axis that each of a head's pairs turns with. `sections` has the count of pairs for each axis.

    Interleaved axes take turns, and time has the turns that the other two leave.
    """
    if len(sections) != AXES or not (interleaved or sum(sections) == pairs):
        raise StartupError(f"mrope_section is {sections}, and must be 3 counts that sum to {pairs}.")
    if not interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    turns = (divmod(pair, AXES) for pair in range(pairs))
    return [axis if turn < sections[axis] else 0 for turn, axis in turns]


class Mrope(StepInput):
    def __init__(self, rope: RopeSpec, context_length: int, axes: Sequence[int], slots: SlotTable) -> None:
        self._device = slots.cells.device
        self._context_length = context_length
        self._frequencies = rope.frequencies(context_length).to(self._device)
        self._magnitude = rope.magnitude()
        self._axes = torch.tensor(axes, device=self._device)
        self._slots = slots
        self._has_positive_shift = False  # in any slot so far

    def prepare(self, step: Step) -> None:
        plan = step.plan
        for slot, shift in plan.rope_shifts:
            self._set_shift(slot, shift)
        if plan.multimodal:
            step.rope_offsets = self._lay_out(plan)
        elif self._has_positive_shift and self._passes_table(step):
            step.rope_offsets = np.zeros((step.rows.tokens, AXES), np.int32)
        step.eager |= step.rope_offsets is not None

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        if launch.step is None or launch.step.rope_offsets is None:
            return batch
        num_tokens = launch.shape.tokens
        offsets = launch.step.rope_offsets
        padded = np.pad(offsets, ((0, num_tokens - len(offsets)), (0, 0)))
        positions = batch.positions[:, None] + upload(padded, self._device).index_select(1, self._axes)
        angles = positions * self._frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        if self._magnitude != 1:
            cos_sin *= self._magnitude
        table_rows = torch.arange(num_tokens, dtype=torch.int32, device=self._device)
        return replace(batch, cos_sin=cos_sin, positions=table_rows)

    def _set_shift(self, slot: int, shift: int) -> None:
        self._slots.set_rope_shift(slot, shift)
        self._has_positive_shift |= shift > 0

    def _passes_table(self, step: Step) -> bool:
        """A slow video of Qwen2.5-VL takes more positions than tokens, so its text may pass the model's table."""
        last_positions = step.rows.ends - 1 + self._slots.rope_shifts(step.plan.slots)
        return bool(last_positions.max() >= self._context_length)

    def _lay_out(self, plan: StepPlan) -> NDArray[np.int32]:
        """The step's `rope_offsets`. Each slot is left with the shift that follows its row's last image."""
        shifts = self._slot_shifts(plan).repeat(AXES, axis=1)
        first_tokens = [0, *accumulate(plan.counts)]
        for row, item in plan.multimodal:
            placement = item.placement
            assert placement is not None
            start = plan.starts[row]
            row_shifts = shifts[first_tokens[row] : first_tokens[row + 1]]
            indices = np.arange(max(start, item.start), min(start + len(row_shifts), item.stop))
            down, across = np.divmod(indices - item.start, item.grid[1])
            times = np.full_like(down, placement.time)
            positions = np.stack([times, placement.corner + down, placement.corner + across], axis=1)
            row_shifts[indices - start] = positions - indices[:, None]
            row_shifts[item.stop - start :] = placement.shift
            self._set_shift(plan.slots[row], placement.shift)
        return shifts - self._slot_shifts(plan)

    def _slot_shifts(self, plan: StepPlan) -> NDArray[np.int32]:
        """[tokens, 1]"""
        return self._slots.rope_shifts(plan.slots).repeat(plan.counts)[:, None]
