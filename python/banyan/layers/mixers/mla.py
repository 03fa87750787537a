"""Multi-head latent attention (MLA). The cache has one row a token, for all heads: a latent, then a rotated key.

A head's keys and values are linear in the latent, so its query is carried into the latent's space and its result back
out. Prefill does the same, which spares expanding the cached rows and costs more arithmetic.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import Shard
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.interface import Mixer, MixerSite
from banyan.layers.norm import Norm
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan_kernel import Normed, Residual, norm
from banyan_kernel.fusion import Accumulator
from banyan_kernel.weights import narrowed

NORM_EPS = 1e-6  # the reference models' inner norms take no eps from config.json


@dataclass(frozen=True)
class LatentSpec:
    rank: int
    query_rank: int | None
    value_dim: int
    interleaved: bool  # adjacent elements turn together


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AttentionSpec):
    latent: LatentSpec

    def build(self, site: MixerSite) -> Mixer:
        return Mla(self, site)

    @property
    def cache(self) -> CacheSpec:
        traits = AttentionTraits(self.heads, self.scale, latent_dim=self.latent.rank)
        return kv_cache_spec(1, self.latent.rank + self.rope.head_dim, traits, self.window)


class Mla:
    def __init__(self, spec: MlaSpec, site: MixerSite) -> None:
        name = site.name
        hidden_size = site.hidden_size
        parameters = site.parameters
        self.cache_index = site.cache_index
        self.spec, self.latent = spec.held(parameters.parallel), spec.latent
        rank, query_rank, rotary = spec.latent.rank, spec.latent.query_rank, spec.rope.head_dim
        heads = partial(sharding.heads, parameters.parallel, spec.heads)
        around = sharding.around_attention(parameters.parallel)
        query = {f"{name}.q_a_proj": Shard.of(query_rank)} if query_rank else {f"{name}.q_proj": heads(spec.head_dim)}
        self.widths = [*(shard.size for shard in query.values()), rank, rotary]
        pieces = query | {f"{name}.kv_a_proj_with_mqa": rank + rotary}
        self.first = around.entering(parameters.linear(pieces, hidden_size, spec.qkv_bias))
        self.latent_norm = Norm(parameters.weight(f"{name}.kv_a_layernorm", rank), NORM_EPS)
        if query_rank:
            self.query_norm = Norm(parameters.weight(f"{name}.q_a_layernorm", query_rank), NORM_EPS)
            self.query = parameters.linear({f"{name}.q_b_proj": heads(spec.head_dim)}, query_rank)
        widths = [spec.head_dim - rotary, spec.latent.value_dim]
        expansion = parameters.weight(f"{name}.kv_b_proj", heads(sum(widths)), rank)
        self.to_keys, self.to_values = expansion.unflatten(0, (self.spec.heads, -1)).split(widths, 1)
        output = parameters.linear({f"{name}.o_proj": hidden_size}, heads(widths[1]), spec.output_bias)
        self.output = around.leaving(output)
        self.cos_sin = parameters.rope_table(spec.rope)

    def store(self, x: Tensor | Normed, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' rows in the cache, and returns their queries against such rows."""
        q, latent, key = self.first(x).split(self.widths, 1)
        if self.latent.query_rank:
            q = self.query(self.query_norm(Residual(q.contiguous())))
        still, turning = q.unflatten(1, (self.spec.heads, -1)).tensor_split([-key.shape[1]], 2)
        turned = self._rotate(torch.cat([turning, key[:, None]], 1), batch.positions)
        row = torch.cat([norm(self.latent_norm(Residual(latent.contiguous()))), turned[:, -1]], 1)
        cache = batch.kv(self.cache_index)
        cache.keys.view(-1, row.shape[1])[cache.addresses] = narrowed(row, cache.keys.dtype)
        return torch.cat([(still.transpose(0, 1) @ self.to_keys).transpose(0, 1), turned[:, :-1]], 2).contiguous()

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        queries = self.store(x, batch)
        cache = batch.kv(self.cache_index)
        latents = cache.keys[..., : self.latent.rank]
        attended = cache.attend(queries, cache.keys, latents, self.spec.scale, self.spec.window)
        self.output((attended.transpose(0, 1) @ self.to_values.mT).transpose(0, 1).flatten(1).contiguous(), output)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.cos_sin.index_select(0, positions)[:, None].chunk(2, 2)
        low, high = (x[..., 0::2], x[..., 1::2]) if self.latent.interleaved else x.chunk(2, 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(x.dtype)
