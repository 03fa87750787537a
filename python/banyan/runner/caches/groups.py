"""The device's side of a model with several cache groups. Other models never come here."""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import torch

import banyan_kernel
from banyan.layers.forward_batch import ForwardBatch, Home
from banyan.models.interface import ModelSpec
from banyan.protocol.capacity import Capacity, SideGroup
from banyan.protocol.plan import StateRow
from banyan.runner.batch import Inputs, Rows, Shape, StepBuffer
from banyan.runner.caches.layout import STATES_A_REQUEST, Shares
from banyan.runner.caches.storage import Stores
from banyan.runner.host_copies import staging
from banyan.runner.slots import SlotTable
from banyan_kernel.recurrence import LEGS, ROUTE_COLUMNS, Route, StateRows
from banyan_kernel.worklist import ALIGNMENT, NO_WORK, Ints, Item, Planner, Schedule, WorkList, WorkSize, common_planner


class GroupedCache:
    """Implements forward.WorkLists. If there are states, a step begins with `route`.

    Each window group has a work list of its own. All lists are launched at one size, which holds the largest.
    """

    def __init__(self, shares: Shares, stores: Stores, slots: SlotTable, spec: ModelSpec, logits: int) -> None:
        layout, rows, device = shares.layout, shares.rows, stores.full[0].device
        self._layout, self._stores, self._slots = layout, stores, slots
        pools, tables = stores.full + stores.windows, [0] * len(stores.full) + list(range(1, len(slots.tables)))
        self.paged = [(pool, slots.tables[table]) for pool, table in zip(pools, tables) if len(pool)]
        planes = [(table, pool[:, 0], pool[:, -1]) for pool, table in zip(pools, tables)]
        planes += [(0, stores.states[0], stores.states[1])] if stores.states else []
        self._homes = [Home(planes[g][0], planes[g][1][layer], planes[g][2][layer]) for g, layer in layout.homes]
        self.planner = common_planner(
            [
                banyan_kernel.attention_planner(
                    pool.new_empty(0, *pool.shape[3:]), spec.heads, spec.plain_softmax, group.latent
                )
                for pool, group in zip(pools, layout.full + layout.windows)
            ]
        )
        largest = Shape(shares.step, self.planner.largest_size(shares.step, rows))
        self._buffers = [StepBuffer(rows, logits, largest, slots.padding_slot, device) for _ in layout.windows]
        self._schedules: list[Schedule] = []
        self.size = NO_WORK.size
        self._parts = [rows * ROUTE_COLUMNS, 4, rows + 1]  # of StateRows, each at a multiple of 16 bytes
        self._routes = torch.zeros(sum(self._parts), dtype=torch.int32, device=device)

    def amend(self, capacity: Capacity) -> Capacity:
        rows, windows = capacity.max_running_requests, zip(self._layout.windows, self._stores.windows)
        sides = [SideGroup(pool.shape[2] - 2, group.window) for group, pool in windows]
        if self._stores.states:
            sides.append(SideGroup(self._stores.states[0].shape[1] - 1))
            rows = min(rows, sides[-1].num_pages // STATES_A_REQUEST)
        return msgspec.structs.replace(capacity, side_groups=tuple(sides), max_running_requests=rows)

    def route(self, rows: Rows, states: list[StateRow]) -> None:
        routes = np.zeros((len(states), ROUTE_COLUMNS), np.int32)
        sources, lives, saves = zip(*states)
        routes[:, Route.FIRST_TOKEN], routes[:, Route.SOURCE] = rows.counts.cumsum() - rows.counts, sources
        routes[:, Route.ENDS + LEGS - 1], routes[:, Route.PAGES + LEGS - 1] = rows.counts, lives
        for row, saved in enumerate(saves):
            for leg, (end, page) in enumerate(saved):
                routes[row, [Route.ENDS + leg, Route.PAGES + leg]] = end, page
        source, array = staging(len(self._routes), self._routes.device)
        array.fill(0)
        table, long_rows, by_slot = np.split(array, np.cumsum(self._parts[:2]))
        table[: routes.size] = routes[np.argsort(-rows.counts)].ravel()
        long_rows[0], by_slot[rows.slots] = (rows.counts > 1).sum(), sources
        self._routes.copy_(source, non_blocking=True)

    def plan(self, slots: Ints, counts: Ints, ends: Ints, shared: list[int]) -> Schedule:
        planner, schedules = self.planner, []
        for group in self._layout.full[0], *self._layout.windows:
            schedules.append(_schedule(planner, slots, counts, ends, shared, group.window) if group.layers else NO_WORK)
            if group.layers and planner.all_wide_from is not None:  # such a planner's graphs hold one kernel each
                planner = replace(planner, all_wide_from=0 if schedules[-1].wide_items else np.iinfo(np.int64).max)
        self._schedules = schedules[1:]
        self.size = WorkSize._make(map(max, zip(*(schedule.size for schedule in schedules))))
        return schedules[0]

    def fill(self, rows: Rows, tokens: int) -> None:
        if not len(rows.slots):
            self._schedules = [NO_WORK] * len(self._buffers)
            self._routes.zero_()
        for buffer, schedule in zip(self._buffers, self._schedules):
            buffer.fill(rows, schedule, tokens)

    def bind(self, batch: ForwardBatch, inputs: Inputs, work: WorkList) -> ForwardBatch:
        count, windows = len(inputs.offsets), []
        for buffer, tables in zip(self._buffers, self._slots.tables[1:]):
            addresses = banyan_kernel.prepare_tokens(tables, inputs.token_slots, inputs.offsets, inputs.nodes).addresses
            own = buffer.inputs(count).work_list(work.positions, tables.pages, work.size, work.skips)
            windows.append((addresses, partial(banyan_kernel.attention, work=own)))
        routes, long_rows, sources = self._routes.split(self._parts)
        routes = routes.view(-1, ROUTE_COLUMNS)[:count]
        state_rows = StateRows(routes, long_rows, sources, inputs.token_slots, inputs.offsets)
        return replace(batch, homes=self._homes, windows=windows, state_rows=state_rows)


def _schedule(
    planner: Planner, slots: Ints, counts: Ints, ends: Ints, shared: list[int], window: int | None
) -> Schedule:
    """Only a window's keys count as work. A span is read through one row's table, so its rows must have freed none."""
    if window is None:
        return planner.plan(slots, counts, ends, shared)
    starts = ends - counts
    intact, unseen = starts < window, np.maximum(starts - window, 0) // ALIGNMENT * ALIGNMENT
    shared = (intact * np.roll(intact, 1) * shared).tolist()
    schedule = planner.plan(slots, counts, ends - unseen, shared)
    by_slot = np.zeros(slots.max() + 1, np.int64)
    by_slot[slots] = unseen
    # A row's first item still starts at key 0, for the kernel to clip: with drafts in flight, `starts` may be late.
    shift = by_slot[schedule.items[:, Item.SLOT]]
    schedule.items[:, Item.START] += shift * (schedule.items[:, Item.START] > 0)
    schedule.items[:, Item.END] += shift
    return schedule
