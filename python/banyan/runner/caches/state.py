"""A cache group of recurrent layers, such as Gated DeltaNet."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import Kept, StateCache
from banyan.protocol.plan import MAX_CHECKPOINTS_PER_STEP, STATE_ENTRIES, StateEntry, StateRow
from banyan.runner.batch import StepBuffer
from banyan.runner.caches.group import Accepted
from banyan.runner.caches.layout import GroupLayout
from banyan.runner.caches.pool import DevicePool
from banyan.runner.limits import Limits
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel import plan_state_rows
from banyan_kernel.attention.worklist import Ints
from banyan_kernel.slots import Setting
from banyan_kernel.state_rows import MAX_KEY_HEADS, ROUTE_COLUMNS, SEGMENTS, SHORT_ROW, Route, StateRows
from banyan_kernel.states import NO_STATE, PagedState

assert SEGMENTS == MAX_CHECKPOINTS_PER_STEP + 1
LAST_TARGET = Route.TARGETS + SEGMENTS - 1


class StateGroup:
    """Implements group.CacheGroup. `rerun` is the model's `commit`, or None without speculation.

    The slot table lists the pages of each StateEntry, and the kernels know a state by where its list begins.
    """

    def __init__(
        self,
        group: GroupLayout,
        pool: DevicePool,
        slots: SlotTable,
        buffer: StepBuffer,
        limits: Limits,
        rerun: Callable[[Mapping[int, StateCache]], None] | None,
    ) -> None:
        self.commits = rerun is not None
        self._group = group
        self._slots = slots
        self._rerun = rerun
        self._draft_nodes = limits.draft_nodes
        self._page_lists = slots.add_column(STATE_ENTRIES * group.pages_per_entry)
        self._tensors = _paged_states(group, pool, slots.cells)
        self._routes = buffer.add_section(limits.rows * ROUTE_COLUMNS)
        if self.commits:
            self._deferred = buffer.add_section(limits.rows * 2)  # for each row: its live state, and its checkpoint
        # Every token of a deferred row has a row of logits, so the kept inputs go by those.
        widths = group.spec.input_widths if self.commits else ()
        zeros = torch.zeros(0, dtype=pool.layout.dtypes.model, device=pool.device).new_zeros
        self._kept_inputs = {index: [zeros(limits.logits, width) for width in widths] for index in group.held}

    def prepare(self, step: Step) -> None:
        for write in step.plan.page_writes:
            if write.group == self._group.number:
                self._page_lists.write(write.slot, write.pages, write.index * self._group.pages_per_entry)

        rows = step.rows
        live = self._state_ids(rows.slots, StateEntry.LIVE)
        routes = np.zeros((len(live), ROUTE_COLUMNS), np.int64)
        routes[:, Route.FIRST_TOKEN] = rows.counts.cumsum() - rows.counts
        routes[:, Route.SOURCE] = live
        routes[:, Route.LENGTH] = rows.counts
        routes[:, LAST_TARGET] = live
        deferred = np.zeros((len(live), 2), np.int64)
        plain = StateRow(StateEntry.LIVE)
        for row, state_row in enumerate(step.plan.state_rows):
            if state_row != plain:
                self._route(state_row, int(rows.slots[row]), routes[row], deferred[row])

        step.sections[self._routes] = routes.ravel()
        step.long_rows = bool(rows.counts.max() > SHORT_ROW)
        if deferred.any():
            step.sections[self._deferred] = deferred.ravel()
            step.commits = True

    def bind(self, launch: Launch) -> dict[int, StateCache]:
        inputs = launch.inputs
        num_tokens = launch.shape.tokens
        routes = inputs.sections[self._routes].view(-1, ROUTE_COLUMNS)[:num_tokens]
        max_row_tokens = num_tokens if launch.shape.long_rows else SHORT_ROW
        rows = plan_state_rows(routes, num_tokens, max_row_tokens)
        kept_tokens = inputs.logit_tokens[:num_tokens]
        return {index: self._cache(index, rows, kept_tokens) for index in self._tensors}

    def commit(self, accepted: Accepted) -> None:
        """Only the device knows how many tokens each row accepted, so it makes these routes itself."""
        assert self._rerun is not None
        inputs = accepted.inputs
        num_rows = len(accepted.paths)
        live, checkpoint = inputs.sections[self._deferred].view(-1, 2)[:num_rows].unbind(1)
        counts = (accepted.paths >= 0).sum(1, dtype=torch.int32) * (live != NO_STATE)
        starts = self._slots.device.settings.index_select(0, inputs.slots[:num_rows])[:, Setting.PREVIOUS_LENGTH]
        until_page_end = counts - (starts + counts) % self._slots.device.page_size
        saves = (until_page_end > 0) & (checkpoint != NO_STATE)

        routes = counts.new_zeros(num_rows, ROUTE_COLUMNS)
        routes[:, Route.FIRST_TOKEN] = inputs.first_logits[:num_rows]
        routes[:, Route.SOURCE] = live
        routes[:, Route.ENDS] = until_page_end * saves
        routes[:, Route.TARGETS] = checkpoint * saves
        routes[:, Route.LENGTH] = counts
        routes[:, LAST_TARGET] = live

        # The layers' kernels may run at the same time, so they cannot share their arrival counters.
        arrivals_by_layer = counts.new_zeros(len(self._tensors), num_rows, MAX_KEY_HEADS)
        rows = plan_state_rows(routes, accepted.logit_rows, max_row_tokens=accepted.paths.shape[1])
        kept_tokens = inputs.logit_tokens[: accepted.logit_rows]
        caches = {}
        for index, arrivals in zip(self._tensors, arrivals_by_layer):
            caches[index] = self._cache(index, rows._replace(arrivals=arrivals), kept_tokens)
        self._rerun(caches)

    def _route(self, state_row: StateRow, slot: int, route: Ints, deferred: Ints) -> None:
        """Corrects a plain row's route, and fills in what `commit` needs of a deferred one."""
        route[Route.SOURCE] = NO_STATE if state_row.source is None else self._state_ids(slot, state_row.source)
        if state_row.deferred:
            checkpoint = self._state_ids(slot, StateEntry.CHECKPOINT) if state_row.checkpoints else NO_STATE
            deferred[:] = route[LAST_TARGET], checkpoint
            route[LAST_TARGET] = NO_STATE
            return
        for number, end in enumerate(state_row.checkpoints):
            route[Route.ENDS + number] = end
            route[Route.TARGETS + number] = self._state_ids(slot, StateEntry.CHECKPOINT + number)

    def _state_ids(self, slots: Ints | int, entry: int) -> Ints:
        return self._page_lists.first_cells(slots) + entry * self._group.pages_per_entry

    def _cache(self, index: int, rows: StateRows, kept_tokens: Tensor) -> StateCache:
        kept_inputs = [inputs[: len(kept_tokens)] for inputs in self._kept_inputs[index]]
        kept = Kept(kept_tokens, self._draft_nodes, kept_inputs) if self.commits else None
        return StateCache(self._tensors[index], rows, kept)


def kept_input_bytes(group: GroupLayout, limits: Limits, dtype: torch.dtype) -> int:
    """What a group needs beside the pool under speculation."""
    return len(group.held) * limits.logits * sum(group.spec.input_widths) * dtype.itemsize


def _paged_states(group: GroupLayout, pool: DevicePool, page_lists: Tensor) -> dict[int, list[PagedState]]:
    """Each layer's tensors. The largest kind comes first in a state, so that its rows line up with the lanes."""
    layout = pool.layout
    first_bytes = {}
    total_bytes = 0
    for tensor in sorted(group.spec.tensors, key=layout.state_tensor_bytes, reverse=True):
        first_bytes[tensor] = total_bytes
        total_bytes += len(group.held) * layout.state_tensor_bytes(tensor)

    states: dict[int, list[PagedState]] = {index: [] for index in group.held}
    for tensor in group.spec.tensors:
        memory = pool.banks[0].view(layout.dtypes.of(tensor))
        for layer, index in enumerate(group.held):
            offset = first_bytes[tensor] + layer * layout.state_tensor_bytes(tensor)
            states[index].append(PagedState(memory, page_lists, offset // memory.itemsize, tensor.shape))
    return states
