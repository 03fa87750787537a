"""The cache group of cross attention, which has no pages of its own.

Its KV lies in the pages of self-attention layers, at the slot's positions before the text. The two kinds of attention
read one page table, and differ in their work lists.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from banyan.layers.forward_batch import KVCache
from banyan.protocol.capacity import ENCODER_KV_UNIT
from banyan.protocol.plan import CrossAttentionRange
from banyan.runner.batch import Rows, StepBuffer
from banyan.runner.caches.attention import plan_ranges
from banyan.runner.caches.group import Accepted
from banyan.runner.caches.paged_kv import LayerPages
from banyan.runner.limits import Limits
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel.attention.backends import choose_backend
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import ALIGNMENT, Ints

assert ENCODER_KV_UNIT % ALIGNMENT == 0
NEVER = (1 << 31) - 1
# Every token needs a work item. So one that sees nothing reads a key, and its result is dropped.
BLIND = CrossAttentionRange(first=NEVER, start=0, stop=1)


class CrossAttentionGroup:
    """Implements group.CacheGroup."""

    commits = False

    def __init__(
        self,
        layers: dict[int, LayerPages],
        variant: AttentionVariant,
        slots: SlotTable,
        buffer: StepBuffer,
        limits: Limits,
    ) -> None:
        self.backend = choose_backend(variant)
        self._layers = layers
        self._planner = replace(self.backend.planner(variant), causal=False)
        # Each token may see a range of its own.
        self._work_list = buffer.add_work_list(self._planner, limits.tokens, rows=limits.tokens)
        self._first_seeing = slots.add_column(1)  # the first position that sees anything
        self._ranges: list[tuple[CrossAttentionRange, ...]] = [()] * limits.rows
        self._last_ranges = np.tile(np.array(BLIND), (limits.rows, 1))  # all that a decoding row needs

    def prepare(self, step: Step) -> None:
        for admission in step.plan.admitted:
            ranges = admission.encoder_kv.ranges if admission.encoder_kv else ()
            self._ranges[admission.slot] = ranges
            self._last_ranges[admission.slot] = ranges[-1] if ranges else BLIND
            self._first_seeing.write(admission.slot, [ranges[0].first if ranges else NEVER])

        rows = step.rows
        slots, counts, shared = rows.slots, rows.counts, np.array(step.plan.shared)
        firsts, starts, stops = self._last_ranges[slots].T
        if ((rows.ends - counts < firsts) & (firsts < NEVER)).any():
            slots, counts, starts, stops, shared = self._split_by_range(rows, step.plan.shared)
        # Rows have keys in common only where their ranges begin together, and each keeps a key of its own.
        shared = np.minimum(shared, np.minimum(stops, np.roll(stops, 1)) - 1)
        shared *= starts == np.roll(starts, 1)
        step.schedules[self._work_list] = plan_ranges(self._planner, slots, counts, starts, stops, shared.tolist())

    def bind(self, launch: Launch) -> dict[int, KVCache]:
        positions = launch.tokens.key_indices
        sees = positions >= self._first_seeing.device.index_select(0, launch.inputs.token_slots)[:, 0]
        caches = {}
        for index, (table, keys, values) in self._layers.items():
            work = launch.inputs.work_list(self._work_list, positions, table.slots.pages)
            caches[index] = KVCache(keys, values, launch.addresses(table), partial(self.backend.run, work=work), sees)
        return caches

    def commit(self, accepted: Accepted) -> None:
        """Drafts write no encoder KV."""

    def _split_by_range(self, rows: Rows, shared: list[int]) -> Ints:
        """The columns of rows that each see one range. Ranges change only in prompts, where lengths are exact."""
        pieces = []
        for slot, count, end, common in zip(rows.slots.tolist(), rows.counts.tolist(), rows.ends.tolist(), shared):
            ranges = [BLIND._replace(first=0), *self._ranges[slot]]
            next_firsts = [each.first for each in ranges[1:]] + [end]
            for seen, next_first in zip(ranges, next_firsts):
                tokens = min(next_first, end) - max(seen.first, end - count)
                if tokens > 0:
                    pieces.append((slot, tokens, seen.start, seen.stop, common))
                    common = 0
        return np.array(pieces).T
