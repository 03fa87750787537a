"""Makes a model's cache groups, and chooses a kernel for each."""

import logging

from banyan.models.interface import Model
from banyan.protocol.cache_spec import Full, Window
from banyan.runner import flashinfer
from banyan.runner.batch import StepBuffer
from banyan.runner.caches.attention import AttentionGroup, AttentionKernel, WorkListKernel
from banyan.runner.caches.cross import CrossAttentionGroup
from banyan.runner.caches.group import CacheGroup
from banyan.runner.caches.layout import GroupLayout
from banyan.runner.caches.paged_kv import LayerPages, PagedKV, attention_variant
from banyan.runner.caches.pool import DevicePool
from banyan.runner.caches.state import StateGroup
from banyan.runner.limits import Limits
from banyan.runner.slots import SlotTable
from banyan.settings.config import Config
from banyan_kernel.attention.variant import AttentionVariant

logger = logging.getLogger(__name__)


class CacheGroups:
    """The groups, and the pool and tables that they share. Llama has one.

    A group of which this rank holds no layer is left out.
    """

    def __init__(
        self, config: Config, model: Model, pool: DevicePool, slots: SlotTable, buffer: StepBuffer, limits: Limits
    ) -> None:
        self._config = config
        self.pool = pool
        self.buffer = buffer
        self.slots = slots
        self._limits = limits
        layout = pool.layout
        self.pages: dict[int, LayerPages] = {}  # of each attention block
        self.attention: list[AttentionGroup] = []
        for group in layout.full + layout.windows:
            if group.held:
                kv = PagedKV(group, pool, slots)
                self.pages |= kv.layers
                kernel = self._choose_kernel(group, kv)
                self.attention.append(AttentionGroup(kv, self._layers(group), kernel, limits.branches))
                _log_choice(group, kernel.name)
        self.all: list[CacheGroup] = [*self.attention]
        for group in layout.cross:
            self.all.append(CrossAttentionGroup(self._layers(group), self.variant(group), slots, buffer, limits))
        rerun = model.commit if limits.draft_nodes > 1 else None
        self.states = [StateGroup(group, pool, slots, buffer, limits, rerun) for group in layout.states if group.held]
        self.all += self.states

    def variant(self, group: GroupLayout) -> AttentionVariant:
        layout = self.pool.layout
        return attention_variant([layout.caches[index] for index in group.held], layout, self.pool.device)

    def _layers(self, group: GroupLayout) -> dict[int, LayerPages]:
        layers = {}
        for index in group.held:
            shares = self.pool.layout.caches[index].shares
            layers[index] = self.pages[index if shares is None else shares]
        self.pages |= layers
        return layers

    def _choose_kernel(self, group: GroupLayout, kv: PagedKV) -> AttentionKernel:
        variant = self.variant(group)
        if self._config.runner.attention_backend == "flashinfer":
            obstacle = self._flashinfer_obstacle(group, variant)
            if obstacle is None:
                caches = [self.pool.layout.caches[index] for index in group.held]
                return flashinfer.FlashInferKernel(caches, kv, self._limits.rows)
            logger.warning(
                "FlashInfer cannot serve %s, so %d layer(s) take the next backend.", obstacle, len(group.held)
            )
        return WorkListKernel(variant, group.spec, self.buffer, self._limits)

    def _flashinfer_obstacle(self, group: GroupLayout, variant: AttentionVariant) -> str | None:
        """FlashInfer plans from exact lengths on the host, over all the keys of a row."""
        if self._limits.draft_nodes > 1:
            return "speculation"
        if self._config.parallel.attn_dp_size > 1:
            return "data-parallel attention"
        if self.pool.layout.cross or not (group.spec.attention and group.spec.attention.causal):
            return "encoders and cross attention"
        if not isinstance(group.spec.retention, Full):
            return "a window whose pages are freed"
        return flashinfer.obstacle(variant)


def _log_choice(group: GroupLayout, kernel: str) -> None:
    retention = group.spec.retention
    kind = f"a window of {retention.size:,}" if isinstance(retention, Window) else "full attention"
    kv_heads, head_dim = group.spec.tensors[0].shape
    logger.info(
        "%d layer(s) with %s and %d KV head(s) of %d use %s attention.",
        len(group.held),
        kind,
        kv_heads,
        head_dim,
        kernel,
    )
