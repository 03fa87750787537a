"""Attention from a text to what precedes it in its slot: an encoder's input, or images."""

from dataclasses import replace

from torch import Tensor

from banyan.layers.forward_batch import KVCache
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.protocol.cache_spec import CacheSpec
from banyan.protocol.cache_spec import Encoder as EncoderRetention
from banyan_kernel import Normed, Residual, norm
from banyan_kernel.weights import narrowed


class CrossAttention:
    """Its KV lies in the pages of a self-attention block, at the positions before the text."""

    def __init__(
        self, spec: AttentionSpec, hidden_size: int, name: str, parameters: Parameters, norm_eps: float = 0.0
    ) -> None:
        q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._spec = spec
        self._query = parameters.linear({f"{name}.q_proj": q_width}, hidden_size, spec.qkv_bias)
        pieces = {f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self._key_value = parameters.linear(pieces, hidden_size, spec.qkv_bias)
        self._output = parameters.linear({f"{name}.o_proj": hidden_size}, q_width, spec.output_bias)
        self._q_norm, self._k_norm = (
            Norm(parameters.weight(f"{name}.{kind}_norm", spec.head_dim), norm_eps) if spec.qk_norm else None
            for kind in "qk"
        )

    def cache_spec(self, shares: int) -> CacheSpec:
        return replace(self._spec.cache, retention=EncoderRetention(), shares=shares)

    def store(self, states: Tensor, cache: KVCache) -> None:
        """Stores the keys and values of an encoder's outputs."""
        keys, values = self._key_value(states).view(len(states), 2, -1, self._spec.head_dim).unbind(1)
        if self._k_norm is not None:
            keys = _normed(keys, self._k_norm)
        page_size = cache.keys.shape[2]
        page = cache.addresses // page_size
        offset = cache.addresses % page_size
        cache.keys[page, :, offset] = narrowed(keys, cache.keys.dtype)
        cache.values[page, :, offset] = narrowed(values, cache.values.dtype)

    def __call__(self, cache: KVCache, x: Tensor | Normed, stream: Residual | None = None) -> Tensor:
        """Returns the block's output, or adds it to `stream`. It means nothing for a token that sees nothing."""
        queries = self._query(x).unflatten(1, (self._spec.heads, -1))
        if self._q_norm is not None:
            queries = _normed(queries, self._q_norm)
        attended = cache.attend(queries, cache.keys, cache.values, self._spec.scale, None)
        return self._output(attended.flatten(1), stream)


def _normed(heads: Tensor, by: Norm) -> Tensor:
    return norm(by(Residual(heads.flatten(0, 1).contiguous()))).view(heads.shape)
