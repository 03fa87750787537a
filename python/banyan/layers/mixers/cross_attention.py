"""Attention from a text to what precedes it in its slot: an encoder's input, or images."""

from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan_kernel import Normed, Residual, attention, norm


class CrossAttention:
    """`kv` is one layer's pages, [2, pages, kv_heads, page_size, head_dim]."""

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

    def store(self, states: Tensor, addresses: Tensor, kv: Tensor) -> None:
        """Stores the keys and values of an encoder's outputs."""
        rows, page_size = self._key_value(states).view(len(states), 2, -1, self._spec.head_dim), kv.shape[3]
        if self._k_norm is not None:
            rows[:, 0] = _normed(rows[:, 0], self._k_norm)
        kv[:, addresses // page_size, :, addresses % page_size] = rows

    def __call__(self, batch: ForwardBatch, kv: Tensor, x: Tensor | Normed, stream: Residual | None = None) -> Tensor:
        """Returns the block's output, or adds it to `stream`. It means nothing for a token that sees nothing."""
        assert batch.across is not None
        queries = self._query(x).unflatten(1, (self._spec.heads, -1))
        if self._q_norm is not None:
            queries = _normed(queries, self._q_norm)
        attended = attention(queries, kv[0], kv[1], self._spec.scale, None, batch.across.work)
        return self._output(attended.flatten(1), stream)


def _normed(heads: Tensor, by: Norm) -> Tensor:
    return norm(by(Residual(heads.flatten(0, 1).contiguous()))).view(heads.shape)
