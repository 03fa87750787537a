"""The KV that a draft head attends over: pages of its own, or those of the model's layers."""

from dataclasses import replace
from typing import NamedTuple

from banyan.protocol.cache_spec import CacheSpec, Window
from banyan.protocol.plan import StepPlan
from banyan.runner.batch import Inputs, Rows
from banyan.runner.caches.attention import plan_window
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.caches.paged_kv import LayerPages, PagedKV, attention_variant
from banyan.speculative.eagle import DraftKV
from banyan_kernel.attention.backends import AttentionBackend, choose_backend
from banyan_kernel.attention.worklist import Schedule, WorkList, WorkPlanner


class _Kernel(NamedTuple):
    """What the head's blocks of one kind share."""

    number: int  # of its work list
    backend: AttentionBackend
    planner: WorkPlanner
    window: int | None


class DraftAttention:
    def __init__(self, caches: list[CacheSpec], groups: CacheGroups) -> None:
        """`caches` are the head's."""
        layout = groups.pool.layout
        self.own = PagedKV(layout.draft, groups.pool, groups.slots) if layout.draft else None
        self.slots = self.own.tables[0].slots if self.own else groups.slots.device
        self._kernels: dict[CacheSpec, _Kernel] = {}
        self._blocks: list[tuple[_Kernel, LayerPages]] = []
        for cache in caches:
            kind = replace(cache, shares=None)
            if kind not in self._kernels:
                variant = attention_variant([kind], layout, groups.pool.device)
                backend = choose_backend(variant)
                window = kind.retention.size if isinstance(kind.retention, Window) else None
                self._kernels[kind] = _Kernel(len(self._kernels), backend, backend.planner(variant), window)
            self._blocks.append((self._kernels[kind], self._pages_of(cache, groups)))

    @property
    def kv(self) -> list[DraftKV]:
        return [DraftKV(pages.keys, pages.values, kernel.backend) for kernel, pages in self._blocks]

    @property
    def planners(self) -> list[WorkPlanner]:
        """In the order of their work lists."""
        return [kernel.planner for kernel in self._kernels.values()]

    def write_pages(self, plan: StepPlan) -> None:
        if self.own:
            self.own.write_pages(plan)

    def plan(self, rows: Rows, shared: list[int]) -> dict[int, Schedule]:
        """No span is shared under a window: only the device knows the rows' lengths, and so which have freed a page."""
        schedules = {}
        for number, _, planner, window in self._kernels.values():
            if window is None:
                schedules[number] = planner.plan(rows.slots, rows.counts, rows.ends, shared)
            else:
                schedules[number] = plan_window(planner, rows, [0] * len(shared), window)
        return schedules

    def work_lists(self, inputs: Inputs) -> list[WorkList]:
        """One for each of the head's caches. The drafter puts in the positions."""
        return [
            inputs.work_list(kernel.number, inputs.offsets, pages.table.slots.pages) for kernel, pages in self._blocks
        ]

    def _pages_of(self, cache: CacheSpec, groups: CacheGroups) -> LayerPages:
        if cache.shares is not None:
            return groups.pages[cache.shares]
        assert self.own is not None
        return self.own.layers[0]
