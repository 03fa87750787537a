"""The BERT-style encoder: learned positions and segments, attention in both directions, and a norm after each block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.mixers.attention import Attention, AttentionSpec
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.protocol.cache_spec import AttentionTraits, kv_cache_spec
from banyan.settings import compatibility
from banyan_kernel import Residual, norm, take_rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class EncoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    context_length: int
    layers: int
    attention: AttentionSpec
    activation: str
    norm_eps: float
    positions: int  # rows of their table
    first_position: int  # the row of a text's first token
    segments: int
    top_k = 0


def _norm(spec: EncoderSpec, module: str, parameters: Parameters) -> Norm:
    weight, bias = (parameters.tensor(f"{module}.{part}", spec.hidden_size) for part in ("weight", "bias"))
    return Norm(weight, spec.norm_eps, bias)


class Layer:
    def __init__(self, spec: EncoderSpec, name: str, parameters: Parameters, index: int) -> None:
        hidden, width = spec.hidden_size, spec.intermediate_size
        self.attention = Attention(
            spec.attention, MixerSite(f"{name}.attention", hidden, spec.norm_eps, parameters, index)
        )
        self.attention_norm = _norm(spec, f"{name}.attention.output.norm", parameters)
        self.up = parameters.linear({f"{name}.intermediate.dense": width}, hidden, bias=True)
        self.activation = ACTIVATIONS[spec.activation]
        self.down = parameters.linear({f"{name}.output.dense": hidden}, width, bias=True)
        self.mlp_norm = _norm(spec, f"{name}.output.norm", parameters)

    def __call__(self, x: Tensor, batch: ForwardBatch, index: int) -> Tensor:
        stream = Residual(x)
        self.attention(x, batch, stream)
        stream = Residual(norm(self.attention_norm(stream)))
        self.down(self.activation(self.up(stream.total)), stream)
        return norm(self.mlp_norm(stream))


class Encoder:
    """Implements interface.Model, without logits. The batch's `attend` lets a token see all of its row."""

    capturable = True

    def __init__(self, spec: EncoderSpec, parameters: Parameters) -> None:
        hidden = spec.hidden_size
        self.spec, self.parameters = spec, parameters
        self.embedding = parameters.weight("embeddings.word_embeddings", spec.vocab_size, hidden)
        positions = parameters.weight("embeddings.position_embeddings", spec.positions, hidden)
        self.positions = positions[spec.first_position :]
        self.segments = parameters.weight("embeddings.token_type_embeddings", spec.segments, hidden)
        self.norm = _norm(spec, "embeddings.norm", parameters)
        self.layers = [Layer(spec, f"encoder.layer.{index}", parameters, index) for index in range(spec.layers)]
        self.dtype, self.weights = self.embedding.dtype, list(parameters.tensors())
        self.num_layers = spec.layers
        traits = AttentionTraits(spec.attention.heads, spec.attention.scale, causal=False)
        self.caches = [kv_cache_spec(spec.attention.kv_heads, spec.attention.head_dim, traits)] * spec.layers
        self.held_caches = range(spec.layers)
        self.traits = [compatibility.NO_DRAFT_LAYER]
        self.cross_encoder = None

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        """It has no recurrent blocks."""

    def forward(self, batch: ForwardBatch) -> Residual:
        x = torch.embedding(self.embedding, batch.input_ids)
        if batch.segments is None or len(self.segments) == 1:
            x += self.segments[0]
        else:
            x += torch.embedding(self.segments, batch.segments)
        x += torch.embedding(self.positions, batch.positions)
        x = norm(self.norm(Residual(x)))
        for index, layer in enumerate(self.layers):
            x = layer(x, batch, index)
        if (final := batch.taps.get(len(self.layers))) is not None:
            final.copy_(x)
        return Residual(x if batch.wanted is None else take_rows(Residual(x), batch.wanted))

    def final_states(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        raise AssertionError("An encoder only pools.")
