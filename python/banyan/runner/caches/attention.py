"""A cache group of attention layers, full or windowed."""

from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

import banyan_kernel
from banyan.layers.forward_batch import Attend, KVCache
from banyan.protocol.cache_spec import CacheSpec, Window
from banyan.runner.batch import Rows, StepBuffer
from banyan.runner.caches.group import Accepted
from banyan.runner.caches.paged_kv import LayerPages, PagedKV
from banyan.runner.limits import Limits
from banyan.runner.slots import PageTable
from banyan.runner.step import Launch, Step
from banyan_kernel.attention.backends import choose_backend
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import ALIGNMENT, Ints, Schedule, WorkItem, WorkPlanner


class AttentionKernel(Protocol):
    """A backend, with what it plans for each step."""

    @property
    def name(self) -> str: ...

    def prepare(self, step: Step) -> None: ...

    def prepare_padding(self, tokens: int) -> None:
        """Comes before a launch of nothing but padding, as in a capture."""

    def bind(self, launch: Launch, table: PageTable) -> Attend: ...


class AttentionGroup:
    """Implements group.CacheGroup. `branches` says that drafts may be trees, whose accepted KV has to be gathered."""

    def __init__(self, kv: PagedKV, layers: dict[int, LayerPages], kernel: AttentionKernel, branches: bool) -> None:
        self.kv = kv
        self.layers = layers  # those that share another's KV included
        self.kernel = kernel
        self.commits = branches

    def prepare(self, step: Step) -> None:
        self.kv.write_pages(step.plan)
        self.kernel.prepare(step)
        if self.commits and step.plan.drafts:
            step.commits = True

    def bind(self, launch: Launch) -> dict[int, KVCache]:
        bound = {table: (launch.addresses(table), self.kernel.bind(launch, table)) for table in self.kv.tables}
        return {index: KVCache(keys, values, *bound[table]) for index, (table, keys, values) in self.layers.items()}

    def commit(self, accepted: Accepted) -> None:
        row_slots = accepted.inputs.slots[: len(accepted.paths)]
        for table in self.kv.tables:
            banyan_kernel.gather_paths(self.kv.planes, table.slots, row_slots, accepted.paths)


class WorkListKernel:
    """Implements AttentionKernel with the first of our own backends that supports the variant."""

    def __init__(self, variant: AttentionVariant, spec: CacheSpec, buffer: StepBuffer, limits: Limits) -> None:
        assert spec.attention is not None
        self.backend = choose_backend(variant)
        self.name = self.backend.name
        self.planner = replace(self.backend.planner(variant), causal=spec.attention.causal)
        self._window = spec.retention.size if isinstance(spec.retention, Window) else None
        self._work_list = buffer.add_work_list(self.planner, limits.tokens, limits.rows)
        # Without causality, attention is told that each token is its row's last, and so shows it the whole row.
        self._last_positions = None if spec.attention.causal else buffer.add_section(limits.tokens)

    def prepare(self, step: Step) -> None:
        rows = step.rows
        if self._window is not None:
            schedule = plan_window(self.planner, rows, step.plan.shared, self._window)
        elif step.first_keys is not None:
            schedule = plan_ranges(self.planner, rows.slots, rows.counts, step.first_keys, rows.ends, step.plan.shared)
        else:
            schedule = self.planner.plan(rows.slots, rows.counts, rows.ends, step.plan.shared)
        step.schedules[self._work_list] = schedule
        if self._last_positions is not None:
            step.sections[self._last_positions] = (rows.ends - 1).repeat(rows.counts)

    def prepare_padding(self, tokens: int) -> None:
        """An empty work list needs no planning."""

    def bind(self, launch: Launch, table: PageTable) -> Attend:
        positions = launch.tokens.key_indices
        if self._last_positions is not None:
            positions = launch.inputs.sections[self._last_positions][: len(positions)]
        work = launch.inputs.work_list(self._work_list, positions, table.slots.pages, launch.skips)
        return partial(self.backend.run, work=work)


def plan_ranges(
    planner: WorkPlanner, slots: Ints, counts: Ints, starts: Ints, ends: Ints, shared: list[int]
) -> Schedule:
    """Plans as the planner does, but row i reads only the keys from starts[i] on."""
    own_shared = np.maximum(np.array(shared) - starts, 0).tolist()
    # An expanded row always starts at key 0, so this bypasses an ExpandingPlanner's own `plan`.
    schedule = WorkPlanner.plan(planner, slots, counts, ends - starts, own_shared)
    items = schedule.items
    shift = starts.repeat(counts)[items[:, WorkItem.FIRST_TOKEN]]
    items[:, WorkItem.START] += shift
    items[:, WorkItem.END] += shift
    return schedule


def plan_window(planner: WorkPlanner, rows: Rows, shared: list[int], window: int) -> Schedule:
    """Only a window's keys count as work."""
    starts = rows.ends - rows.counts
    # A shared span is read through one row's page table, so none of its rows may have freed a page.
    is_intact = starts < window
    shared = (is_intact * np.roll(is_intact, 1) * shared).tolist()
    unseen = np.maximum(starts - window, 0) // ALIGNMENT * ALIGNMENT
    schedule = planner.plan(rows.slots, rows.counts, rows.ends - unseen, shared)
    items = schedule.items
    shift = unseen.repeat(rows.counts)[items[:, WorkItem.FIRST_TOKEN]]
    # A row's first item still starts at key 0, for the kernel to clip: with drafts in flight, `starts` may be late.
    items[:, WorkItem.START] += shift * (items[:, WorkItem.START] > 0)
    items[:, WorkItem.END] += shift
    return schedule
