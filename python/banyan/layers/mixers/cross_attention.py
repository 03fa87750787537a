"""Cross attention, from a text to what precedes it in its slot: an encoder's input, or images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.norm import Norm
from banyan.protocol.cache_spec import CacheSpec, Encoder
from banyan.settings.config import ParallelConfig
from banyan_kernel.fusion import Accumulator, Deferred, Normed
from banyan_kernel.weights import narrowed


@dataclass(frozen=True)
class CrossAttentionSpec(MixerSpec):
    """Its KV lies in the pages of a self-attention block, at the positions before the text."""

    attention: AttentionSpec
    shares: int  # the cache index of that block

    def build(self, site: MixerSite) -> Mixer:
        return CrossAttention(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        """The compatibility table keeps it on one rank."""
        return iter(())

    @property
    def cache(self) -> CacheSpec:
        return replace(self.attention.cache, retention=Encoder(), shares=self.shares)


class CrossAttention:
    def __init__(self, spec: CrossAttentionSpec, site: MixerSite) -> None:
        name = site.name
        parameters = site.parameters
        self._spec = attention = spec.attention
        self._cache_index = site.cache_index
        self._shares = spec.shares

        q_width = attention.heads * attention.head_dim
        kv_width = attention.kv_heads * attention.head_dim
        kv_pieces = {f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self._query = parameters.linear({f"{name}.q_proj": q_width}, site.hidden_size, attention.qkv_bias)
        self._key_value = parameters.linear(kv_pieces, site.hidden_size, attention.qkv_bias)
        self._output = parameters.linear({f"{name}.o_proj": site.hidden_size}, q_width, attention.output_bias)
        self._q_norm = self._k_norm = None
        if attention.qk_norm:
            self._q_norm = Norm.allocate(parameters, f"{name}.q_norm", attention.head_dim, site.norm_eps)
            self._k_norm = Norm.allocate(parameters, f"{name}.k_norm", attention.head_dim, site.norm_eps)

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        """Its output means nothing for a token that sees nothing."""
        cache = batch.kv(self._cache_index)
        queries = self._query(x).unflatten(1, (self._spec.heads, -1))
        if self._q_norm:
            queries = self._q_norm.apply(queries)
        attended = cache.attend(queries, cache.keys, cache.values, self._spec.scale, None)
        self._output(attended.flatten(1), output)

    def store_encoded(self, vectors: Tensor, batch: ForwardBatch) -> None:
        """Stores the keys and values of an encoder's output."""
        keys, values = self._key_value(vectors).view(len(vectors), 2, -1, self._spec.head_dim).unbind(1)
        if self._k_norm:
            keys = self._k_norm.apply(keys)
        cache = batch.kv(self._shares)
        page_size = cache.keys.shape[2]
        page = cache.addresses // page_size
        offset = cache.addresses % page_size
        cache.keys[page, :, offset] = narrowed(keys, cache.keys.dtype)
        cache.values[page, :, offset] = narrowed(values, cache.values.dtype)


@dataclass(frozen=True)
class ImageGateSpec(MixerSpec):
    """Scales another mixer's output by a learned tanh, and drops it for the tokens that see no image."""

    inner: MixerSpec
    cross_cache_index: int  # the cache that says which tokens see one

    def build(self, site: MixerSite) -> Mixer:
        gate = site.parameters.tensor(f"{site.name}.tanh_gate", 1)
        return ImageGate(self.inner.build(site), gate, self.cross_cache_index)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        return self.inner.splits(sizes)

    @property
    def cache(self) -> CacheSpec | None:
        return self.inner.cache

    @property
    def activation_width(self) -> int:
        return self.inner.activation_width


@dataclass(frozen=True)
class ImageGate:
    inner: Mixer
    gate: Tensor
    cross_cache_index: int

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        ungated = Deferred()
        self.inner(x, batch, ungated)
        sees = batch.kv(self.cross_cache_index).sees
        assert sees is not None and ungated.pending is not None
        output.defer(ungated.pending.mul_(self.gate.tanh()).masked_fill_(~sees[:, None], 0))

    def store_encoded(self, vectors: Tensor, batch: ForwardBatch) -> None:
        if isinstance(self.inner, CrossAttention):
            self.inner.store_encoded(vectors, batch)
