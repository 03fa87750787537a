"""Multi-head latent attention (MLA). The cache has one row a token, for all heads: a latent, then a rotated key.

A head's keys and values are linear in the latent, so its query is carried into the latent's space and its result back
out. For a long chunk that costs more arithmetic than expanding the cached rows, and a backend may do that instead.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import Shard
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.interface import Mixer, MixerSite
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan_kernel.fusion import Accumulator, Normed
from banyan_kernel.mla import Expansion, LatentNorms, Rotation, absorb_queries, store_latents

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
        expanded_dims = (self.head_dim, self.latent.value_dim)
        traits = AttentionTraits(self.heads, self.scale, latent_dim=self.latent.rank, expanded_dims=expanded_dims)
        return kv_cache_spec(1, self.latent.rank + self.rope.head_dim, traits, self.window)


class Mla:
    def __init__(self, spec: MlaSpec, site: MixerSite) -> None:
        name = site.name
        parameters = site.parameters
        self.cache_index = site.cache_index
        self.spec = spec.held(parameters.parallel)
        rank = spec.latent.rank
        query_rank = spec.latent.query_rank
        rotary = spec.rope.head_dim
        heads = partial(sharding.heads, parameters.parallel, spec.heads)
        exchange = sharding.around_attention(parameters.parallel)

        query = {f"{name}.q_a_proj": Shard.of(query_rank)} if query_rank else {f"{name}.q_proj": heads(spec.head_dim)}
        pieces = query | {f"{name}.kv_a_proj_with_mqa": rank + rotary}
        self.down = exchange.entering(parameters.linear(pieces, site.hidden_size, spec.qkv_bias))
        latent_norm = parameters.weight(f"{name}.kv_a_layernorm", rank)
        query_norm = None
        self.query_up = None
        if query_rank:
            query_norm = parameters.weight(f"{name}.q_a_layernorm", query_rank)
            self.query_up = parameters.linear({f"{name}.q_b_proj": heads(spec.head_dim)}, query_rank)
        self.norms = LatentNorms(latent_norm, query_norm, NORM_EPS)

        self.plain_dim = spec.head_dim - rotary  # of a head's query and key: the part that does not rotate
        kv_up = parameters.weight(f"{name}.kv_b_proj", heads(self.plain_dim + spec.latent.value_dim), rank)
        self.kv_up = kv_up.unflatten(0, (self.spec.heads, -1))
        output = parameters.linear({f"{name}.o_proj": site.hidden_size}, heads(spec.latent.value_dim), spec.output_bias)
        self.output = exchange.leaving(output)
        self.cos_sin = parameters.rope_table(spec.rope)

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        spec = self.spec
        queries = self.store(x, batch)
        if self.query_up is not None:
            queries = self.query_up(queries)
        queries = queries.unflatten(1, (spec.heads, -1))
        expansion = Expansion(queries[..., : self.plain_dim], self.kv_up)
        absorbed = absorb_queries(queries, expansion.to_keys, self._rotation(batch))

        cache = batch.kv(self.cache_index)
        latents = cache.keys[..., : spec.latent.rank]
        attended = cache.attend(absorbed, cache.keys, latents, spec.scale, spec.window, expansion=expansion)
        self.output(attended.flatten(1), output)

    def store(self, x: Tensor | Normed, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' rows in the cache. Returns their queries, or the queries' own latent if they have one."""
        cache = batch.kv(self.cache_index)
        return store_latents(self.down(x), self.norms, self._rotation(batch), cache.addresses, cache.keys)

    def _rotation(self, batch: ForwardBatch) -> Rotation:
        return Rotation(self.cos_sin, batch.positions, self.spec.latent.interleaved)
