"""The one decoder that every family runs on. Its tensors go by Llama's checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import EmbeddingOrHead, Linear
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.gated_delta_net import GatedDeltaNet, GatedDeltaNetSpec
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.mixers.moe import MoeSpec
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.interface import CrossEncoder
from banyan.models.shares import check_sizes, stage_layers
from banyan.protocol.cache_spec import CacheSpec
from banyan.settings import compatibility
from banyan_kernel import Residual, norm, take_rows

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec
    delta: GatedDeltaNetSpec | None = None  # takes the place of attention

    @property
    def cache(self) -> CacheSpec:
        return (self.delta or self.attention).cache

    def held(self, parallel: ParallelContext) -> "LayerSpec":
        return replace(self, attention=self.attention.held(parallel), delta=self.delta and self.delta.held(parallel))


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    draft_layers: int = 0  # that the checkpoint may hold after the last, and the decoder does not run
    layer_norms: bool = False  # in place of RMS norms
    output_norms: bool = False  # a dense layer's blocks norm their outputs too
    embedding_scale: float = 1.0
    learned_positions: int = 0
    logit_cap: float | None = None

    @property
    def heads(self) -> int:
        return max(layer.attention.heads for layer in self.layers)

    @property
    def intermediate_size(self) -> int:
        return max(
            max(layer.mlp.activation_width, 2 * layer.delta.channels if layer.delta else 0) for layer in self.layers
        )

    @property
    def top_k(self) -> int:
        return max(layer.mlp.routing.top_k if isinstance(layer.mlp, MoeSpec) else 0 for layer in self.layers)


def _norm(spec: DecoderSpec, module: str, parameters: Parameters) -> Norm:
    bias = parameters.tensor(f"{module}.bias", spec.hidden_size) if spec.layer_norms else None
    return Norm(parameters.weight(module, spec.hidden_size), spec.norm_eps, bias)


class Layer:
    """Its two steps each add a block's output to the stream."""

    def __init__(self, model: DecoderSpec, index: int, parameters: Parameters, cache_index: int) -> None:
        spec, hidden, name = model.layers[index], model.hidden_size, f"model.layers.{index}"
        self.attention_norm = _norm(model, f"{name}.input_layernorm", parameters)
        module = "linear_attn" if spec.delta else "self_attn"
        site = MixerSite(f"{name}.{module}", hidden, model.norm_eps, parameters, cache_index)
        self.attention = (spec.delta or spec.attention).build(site)
        self.mlp_norm = _norm(model, f"{name}.post_attention_layernorm", parameters)
        self.mlp = spec.mlp.build(replace(site, name=f"{name}.mlp"))
        blocks = ("self_attn", "mlp") if model.output_norms else ()
        self.output_norms = [_norm(model, f"{name}.{block}.output_norm", parameters) for block in blocks]

    def attend(self, stream: Residual, batch: ForwardBatch) -> None:
        output = Residual(torch.zeros_like(stream.total)) if self.output_norms else stream
        self.attention(self.attention_norm(stream), batch, output)
        if self.output_norms:
            stream.pending = norm(self.output_norms[0](output))[None]

    def feed_forward(self, stream: Residual, batch: ForwardBatch) -> None:
        output = Residual(torch.zeros_like(stream.total)) if self.output_norms else stream
        self.mlp(self.mlp_norm(stream), batch, output)
        if self.output_norms:
            stream.pending = norm(self.output_norms[1](output))[None]


class Decoder:
    """Implements interface.Model. Its `spec` has only this rank's layers and heads, and `whole` has all."""

    def __init__(self, spec: DecoderSpec, parameters: Parameters) -> None:
        hidden, parallel = spec.hidden_size, parameters.parallel
        check_sizes(
            [block for layer in spec.layers for block in (layer.delta or layer.attention, layer.mlp)], parallel.sizes
        )
        held = stage_layers(len(spec.layers), parallel.sizes, parallel.stages.rank)
        parameters.elsewhere(*(f"model.layers.{index}" for index in range(len(spec.layers)) if index not in held))
        self.embedding = torch.empty(0, hidden, dtype=parameters.dtype, device=parameters.device)
        if parallel.embeds or (parallel.samples and spec.tied_head):
            self.embedding = parameters.weight(EMBEDDING, spec.vocab_size, hidden)
        else:
            parameters.elsewhere(EMBEDDING)
        self.lookup = EmbeddingOrHead(MatmulLayout({EMBEDDING: Shard.of(hidden)}, Shard.of(spec.vocab_size)))
        self.readout = EmbeddingOrHead(MatmulLayout({HEAD: Shard.of(spec.vocab_size)}, Shard.of(hidden)))
        learned = spec.learned_positions
        self.positions = parameters.weight("model.embed_positions", learned, hidden) if learned else None
        self.layers = [Layer(spec, index, parameters, index) for index in held]
        self.norm = _norm(spec, "model.norm", parameters)
        if parallel.samples:
            own = sharding.vocabulary(parallel, spec.vocab_size)
            head = Linear(self.embedding[own.within()]) if spec.tied_head else parameters.linear({HEAD: own}, hidden)
            self.head = sharding.whole_logits(parallel, head, spec.vocab_size)
        else:
            parameters.elsewhere(HEAD)
        self.whole, self.spec = spec, replace(spec, layers=tuple(spec.layers[index].held(parallel) for index in held))
        self.capturable = parallel.capturable or parameters.device.type == "cpu"
        self._dealer = sharding.around_attention(parallel) if parallel.sizes.enable_sp_layernorm else None
        self.parameters, self.weights = parameters, list(parameters.tensors())
        self.dtype = self.embedding.dtype
        self.num_layers = len(held)
        self.caches = [layer.held(parallel).cache for layer in spec.layers]
        self.held_caches = held
        self.traits = [] if spec.draft_layers else [compatibility.NO_DRAFT_LAYER]
        self.cross_encoder: CrossEncoder | None = None

    def forward(self, batch: ForwardBatch) -> Residual:
        """The residual stream before the final norm. The batch's keys and values are stored on the way."""
        entering = self._embed(batch) if batch.entering is None else batch.entering
        stream = Residual(self._dealer.deal(entering) if self._dealer else entering)
        for index, layer in enumerate(self.layers):
            if index in batch.taps:
                take_rows(stream, out=batch.taps[index])
            layer.attend(stream, batch)
            if layer is self.layers[-1] and batch.wanted is not None:
                stream = Residual(take_rows(stream, batch.wanted))
            layer.feed_forward(stream, batch)
        if len(self.layers) in batch.taps:
            take_rows(stream, out=batch.taps[len(self.layers)])
        return Residual(self._dealer.gather(take_rows(stream))) if self._dealer else stream

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        for layer, index in zip(self.layers, self.held_caches):
            if isinstance(layer.attention, GatedDeltaNet):
                layer.attention.commit(caches[index])

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head reads, from rows of the residual stream."""
        return norm(self.norm(Residual(hidden)))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size] in the model's dtype, from rows of the residual stream."""
        if self.readout.lora_delta is None:
            return self.capped(self.head(self.norm(Residual(hidden))))
        self.readout.lora_delta(states := self.final_states(hidden), logits := self.head(states))
        return self.capped(logits)

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the soft cap, if there is one, in place."""
        cap = self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _embed(self, batch: ForwardBatch) -> Tensor:
        embedded = torch.embedding(self.embedding, batch.input_ids)
        if self.lookup.lora_delta:
            self.lookup.lora_delta(batch.input_ids, embedded)
        if self.spec.embedding_scale != 1:
            embedded *= self.spec.embedding_scale
        for first, vectors in batch.embeddings:
            embedded[first : first + len(vectors)] = vectors
        if self.positions is not None:
            embedded += torch.embedding(self.positions, batch.positions)
        return embedded
