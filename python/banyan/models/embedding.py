"""From token ids to the first layer's input, with whatever else the layers take from the tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import EmbeddingOrHead
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.norm import Norm

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True)
class RelativeBuckets:
    """T5's relative positions: near distances have a bucket each, and far ones share buckets that grow."""

    count: int
    reach: int  # all distances from here on share the last

    def by_distance(self, both_ways: bool) -> Tensor:
        """The bucket of a key that lies from -reach to reach past the query."""
        ahead = torch.arange(-self.reach, self.reach + 1)
        distance = ahead.abs()
        count = self.count // 2 if both_ways else self.count
        near = count // 2
        growth = (distance.clamp(min=near) / near).log() / math.log(self.reach / near)
        far_buckets = (near + (growth * (count - near)).long()).clamp(max=count - 1)
        buckets = distance.where(distance < near, far_buckets)
        return buckets + (ahead > 0) * count if both_ways else buckets


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    vocab_size: int
    width: int  # for one layer
    pad_token_id: int  # its row stands in where a vector has replaced the token


@dataclass(frozen=True)
class EmbeddingSpec:
    scale: float = 1.0
    unit_rms: bool = False  # each token's row goes through an RMS norm without weights
    learned_positions: range = range(0)  # the rows of their table that are used
    segments: int = 0  # BERT's token types
    normed: bool = False
    buckets: RelativeBuckets | None = None
    per_layer: PerLayerEmbeddingSpec | None = None


class TokenEmbedding:
    def __init__(self, spec: EmbeddingSpec, table: Tensor, vocab_size: int, site: MixerSite) -> None:
        parameters = site.parameters
        hidden = site.hidden_size
        self._table = table
        self._scale = spec.scale
        self.adaptable = EmbeddingOrHead(MatmulLayout({EMBEDDING: Shard.of(hidden)}, Shard.of(vocab_size)))
        self._positions = self._segments = self._norm = None
        self._row_norm = Norm(table.new_ones(hidden), site.norm_eps) if spec.unit_rms else None
        if rows := spec.learned_positions:
            self._positions = parameters.weight(f"{site.name}.embed_positions", rows.stop, hidden)[rows.start :]
        if spec.segments:
            self._segments = parameters.weight(f"{site.name}.embed_segments", spec.segments, hidden)
        if spec.normed:
            self._norm = Norm.allocate(parameters, f"{site.name}.embed_norm", hidden, site.norm_eps, site.layer_norms)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        embedded = torch.embedding(self._table, batch.input_ids)
        if self.adaptable.lora_delta:
            self.adaptable.lora_delta(batch.input_ids, embedded)
        if self._row_norm:
            embedded = self._row_norm.apply(embedded)
        if self._scale != 1:
            embedded *= self._scale
        for first, vectors in batch.embeddings:
            embedded[first : first + len(vectors)] = vectors
        if self._segments is not None:
            if batch.segments is None or len(self._segments) == 1:
                embedded += self._segments[0]
            else:
                embedded += torch.embedding(self._segments, batch.segments)
        if self._positions is not None:
            embedded += torch.embedding(self._positions, batch.positions)
        return self._norm.apply(embedded) if self._norm else embedded


class RelativeBias:
    def __init__(self, buckets: RelativeBuckets, heads: int, causal: bool, site: MixerSite) -> None:
        self._biases = site.parameters.weight(f"{site.name}.relative_attention_bias", buckets.count, heads)
        self._buckets = buckets.by_distance(both_ways=not causal).to(site.parameters.device)

    def __call__(self) -> Tensor:
        """[heads, distances], which every layer adds to its scores."""
        return self._biases.T.index_select(1, self._buckets).contiguous()


class PerLayerEmbedding:
    """Blends a second table with a projection of the first. A pipeline stage holds only its own layers' columns."""

    def __init__(self, spec: PerLayerEmbeddingSpec, held: range, num_layers: int, site: MixerSite) -> None:
        parameters = site.parameters
        columns = Shard(held.start * spec.width, held.stop * spec.width, num_layers * spec.width)
        self._width = spec.width
        self._pad_token_id = spec.pad_token_id
        self._table = parameters.weight(f"{site.name}.embed_tokens_per_layer", spec.vocab_size, columns)
        self._projection = parameters.linear({f"{site.name}.per_layer_model_projection": columns}, site.hidden_size)
        # The reference model divides the projection by the root of the hidden size, which only eps can tell.
        eps = site.norm_eps * site.hidden_size
        self._norm = Norm.allocate(parameters, f"{site.name}.per_layer_projection_norm", spec.width, eps)

    def __call__(self, batch: ForwardBatch, embedded: Tensor) -> Tensor:
        """[tokens, held layers, width]."""
        input_ids = batch.input_ids.clone() if batch.embeddings else batch.input_ids
        for first, vectors in batch.embeddings:
            input_ids[first : first + len(vectors)].fill_(self._pad_token_id)
        shape = len(input_ids), -1, self._width
        projected = self._norm.apply(self._projection(embedded).view(shape))
        looked_up = torch.embedding(self._table, input_ids).view(shape)
        return projected.add_(looked_up, alpha=math.sqrt(self._width)).mul_(math.sqrt(0.5))
