"""What a step needs when texts attend across to their prefaces.

A preface is computed by a pass of its own, and the step then takes it for a cached prefix. Both attentions read the
slot's one page table, and differ only in their work lists: one has the keys after the preface, and one those within.
"""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from banyan.layers.forward_batch import CrossAttentionWork, ForwardBatch
from banyan.protocol.capacity import PREFACE_UNIT
from banyan.protocol.messages import Finish
from banyan.protocol.plan import CrossAttentionRange, StepPlan
from banyan.runner.batch import Inputs, Rows, Shape, StepBuffer
from banyan.runner.host_copies import upload
from banyan.runner.slots import SlotTable
from banyan_kernel.worklist import ALIGNMENT, NO_WORK, Ints, Item, Planner, Schedule, WorkList, WorkSize

assert PREFACE_UNIT % ALIGNMENT == 0
NEVER = (1 << 31) - 1
BLIND = CrossAttentionRange(
    NEVER, 0, 1
)  # every token needs an item, so one that sees nothing reads a key, and its result is dropped


class PrefacePass(Protocol):
    def run(self, plan: StepPlan) -> dict[int, Finish]:
        """Stores the KV of the prefaces that the plan's rows reach. Returns the rows for which that failed."""

    def warm_up(self, tokens: int) -> None:
        """Compiles what that takes for so many tokens."""


class CrossPlanner:
    """Implements forward.WorkLists."""

    def __init__(self, prefaces: PrefacePass, planner: Planner, slots: SlotTable, tokens: int) -> None:
        """`tokens` is the most in a step. Each may have a view of its own."""
        count, device = slots.padding_slot + 1, slots.device.pages.device
        self.prefaces, self._planner = prefaces, planner
        # By whether the texts' attention has wide items: where a captured step has one kernel, both must take it.
        limits = (None, None) if planner.all_wide_from is None else (NEVER, 0)
        self._across = [replace(planner, causal=False, all_wide_from=limit) for limit in limits]
        self._due: StepPlan | None = None
        self._buffer = StepBuffer(0, 0, Shape(tokens, planner.largest_size(tokens, tokens)), slots.padding_slot, device)
        self._schedule, self.size = NO_WORK, NO_WORK.size
        # For each slot: where its text begins, then its last view, which is all that a decoding row needs.
        self._host = np.tile(np.array([0, *BLIND]), (count, 1))
        self._views: list[tuple[CrossAttentionRange, ...]] = [()] * count
        # And on the device: where its text begins, and the first place that sees anything.
        self._table = torch.tensor([0, NEVER], dtype=torch.int32).repeat(count, 1).to(device)

    def begin(self, plan: StepPlan) -> StepPlan:
        """Takes the prefaces out of a plan, for `compute_prefaces`."""
        if not plan.admitted:
            return plan
        entries, admitted = [], []
        for admission in plan.admitted:
            places, views = (admission.preface.places, admission.preface.views) if admission.preface else (0, ())
            self._host[admission.slot], self._views[admission.slot] = (places, *(views[-1] if views else BLIND)), views
            entries.append((admission.slot, places, views[0].first if views else NEVER))
            admitted.append(replace(admission, num_cached=max(admission.num_cached, places)))
            if admission.num_cached < places:
                self._due = plan
        sent = upload(np.array(entries), self._table.device)
        self._table.index_copy_(0, sent[:, 0], sent[:, 1:].int())
        skipped = np.maximum(self._host[plan.slots, 0] - plan.starts, 0)
        return replace(
            plan,
            starts=(plan.starts + skipped).tolist(),
            counts=(plan.counts - skipped).tolist(),
            admitted=admitted,
            pictures=(),
            scorings=[replace(each, offset=each.offset - int(skipped[each.row])) for each in plan.scorings],
        )

    def compute_prefaces(self) -> dict[int, Finish]:
        """Comes after the plan has been applied to the slots. Returns the rows for which it failed."""
        due, self._due = self._due, None
        return self.prefaces.run(due) if due else {}

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        """The step's own list is for attention within the texts, and the other for attention across."""
        common, (begins, firsts, starts, stops) = np.array(shared), self._host[slots].T
        own = _plan_from(self._planner, slots, counts, begins, ends, common)
        if ((ends - counts < firsts) & (firsts < NEVER)).any():
            slots, counts, starts, stops, common = self._split_by_view(slots, counts, ends, shared)
        # Rows have keys in common only where their ranges begin together. Each keeps a key of its own.
        common = np.minimum(common, np.minimum(stops, np.roll(stops, 1)) - 1) * (starts == np.roll(starts, 1))
        self._schedule = _plan_from(self._across[own.wide_items > 0], slots, counts, starts, stops, common)
        self.size = WorkSize(*map(max, own.size, self._schedule.size))
        return own

    def fill(self, rows: Rows, tokens: int) -> None:
        self._buffer.fill(Rows.none(), self._schedule if len(rows.slots) else NO_WORK, tokens)

    def bind(self, batch: ForwardBatch, inputs: Inputs, own: WorkList) -> ForwardBatch:
        begins, firsts = self._table.index_select(0, inputs.token_slots).unbind(1)
        work = self._buffer.inputs(len(inputs.token_slots)).work_list(own.positions, own.pages, own.size)
        return replace(
            batch, positions=batch.positions - begins, across=CrossAttentionWork(own, work, own.positions >= firsts)
        )

    def _split_by_view(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Ints:
        """The columns of rows that each have one view. Views change only in prompts, where lengths are exact."""
        pieces = []
        for slot, count, end, common in zip(slots.tolist(), counts.tolist(), ends.tolist(), shared):
            views = BLIND._replace(first=0), *self._views[slot]
            for view, after in zip(views, [*(view.first for view in views[1:]), end]):
                if (tokens := min(after, end) - max(view.first, end - count)) > 0:
                    pieces.append((slot, tokens, view.start, view.stop, common))
                    common = 0
        return np.array(pieces).T


def _plan_from(planner: Planner, slots: Ints, counts: Ints, starts: Ints, ends: Ints, shared: Ints) -> Schedule:
    """Plans as the planner does, but row i reads only the keys from starts[i] on."""
    schedule = planner.plan(slots, counts, ends - starts, np.maximum(shared - starts, 0).tolist())
    items = schedule.items
    items[:, Item.START : Item.END + 1] += starts.repeat(counts)[items[:, Item.FIRST_TOKEN], None]
    return schedule
