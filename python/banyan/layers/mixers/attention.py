"""The attention block: grouped-query attention over one layer's KV pages."""

from dataclasses import dataclass, replace

from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.layers.parameters import Parameters
from banyan.layers.rope import RopeSpec
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan_kernel.fusion import Normed, Residual, Rope


@dataclass(frozen=True)
class LatentSpec:
    rank: int
    query_rank: int | None
    value_dim: int
    interleaved: bool  # adjacent elements turn together


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int | None  # a token sees this many tokens, itself included
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    cap: float | None = None  # scores approach it softly
    sinks: bool = False
    latent: LatentSpec | None = None
    gated: bool = False  # each head's query is followed by a gate for its output

    @property
    def cache(self) -> CacheSpec:
        traits = AttentionTraits(self.heads, self.scale, soft_cap=bool(self.cap), sinks=self.sinks)
        if self.latent is None:
            return kv_cache_spec(self.kv_heads, self.head_dim, traits, self.window)
        traits = replace(traits, latent_dim=self.latent.rank)
        return kv_cache_spec(1, self.latent.rank + self.rope.head_dim, traits, self.window)

    def held(self, parallel: ParallelContext) -> "AttentionSpec":
        """With only a rank's own heads."""
        heads, kv_heads = (sharding.heads(parallel, count).size for count in (self.heads, self.kv_heads))
        return replace(self, heads=heads, kv_heads=kv_heads)


class Attention:
    def __init__(
        self, spec: AttentionSpec, hidden_size: int, name: str, parameters: Parameters, norm_eps: float, inputs: int = 0
    ) -> None:
        """`inputs` is the width of its input, if that is not `hidden_size`."""
        parallel, around = parameters.parallel, sharding.around_attention(parameters.parallel)
        q_width, kv_width = (sharding.heads(parallel, count, spec.head_dim) for count in (spec.heads, spec.kv_heads))
        queries = sharding.heads(parallel, spec.heads, spec.head_dim * (1 + spec.gated))
        pieces = {f"{name}.q_proj": queries, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.spec, self.norm_eps = spec, norm_eps
        self.qkv = around.entering(parameters.linear(pieces, inputs or hidden_size, spec.qkv_bias, f"{name}.qkv_proj"))
        self.output = around.leaving(parameters.linear({f"{name}.o_proj": hidden_size}, q_width, spec.output_bias))
        self.q_norm = parameters.weight(f"{name}.q_norm", spec.head_dim) if spec.qk_norm else None
        self.k_norm = parameters.weight(f"{name}.k_norm", spec.head_dim) if spec.qk_norm else None
        self.sinks = parameters.tensor(f"{name}.sinks", sharding.heads(parallel, spec.heads)) if spec.sinks else None
        self.kv_scales = parameters.kv_scales(name)
        self.cos_sin = parameters.rope_table(spec.rope)

    def store(self, x: Tensor | Normed, batch: ForwardBatch, index: int) -> Tensor:
        """Stores the tokens' keys and values in the batch's cache of that index, and returns their queries."""
        return self.qkv(x, self._rope(batch, batch.kv(index)))

    def attend(self, queries: Tensor, batch: ForwardBatch, index: int, stream: Residual) -> None:
        """Adds the block's output to the stream."""
        self.output(self._attended(queries, batch.kv(index)).flatten(1), stream)

    def _rope(self, batch: ForwardBatch, cache: KVCache) -> Rope:
        norms = self.q_norm, self.k_norm, self.norm_eps
        cos_sin = self.cos_sin if batch.cos_sin is None else batch.cos_sin
        scales = self._scales(cache.keys)
        return Rope(cos_sin, batch.positions, cache.addresses, cache.keys, cache.values, *norms, scales)

    def _attended(self, queries: Tensor, cache: KVCache) -> Tensor:
        spec, scales = self.spec, self._scales(cache.keys)
        attended = cache.attend(
            queries, cache.keys, cache.values, spec.scale, spec.window, cap=spec.cap, sinks=self.sinks
        )
        return attended if scales is None else attended.mul_(scales[1])

    def _scales(self, keys: Tensor) -> Tensor | None:
        return self.kv_scales if keys.itemsize == 1 else None
