"""Multi-head and grouped-query attention (MHA, GQA) over one layer's KV pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.rope import RopeSpec
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan.settings.config import ParallelConfig
from banyan_kernel.fusion import Accumulator, Normed, Projections, Rope


class KVSource(NamedTuple):
    """An earlier attention block, whose keys and values a later one reads in place of its own."""

    cache_index: int
    module: str


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int | None = None  # a token sees this many tokens, itself included
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # an RMS norm without weights
    k_eq_v: bool = False  # one projection gives both keys and values
    cap: float | None = None  # scores approach it softly
    sinks: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    causal: bool = True
    bidirectional_images: bool = False  # an image's tokens also see its later ones
    relative_bias: bool = False  # scores gain the batch's `attention_bias`
    input_size: int | None = None  # the width of its input, if that is not the hidden size
    kv_source: KVSource | None = None

    def build(self, site: MixerSite) -> Mixer:
        return Attention(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        ranks = sizes.tp_size // sizes.attn_dp_size
        yield Split(self.heads, "attention heads", ranks)
        if ranks % self.kv_heads:  # otherwise several ranks hold the same KV head
            yield Split(self.kv_heads, "KV heads", ranks)

    def held(self, parallel: ParallelContext) -> Self:
        heads = sharding.heads(parallel, self.heads).size
        kv_heads = sharding.heads(parallel, self.kv_heads).size
        return replace(self, heads=heads, kv_heads=kv_heads)

    @property
    def cache(self) -> CacheSpec:
        traits = AttentionTraits(
            self.heads,
            self.scale,
            soft_cap=bool(self.cap),
            sinks=self.sinks,
            bias=self.relative_bias,
            causal=self.causal,
            bidirectional_images=self.bidirectional_images,
        )
        shares = self.kv_source.cache_index if self.kv_source else None
        return kv_cache_spec(self.kv_heads, self.head_dim, traits, self.window, shares)

    @property
    def projections(self) -> Projections:
        if self.kv_source:
            return "q"
        return "qk" if self.k_eq_v else "qkv"


class Attention:
    def __init__(self, spec: AttentionSpec, site: MixerSite) -> None:
        name = site.name
        parameters = site.parameters
        parallel = parameters.parallel
        self.spec = spec
        self.norm_eps = site.norm_eps
        self.cache_index = site.cache_index

        kv_width = sharding.heads(parallel, spec.kv_heads, spec.head_dim)
        q_width = sharding.heads(parallel, spec.heads, 2 * spec.head_dim if spec.gated else spec.head_dim)
        pieces = {f"{name}.{kind}_proj": q_width if kind == "q" else kv_width for kind in spec.projections}
        qkv = parameters.linear(pieces, spec.input_size or site.hidden_size, spec.qkv_bias, f"{name}.qkv_proj")
        attended_width = sharding.heads(parallel, spec.heads, spec.head_dim)
        output = parameters.linear({f"{name}.o_proj": site.hidden_size}, attended_width, spec.output_bias)
        exchange = sharding.around_attention(parallel)
        self.qkv = exchange.entering(qkv)
        self.output = exchange.leaving(output)

        self.q_norm = self.k_norm = None
        if spec.qk_norm:
            self.q_norm = parameters.weight(f"{name}.q_norm", spec.head_dim)
        if spec.qk_norm and not spec.kv_source:
            self.k_norm = parameters.weight(f"{name}.k_norm", spec.head_dim)
        self.sinks = parameters.tensor(f"{name}.sinks", sharding.heads(parallel, spec.heads)) if spec.sinks else None
        self.kv_scales = parameters.kv_scales(spec.kv_source.module if spec.kv_source else name)
        self.cos_sin = parameters.rope_table(spec.rope)

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        queries = self.store(x, batch)
        gates = None
        if self.spec.gated:
            queries, gates = queries
        self.output(self._attend(queries, gates, batch).flatten(1), output)

    def store(self, x: Tensor | Normed, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' keys and values. Returns their queries, stacked on their gates if they have any."""
        cache = batch.kv(self.cache_index)
        rope = Rope(
            cos_sin=self.cos_sin if batch.cos_sin is None else batch.cos_sin,
            positions=batch.positions,
            kv_addresses=cache.addresses,
            keys=cache.keys,
            values=cache.values,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.norm_eps,
            kv_scales=self._scales(cache),
            gated=self.spec.gated,
            v_norm=self.spec.v_norm,
            projections=self.spec.projections,
        )
        return self.project(x, rope)

    def _attend(self, queries: Tensor, gates: Tensor | None, batch: ForwardBatch) -> Tensor:
        spec = self.spec
        cache = batch.kv(self.cache_index)
        attended = cache.attend(
            queries,
            cache.keys,
            cache.values,
            spec.scale,
            spec.window,
            cap=spec.cap,
            sinks=self.sinks,
            bias=batch.attention_bias if spec.relative_bias else None,
            gates=gates,
        )
        scales = self._scales(cache)
        return attended if scales is None else attended.mul_(scales[1])

    def _scales(self, cache: KVCache) -> Tensor | None:
        return self.kv_scales if cache.keys.itemsize == 1 else None

    def project(self, x: Tensor | Normed, rope: Rope) -> Tensor:
        """The QKV matmul and its epilogue. The classes in attention_variants.py override it."""
        return self.qkv(x, rope)
