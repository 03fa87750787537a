"""M-RoPE: rotary positions with three axes. The rope kernels get a table with a row for each of the step's tokens."""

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
from banyan.runner.limits import Limits
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan.settings.config import StartupError


class Mrope(StepInput):
    """A token's position is its index plus a shift. Text has its slot's shift on all axes, which a graph can read.

    A step with images runs eagerly, and the host writes out each token's shifts. `sections` is how many of a head's
    pairs turn with time, with the row and with the column.
    """

    def __init__(
        self, rope: RopeSpec, context_length: int, sections: Sequence[int], slots: SlotTable, limits: Limits
    ) -> None:
        if len(sections) != 3 or 2 * sum(sections) != rope.head_dim:
            raise StartupError(f"mrope_section is {sections}, and must be 3 counts that sum to {rope.head_dim // 2}.")
        device = slots.cells.device
        self._frequencies = rope.frequencies(context_length).to(device)
        self._magnitude = rope.magnitude()
        self._axes = torch.arange(3).repeat_interleave(torch.tensor(sections)).to(device)  # of each pair
        self._table_rows = torch.arange(limits.tokens, dtype=torch.int32, device=device)
        self._slot_shifts = slots.add_column(1)
        self._token_shifts = torch.zeros(limits.tokens, 3, dtype=torch.int32, device=device)

    def prepare(self, step: Step) -> None:
        plan = step.plan
        for admission in plan.admitted:
            self._slot_shifts.write(admission.slot, [0])
        for slot, shift in plan.rope_shifts:
            self._slot_shifts.write(slot, [shift])
        if plan.multimodal:
            shifts = self._lay_out(plan)
            self._token_shifts[: len(shifts)] = upload(shifts, self._token_shifts.device)

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        num_tokens = launch.shape.tokens
        if launch.step is not None and launch.step.plan.multimodal:
            shifts = self._token_shifts[:num_tokens].index_select(1, self._axes)
        else:
            shifts = self._slot_shifts.device.index_select(0, launch.inputs.token_slots)
        angles = (batch.positions[:, None] + shifts) * self._frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        if self._magnitude != 1:
            cos_sin *= self._magnitude
        return replace(batch, cos_sin=cos_sin, positions=self._table_rows[:num_tokens])

    def _lay_out(self, plan: StepPlan) -> NDArray[np.int32]:
        """Each token's shifts. The slots are left with those that follow their rows' last images."""
        shifts = self._slot_shifts.host[plan.slots].repeat(plan.counts, axis=0).repeat(3, axis=1)
        first_tokens = [0, *accumulate(plan.counts)]
        for row, item in plan.multimodal:
            placement = item.place
            assert placement is not None
            start = plan.starts[row]
            row_shifts = shifts[first_tokens[row] : first_tokens[row + 1]]
            indices = np.arange(max(start, item.start), min(start + len(row_shifts), item.stop))
            down, across = np.divmod(indices - item.start, item.grid[1])
            times = np.full_like(down, placement.time)
            positions = np.stack([times, placement.corner + down, placement.corner + across], axis=1)
            row_shifts[indices - start] = positions - indices[:, None]
            row_shifts[item.stop - start :] = placement.shift
            self._slot_shifts.write(plan.slots[row], [placement.shift])
        return shifts
