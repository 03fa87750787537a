"""Rotary positions with three axes. The rope kernels get a table with a row for each of the step's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from banyan.layers.forward_batch import ForwardBatch
from banyan.models.transformer import DecoderSpec
from banyan.protocol.plan import StepPlan
from banyan.runner.batch import Inputs
from banyan.runner.host_copies import upload
from banyan.settings.config import StartupError
from banyan_kernel.worklist import WorkList


class Mrope:
    """A token's position is its index plus a shift. Text has its slot's shift on all axes, which a graph can read.

    A step with pictures runs eagerly, and the host writes out each token's shifts. `sections` is how many of a head's
    pairs turn with time, with the row and with the column.
    """

    def __init__(
        self, spec: DecoderSpec, sections: Sequence[int], slots: int, tokens: int, device: torch.device
    ) -> None:
        rope = spec.layers[0].attention.rope
        if len(sections) != 3 or 2 * sum(sections) != rope.head_dim:
            raise StartupError(f"mrope_section is {sections}, and must be 3 counts that sum to {rope.head_dim // 2}.")
        self._frequencies, self._magnitude = rope.frequencies(spec.context_length).to(device), rope.magnitude()
        self._axes = torch.arange(3).repeat_interleave(torch.tensor(sections)).to(device)
        self._rows = torch.arange(tokens, dtype=torch.int32, device=device)
        self._host = np.zeros(slots + 1, np.int32)  # the last slot is for padding
        self._shifts = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self._token_shifts = torch.zeros(tokens, 3, dtype=torch.int32, device=device)
        self._has_pictures = False  # in the next launch

    def prepare(self, plan: StepPlan) -> None:
        if not (plan.admitted or plan.pictures):
            return
        before = self._host.copy()
        for admission in plan.admitted:
            self._host[admission.slot] = 0
        for slot, shift in plan.shifts:
            self._host[slot] = shift
        if plan.pictures:
            shifts, self._has_pictures = self._lay_out(plan), True
            self._token_shifts[: len(shifts)] = upload(shifts, self._shifts.device)
        if (before != self._host).any():
            self._shifts.copy_(upload(self._host.copy(), self._shifts.device))

    def bind(self, batch: ForwardBatch, inputs: Inputs, work: WorkList) -> ForwardBatch:
        positions = batch.positions
        if self._has_pictures:
            shifts, self._has_pictures = self._token_shifts[: len(positions)].index_select(1, self._axes), False
        else:
            shifts = self._shifts.index_select(0, inputs.token_slots)[:, None]
        angles = (positions[:, None] + shifts) * self._frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        cos_sin = table if self._magnitude == 1 else table.mul_(self._magnitude)
        return replace(batch, cos_sin=cos_sin, positions=self._rows[: len(positions)])

    def _lay_out(self, plan: StepPlan) -> NDArray[np.int32]:
        """Each token's shifts. The slots are left with those that follow their rows' last pictures."""
        shifts = self._host[plan.slots].repeat(plan.counts)[:, None].repeat(3, axis=1)
        firsts = [0, *accumulate(plan.counts)]
        for row, picture in plan.pictures:
            assert picture.place is not None
            start, place, own = plan.starts[row], picture.place, shifts[firsts[row] : firsts[row + 1]]
            tokens = np.arange(max(start, picture.start), min(start + len(own), picture.stop))
            down, across = np.divmod(tokens - picture.start, picture.grid[1])
            positions = np.stack([np.full_like(down, place.time), place.corner + down, place.corner + across], axis=1)
            own[tokens - start] = positions - tokens[:, None]
            own[picture.stop - start :] = self._host[plan.slots[row]] = place.shift
        return shifts
