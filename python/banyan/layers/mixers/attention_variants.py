"""Grouped-query attention that does more between its projection and its scores than the rope epilogue can."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.mixers.attention import Attention, AttentionSpec
from banyan.layers.mixers.interface import Mixer, MixerSite
from banyan_kernel import Normed, Rope, rope_and_store
from banyan_kernel.prologue import evaluate


@dataclass(frozen=True, kw_only=True)
class QueryScalingSpec(AttentionSpec):
    """Ministral 3's: queries grow with the logarithm of their position, in steps of the trained context."""

    beta: float
    trained_context: int

    def build(self, site: MixerSite) -> Mixer:
        if site.parameters.context_length <= self.trained_context:  # every scale is 1
            return Attention(self, site)
        return QueryScalingAttention(self, site)


class QueryScalingAttention(Attention):
    def __init__(self, spec: QueryScalingSpec, site: MixerSite) -> None:
        super().__init__(spec, site)
        steps = torch.arange(site.parameters.context_length) // spec.trained_context
        self._query_scales = (1 + spec.beta * steps.log1p()).view(-1, 1, 1).to(site.parameters.device)

    def project(self, x: Tensor | Normed, rope: Rope) -> Tensor:
        return self.qkv(x, rope).mul_(self._query_scales.index_select(0, rope.positions))


@dataclass(frozen=True)
class WideQkNormSpec(AttentionSpec):
    """MiniMax M2's: one RMS norm spans all the query heads, and one all the key heads."""

    def build(self, site: MixerSite) -> Mixer:
        return WideQkNormAttention(self, site)


class WideQkNormAttention(Attention):
    def __init__(self, spec: WideQkNormSpec, site: MixerSite) -> None:
        super().__init__(spec, site)
        parameters = site.parameters
        self._ranks = parameters.parallel.attention
        self._norm_weights = [
            parameters.weight(f"{site.name}.{kind}_norm", sharding.heads(parameters.parallel, heads, spec.head_dim))
            for kind, heads in (("q", spec.heads), ("k", spec.kv_heads))
        ]

    def project(self, x: Tensor | Normed, rope: Rope) -> Tensor:
        product = self.qkv(x)
        q_width, k_width = map(len, self._norm_weights)
        q, k, _ = product.split([q_width, k_width, k_width], 1)
        # Ranks have equal shards, so the mean of their means is the whole one, even where several hold one KV head.
        own_means = torch.stack([part.float().square().mean(1, keepdim=True) for part in (q, k)])
        factors = (self._ranks.sum(own_means) / self._ranks.size + self.norm_eps).rsqrt_()
        for part, factor, weight in zip((q, k), factors, self._norm_weights):
            part.mul_(factor).mul_(weight)
        return rope_and_store(product, rope)


@dataclass(frozen=True)
class SeparateGateSpec(AttentionSpec):
    """Muse Glimmer's: the output gate is a module of its own, and the QK norms have no weights."""

    gated: bool = True

    def build(self, site: MixerSite) -> Mixer:
        return SeparateGateAttention(self, site)


class SeparateGateAttention(Attention):
    def __init__(self, spec: SeparateGateSpec, site: MixerSite) -> None:
        super().__init__(replace(spec, gated=False), site)  # its q_proj holds no gates
        parameters = site.parameters
        self.spec = spec
        self.q_norm = self.k_norm = torch.ones(spec.head_dim, dtype=parameters.dtype, device=parameters.device)
        width = sharding.heads(parameters.parallel, spec.heads, spec.head_dim)
        gate = parameters.linear({f"{site.name}.gate_proj": width}, site.hidden_size)
        self._gate = sharding.around_attention(parameters.parallel).entering(gate)

    def project(self, x: Tensor | Normed, rope: Rope) -> Tensor:
        normed = evaluate(x)
        queries = self.qkv(normed, replace(rope, gated=False))
        return torch.stack([queries, self._gate(normed).sigmoid_().view_as(queries)])
