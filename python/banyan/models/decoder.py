"""The one decoder that every family runs on. Its tensors go by Llama's checkpoint names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers.attention import Attention, AttentionSpec
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.linear import Linear
from banyan.layers.mlp import Mlp, MlpSpec
from banyan.layers.moe import Moe, MoeSpec
from banyan.layers.parameters import Parameters
from banyan.plan import CacheGroup
from banyan_kernel import Normed, Residual, norm, take_rows

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    draft_layers: int = 0  # that the checkpoint may hold after the last, and the decoder does not run

    @property
    def heads(self) -> int:
        return max(layer.attention.heads for layer in self.layers)

    @property
    def intermediate_size(self) -> int:
        return max(layer.mlp.width for layer in self.layers)

    @property
    def picks(self) -> int:
        """The most experts that a token runs in a layer."""
        return max(layer.mlp.routing.top_k if isinstance(layer.mlp, MoeSpec) else 0 for layer in self.layers)


class Layer:
    def __init__(self, spec: LayerSpec, hidden_size: int, name: str, parameters: Parameters, norm_eps: float) -> None:
        self.attention_norm = parameters.weight(f"{name}.input_layernorm", hidden_size)
        self.attention = Attention(spec.attention, hidden_size, f"{name}.self_attn", parameters, norm_eps)
        self.mlp_norm = parameters.weight(f"{name}.post_attention_layernorm", hidden_size)
        place = hidden_size, f"{name}.mlp", parameters
        self.mlp = Moe(spec.mlp, *place) if isinstance(spec.mlp, MoeSpec) else Mlp(spec.mlp, *place)


class Decoder:
    def __init__(self, spec: DecoderSpec, parameters: Parameters) -> None:
        hidden = spec.hidden_size
        self.spec = spec
        self.embedding = parameters.weight(EMBEDDING, spec.vocab_size, hidden)
        self.layers = [
            Layer(layer, hidden, f"model.layers.{i}", parameters, spec.norm_eps) for i, layer in enumerate(spec.layers)
        ]
        self.norm = parameters.weight("model.norm", hidden)
        self.head = Linear(self.embedding) if spec.tied_head else parameters.linear({HEAD: spec.vocab_size}, hidden)
        self.weights = list(parameters.targets.values())
        self.dtype = self.embedding.dtype
        [row_shape] = {(layer.attention.kv_heads, layer.attention.head_dim) for layer in spec.layers}
        self.cache_group = CacheGroup(len(spec.layers), *row_shape)

    def forward(self, batch: ForwardBatch) -> Residual:
        """The residual stream before the final norm. The batch's keys and values are stored on the way."""
        stream, eps = Residual(torch.embedding(self.embedding, batch.input_ids)), self.spec.norm_eps
        for first, vectors in batch.embeddings:
            stream.total[first : first + len(vectors)] = vectors
        for index, (layer, keys, values) in enumerate(zip(self.layers, batch.kv[:, 0], batch.kv[:, 1])):
            if index in batch.taps:
                take_rows(stream, out=batch.taps[index])
            queries = layer.attention.store(Normed(stream, layer.attention_norm, eps), batch, keys, values)
            layer.attention.attend(queries, batch, keys, values, stream)
            if layer is self.layers[-1] and batch.wanted is not None:
                stream = Residual(take_rows(stream, batch.wanted))
            layer.mlp(Normed(stream, layer.mlp_norm, eps))
        if len(self.layers) in batch.taps:
            take_rows(stream, out=batch.taps[len(self.layers)])
        return stream

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head reads, from rows of the residual stream."""
        return norm(Normed(Residual(hidden), self.norm, self.spec.norm_eps))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size] in the model's dtype, from rows of the residual stream."""
        return self.head(Normed(Residual(hidden), self.norm, self.spec.norm_eps))
