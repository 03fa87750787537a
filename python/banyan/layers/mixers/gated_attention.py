"""Attention whose heads each scale their output by a sigmoid of the input."""

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import Attention
from banyan_kernel import Normed, Residual, rope_and_store


class GatedAttention(Attention):
    def store(self, x: Tensor | Normed, batch: ForwardBatch, index: int) -> Tensor:
        """Stores the tokens' keys and values, and returns their queries and their gates, stacked."""
        cache = batch.kv(index)
        keys = cache.keys
        pairs, kv = self.qkv(x).unflatten(1, (-1, keys.shape[3])).tensor_split([-2 * keys.shape[1]], 1)
        queries = rope_and_store(torch.cat([pairs[:, 0::2], kv], 1).flatten(1), self._rope(batch, cache))
        return torch.stack([queries, pairs[:, 1::2].sigmoid()])

    def attend(self, queries: Tensor, batch: ForwardBatch, index: int, stream: Residual) -> None:
        queries, gates = queries
        self.output(self._attended(queries, batch.kv(index)).mul_(gates).flatten(1), stream)
