"""Sorts a model's caches into groups, and lays all the groups out in pages of one size.

A *plane* is one tensor of one layer for one page of tokens, such as layer 3's keys. The pool is [lanes, pages, width]
bytes, and full attention fixes its shape: its planes fill the lanes, so that a page of the pool is a page of its KV.
For Llama, a lane is simply one layer's keys or values.

The other groups fit into such pages. An entry of a window group takes a page for each few of its layers, and has a
page table for each such *part*. A recurrent state is one flat array, cut across as many pages as it needs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from banyan.protocol.cache_spec import CacheSpec, Encoder, Full, Snapshot, TensorSpec, Window
from banyan.protocol.plan import STATE_ENTRIES
from banyan.protocol.sizes import cdiv, round_up

STATE_ALIGNMENT = 16  # bytes


class CacheDtypes(NamedTuple):
    kv: torch.dtype
    model: torch.dtype
    state: torch.dtype
    float32: torch.dtype = torch.float32

    def of(self, tensor: TensorSpec) -> torch.dtype:
        return self._asdict()[tensor.dtype]


@dataclass(slots=True)
class Bank:
    """A tensor of the pool. Only the first is shared: others hold full groups whose planes do not fit its lanes."""

    lanes: int
    width: int  # bytes


@dataclass(slots=True)
class GroupLayout:
    """Caches that have one shape and one retention, and that one kernel serves."""

    spec: CacheSpec
    owners: list[int] = field(default_factory=list)  # the caches of the whole model that store tensors
    held: list[int] = field(default_factory=list)  # this rank's caches, those that share another's included
    number: int = 0  # of its allocator in the scheduler. All full groups go by the pages of number 0.
    pages_per_entry: int = 1
    bank: int = 0
    lanes: range = range(0)

    @property
    def window_size(self) -> int:
        assert isinstance(self.spec.retention, Window)
        return self.spec.retention.size

    @property
    def held_owners(self) -> list[int]:
        return [index for index in self.owners if index in self.held]


class CacheLayout:
    """The groups' order and `pages_per_entry` follow from the whole model, so they agree on all ranks."""

    def __init__(
        self,
        caches: Sequence[CacheSpec],
        held: range,
        draft_cache: CacheSpec | None,
        dtypes: CacheDtypes,
        page_size: int,
        longest_window: int,
    ) -> None:
        """A window of `longest_window` tokens or more keeps all its pages, and attention masks the old ones."""
        self.caches = caches
        self.dtypes = dtypes
        self.page_size = page_size
        if draft_cache is not None and all(isinstance(cache.retention, Window) for cache in caches):
            longest_window = 0  # the draft head needs full pages, and only layers that fill them justify their size
        groups = _sort_into_groups(caches, held, longest_window)
        self.full = [group for group in groups if isinstance(group.spec.retention, Full)]
        self.windows = [group for group in groups if isinstance(group.spec.retention, Window)]
        self.states = [group for group in groups if isinstance(group.spec.retention, Snapshot)]
        self.cross = [group for group in groups if isinstance(group.spec.retention, Encoder)]
        self.draft = None
        if draft_cache is not None:
            self.draft = GroupLayout(replace(draft_cache, retention=Full()), owners=[0], held=[0])
        self.banks = [Bank(lanes=0, width=self._lane_width())]
        self._place_groups()

    @property
    def page_bytes(self) -> int:
        return sum(bank.lanes * bank.width for bank in self.banks)

    @property
    def num_page_tables(self) -> int:
        return len(self._all_full()) + sum(group.pages_per_entry for group in self.windows)

    @property
    def state_columns(self) -> list[int]:
        """The width of each recurrent group's page lists, in the slot table."""
        return [STATE_ENTRIES * group.pages_per_entry for group in self.states]

    def plane_bytes(self, group: GroupLayout) -> int:
        return math.prod(group.spec.tensors[0].shape) * self.page_size * self.dtypes.kv.itemsize

    def planes_per_lane(self, group: GroupLayout) -> int:
        return self.banks[group.bank].width // self.plane_bytes(group)

    def state_tensor_bytes(self, tensor: TensorSpec) -> int:
        return round_up(math.prod(tensor.shape) * self.dtypes.of(tensor).itemsize, STATE_ALIGNMENT)

    def _all_full(self) -> list[GroupLayout]:
        return [*self.full, self.draft] if self.draft else self.full

    def _lane_width(self) -> int:
        """A whole number of planes of the first full group, and of each window group."""
        widths = [self.plane_bytes(group) for group in self.full[:1] + self.windows]
        return math.lcm(*widths, STATE_ALIGNMENT) if self.states else math.lcm(*widths)

    def _place_groups(self) -> None:
        shared = self.banks[0]
        whole_lanes = 0  # what the shared bank would have if this rank held every layer
        for group in self._all_full():
            if shared.width % self.plane_bytes(group):
                group.bank = len(self.banks)
                self.banks.append(Bank(lanes=0, width=self.plane_bytes(group)))
            else:
                whole_lanes += self._lanes_for(group, len(group.owners))
            bank = self.banks[group.bank]
            group.lanes = range(bank.lanes, bank.lanes + self._lanes_for(group, len(group.held_owners)))
            bank.lanes = group.lanes.stop

        if not self.full:
            first = (self.windows + self.states)[0]
            whole_lanes = self._lanes_for(first, len(first.owners))
        whole_lanes = max([whole_lanes, *(self._lanes_for(group, layers=1) for group in self.windows)])
        for number, group in enumerate(self.windows + self.states, 1):
            group.number = number
            shared.lanes = max(shared.lanes, self._split_into_pages(group, whole_lanes))
        for group in self.windows + self.states:
            group.lanes = range(shared.lanes)

    def _split_into_pages(self, group: GroupLayout, whole_lanes: int) -> int:
        """Sets how many pages an entry takes. Returns the lanes that this rank's layers then need."""
        held_layers = len(group.held_owners)
        if isinstance(group.spec.retention, Snapshot):
            group.pages_per_entry = cdiv(self._lanes_for(group, len(group.owners)), whole_lanes)
            return cdiv(self._lanes_for(group, held_layers), group.pages_per_entry)
        layers_per_page = whole_lanes * self.planes_per_lane(group) // len(group.spec.tensors)
        group.pages_per_entry = cdiv(len(group.owners), layers_per_page)
        return self._lanes_for(group, cdiv(held_layers, group.pages_per_entry))

    def _lanes_for(self, group: GroupLayout, layers: int) -> int:
        if isinstance(group.spec.retention, Snapshot):
            layer_bytes = sum(map(self.state_tensor_bytes, group.spec.tensors))
        else:
            layer_bytes = len(group.spec.tensors) * self.plane_bytes(group)
        return cdiv(layers * layer_bytes, self.banks[group.bank].width)


def _sort_into_groups(caches: Sequence[CacheSpec], held: range, longest_window: int) -> list[GroupLayout]:
    groups: dict[CacheSpec, GroupLayout] = {}
    for index, cache in enumerate(caches):
        kind = _kind(cache, longest_window)
        group = groups.setdefault(kind, GroupLayout(kind))
        if cache.shares is None:
            group.owners.append(index)
        if index in held:
            group.held.append(index)
    return list(groups.values())


def _kind(cache: CacheSpec, longest_window: int) -> CacheSpec:
    """The spec without what may differ within a group."""
    retention = cache.retention
    if isinstance(retention, Window) and retention.size >= longest_window:
        retention = Full()
    attention = cache.attention and replace(
        cache.attention, scale=1.0, soft_cap=False, sinks=False, bias=False, bidirectional_images=False
    )
    return replace(cache, retention=retention, attention=attention, shares=None)
