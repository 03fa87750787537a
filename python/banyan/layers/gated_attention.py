"""Attention whose heads each scale their output by a sigmoid of the input."""

import torch
from torch import Tensor

from banyan.layers.attention import Attention
from banyan.layers.forward_batch import ForwardBatch
from banyan_kernel import Normed, Residual, Rope, rope_and_store


class GatedAttention(Attention):
    def store(self, x: Tensor | Normed, batch: ForwardBatch, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the tokens' keys and values, and returns their queries and their gates, stacked."""
        pairs, kv = self.qkv(x).unflatten(1, (-1, keys.shape[3])).tensor_split([-2 * keys.shape[1]], 1)
        norms = self.q_norm, self.k_norm, self.norm_eps
        cos_sin = self.cos_sin if batch.cos_sin is None else batch.cos_sin
        rope = Rope(cos_sin, batch.positions, batch.kv_addresses, keys, values, *norms)
        queries = rope_and_store(torch.cat([pairs[:, 0::2], kv], 1).flatten(1), rope)
        return torch.stack([queries, pairs[:, 1::2].sigmoid()])

    def attend(self, queries: Tensor, batch: ForwardBatch, keys: Tensor, values: Tensor, stream: Residual) -> None:
        spec, (queries, gates) = self.spec, queries
        attended = batch.attend(queries, keys, values, spec.scale, spec.window, cap=spec.cap, sinks=self.sinks)
        self.output(attended.mul_(gates).flatten(1), stream)
