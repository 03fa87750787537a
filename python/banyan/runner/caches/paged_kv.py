"""Where the layers of an attention group keep their KV, and which kernel reads it."""

from typing import NamedTuple

import torch
from torch import Tensor

from banyan.protocol.cache_spec import CacheSpec, Window
from banyan.protocol.plan import StepPlan
from banyan.protocol.sizes import cdiv
from banyan.runner.caches.layout import CacheLayout, GroupLayout
from banyan.runner.caches.pool import DevicePool
from banyan.runner.slots import PageTable, SlotTable
from banyan_kernel.attention.backends import choose_backend
from banyan_kernel.attention.variant import AttentionVariant


class LayerPages(NamedTuple):
    table: PageTable
    keys: Tensor
    values: Tensor


class PagedKV:
    """Has a page table for each part of its layers. A full group has one part."""

    def __init__(self, group: GroupLayout, pool: DevicePool, slots: SlotTable) -> None:
        self.planes = pool.planes(group)
        self._group = group
        self._blank_page = pool.blank_page
        lanes, self._planes_per_lane = self.planes.shape[:2]
        planes_per_layer = len(group.spec.tensors)
        layers_per_part = lanes * self._planes_per_lane // planes_per_layer
        owners = group.held_owners
        self.tables = [slots.add_page_table() for _ in range(cdiv(len(owners), layers_per_part))]
        self.layers: dict[int, LayerPages] = {}  # by index among the model's caches
        for number, index in enumerate(owners):
            part, layer = divmod(number, layers_per_part)
            first_plane = layer * planes_per_layer
            last_plane = first_plane + planes_per_layer - 1
            self.layers[index] = LayerPages(self.tables[part], self._plane(first_plane), self._plane(last_plane))

    def write_pages(self, plan: StepPlan) -> None:
        for write in plan.page_writes:
            if write.group != self._group.number:
                continue
            for part, table in enumerate(self.tables):
                pages = write.pages[part :: self._group.pages_per_entry]
                indices = [(page or self._blank_page) * self._planes_per_lane for page in pages]
                table.column.write(write.slot, indices, write.index)

    def _plane(self, number: int) -> Tensor:
        lane, within = divmod(number, self._planes_per_lane)
        return self.planes[lane, within]


def attention_variant(caches: list[CacheSpec], layout: CacheLayout, device: torch.device) -> AttentionVariant:
    """What one kernel must support to serve all these caches, which are of one group."""
    traits = [cache.attention for cache in caches if cache.attention]
    kv_heads, head_dim = caches[0].tensors[0].shape
    return AttentionVariant(
        device=device,
        dtype=layout.dtypes.model,
        kv_dtype=layout.dtypes.kv,
        heads=traits[0].heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        page_size=layout.page_size,
        latent_dim=traits[0].latent_dim,
        expanded_dims=traits[0].expanded_dims,
        window=any(isinstance(cache.retention, Window) for cache in caches),
        soft_cap=any(each.soft_cap for each in traits),
        sinks=any(each.sinks for each in traits),
        bias=any(each.bias for each in traits),
    )


def attention_workspace_bytes(layout: CacheLayout, device: torch.device) -> int:
    """What the attention kernels keep beside the pool. Layers with the same heads share it."""
    variants = {attention_variant([cache], layout, device) for cache in layout.caches if cache.attention}
    return sum(choose_backend(variant).workspace_bytes(variant) for variant in variants)
