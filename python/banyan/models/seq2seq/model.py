"""The one encoder-decoder. In a decoder layer's KV, the prompt's places hold what cross attention reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.linear import Linear
from banyan.layers.mixers.attention import Attention, AttentionSpec
from banyan.layers.mixers.cross_attention import CrossAttention
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.pooling.encoder import ACTIVATIONS
from banyan.protocol.cache_spec import CacheSpec
from banyan.protocol.capacity import EncoderDecoder, encoder_kv_length
from banyan.settings import compatibility
from banyan_kernel import Gate, Normed, Residual, norm, take_rows


@dataclass(frozen=True)
class StackSpec:
    layers: int
    width: int  # of the feed-forward blocks


@dataclass(frozen=True)
class Buckets:
    """Relative positions: near distances have a bucket each, and far ones share buckets that grow geometrically."""

    count: int
    reach: int  # all distances from here on share the last

    def by_distance(self, both_ways: bool) -> Tensor:
        """The bucket of a key that lies from -reach to reach past the query."""
        ahead, count = torch.arange(-self.reach, self.reach + 1), self.count // (1 + both_ways)
        distance, near = ahead.abs(), count // 2
        far = near + ((distance.clamp(min=near) / near).log() / math.log(self.reach / near) * (count - near)).long()
        return distance.where(distance < near, far.clamp(max=count - 1)) + (ahead > 0) * both_ways * count


@dataclass(frozen=True)
class Seq2SeqSpec:
    vocab_size: int
    hidden_size: int
    max_tokens: int  # of the prompt, and of the decoder's text
    encoder: StackSpec
    decoder: StackSpec
    attention: AttentionSpec  # its biases say whether all products have them
    activation: str
    norm_eps: float
    norm_first: bool  # RMS norms before the blocks and after the stack, or layer norms after them and before it
    gated: bool = False  # only with a GELU's tanh form
    buckets: Buckets | None = None
    learned_positions: range = range(0)  # the rows of their table that are used
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_bias: bool = False
    tied_head: bool = True
    top_k = 0

    @property
    def context_length(self) -> int:
        return encoder_kv_length(self.max_tokens) + self.max_tokens

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def intermediate_size(self) -> int:
        return max(self.encoder.width, self.decoder.width)


def _norm(spec: Seq2SeqSpec, module: str, parameters: Parameters) -> Norm:
    bias = None if spec.norm_first else parameters.tensor(f"{module}.bias", spec.hidden_size)
    return Norm(parameters.weight(module, spec.hidden_size), spec.norm_eps, bias)


class Layer:
    def __init__(self, spec: Seq2SeqSpec, width: int, crosses: bool, name: str, parameters: Parameters) -> None:
        hidden, bias = spec.hidden_size, spec.attention.output_bias
        self._spec = spec
        self._attention = Attention(spec.attention, MixerSite(f"{name}.self_attn", hidden, spec.norm_eps, parameters))
        self.cross = CrossAttention(spec.attention, hidden, f"{name}.cross_attn", parameters) if crosses else None
        pieces = {f"{name}.mlp.{piece}_proj": width for piece in ["gate"] * spec.gated + ["up"]}
        self._up = parameters.linear(pieces, hidden, bias)
        self._down = parameters.linear({f"{name}.mlp.down_proj": hidden}, width, bias)
        blocks = ["self_attn", *["cross_attn"] * crosses, "mlp"]
        self._norms = [_norm(spec, f"{name}.{block}.norm", parameters) for block in blocks]

    def __call__(self, stream: Residual, batch: ForwardBatch, index: int, bias: Tensor | None) -> Residual:
        """`index` is that of its own cache, which that of its cross attention follows."""

        def attend(x: Tensor | Normed, stream: Residual) -> None:
            cache = batch.kv(index)
            queries = self._attention.store(x, replace(batch, caches={0: cache}))
            attended = cache.attend(queries, cache.keys, cache.values, self._spec.attention.scale, None, bias=bias)
            self._attention.output(attended.flatten(1), stream)

        blocks: list[Callable[[Tensor | Normed, Residual], object]] = [attend, self._feed_forward]
        if self.cross is not None:
            blocks.insert(1, partial(self.cross, batch.kv(index + 1)))
        for block, block_norm in zip(blocks, self._norms):
            if self._spec.norm_first:
                block(block_norm(stream), stream)
            else:
                block(stream.total, stream)
                stream = Residual(norm(block_norm(stream)))
        return stream

    def _feed_forward(self, x: Tensor | Normed, stream: Residual) -> None:
        spec = self._spec
        self._down(self._up(x, Gate("gelu_tanh")) if spec.gated else ACTIVATIONS[spec.activation](self._up(x)), stream)


class Stack:
    def __init__(self, spec: Seq2SeqSpec, name: str, embedding: Tensor, parameters: Parameters) -> None:
        decodes, rows = name == "decoder", spec.learned_positions
        own = spec.decoder if decodes else spec.encoder
        self._spec, self._embedding = spec, embedding
        self.layers = [Layer(spec, own.width, decodes, f"{name}.layers.{i}", parameters) for i in range(own.layers)]
        self._norm = _norm(spec, f"{name}.norm", parameters)
        if rows:
            self._positions = parameters.weight(f"{name}.embed_positions", rows.stop, spec.hidden_size)[rows.start :]
        if spec.buckets:
            self._biases = parameters.weight(f"{name}.relative_attention_bias", spec.buckets.count, spec.heads)
            self._buckets = spec.buckets.by_distance(both_ways=not decodes).to(embedding.device)

    def __call__(self, batch: ForwardBatch, cache_indices: list[int]) -> Residual:
        spec, x = self._spec, torch.embedding(self._embedding, batch.input_ids)
        if spec.embedding_scale != 1:
            x *= spec.embedding_scale
        if spec.learned_positions:
            x += torch.embedding(self._positions, batch.positions)
        stream = Residual(x if spec.norm_first else norm(self._norm(Residual(x))))
        bias = self._biases.T.index_select(1, self._buckets).contiguous() if spec.buckets else None
        for layer, index in zip(self.layers, cache_indices):
            stream = layer(stream, batch, index, bias)
        return stream

    def final_states(self, hidden: Tensor) -> Tensor:
        return norm(self._norm(Residual(hidden))) if self._spec.norm_first else hidden


class Seq2Seq:
    """Implements interface.Model, whose forward pass is the decoder's."""

    capturable = True

    def __init__(self, spec: Seq2SeqSpec, start_ids: tuple[int, ...], parameters: Parameters) -> None:
        self.spec, self.about = spec, EncoderDecoder(spec.max_tokens, start_ids)
        self.embedding = parameters.weight("shared", spec.vocab_size, spec.hidden_size)
        self._encoder, self._decoder = (
            Stack(spec, name, self.embedding, parameters) for name in ("encoder", "decoder")
        )
        logits = {"lm_head": spec.vocab_size}
        self._head = Linear(self.embedding) if spec.tied_head else parameters.linear(logits, spec.hidden_size)
        if spec.logit_bias:
            self._head.bias = parameters.tensor("final_logits_bias", 1, spec.vocab_size)[0]
        self.dtype, self.weights = self.embedding.dtype, list(parameters.tensors())
        self.num_layers = spec.decoder.layers
        own = spec.attention.cache
        assert own.attention is not None
        own = replace(own, attention=replace(own.attention, bias=spec.buckets is not None))
        self.caches: list[CacheSpec] = []
        for layer in self._decoder.layers:
            assert layer.cross is not None
            self.caches += [own, layer.cross.cache_spec(shares=len(self.caches))]
        self.held_caches = range(len(self.caches))
        self.traits = [compatibility.CROSS_ATTENTION, compatibility.NO_DRAFT_LAYER]
        self.cross_encoder = self

    def encode(self, batch: ForwardBatch) -> Tensor:
        """Each encoder layer borrows the rows of the first decoder layer, which `store` then overwrites."""
        stream = self._encoder(batch, [0] * len(self._encoder.layers))
        return self._encoder.final_states(take_rows(stream))

    def store(self, vectors: Tensor, batch: ForwardBatch) -> None:
        for layer, index in zip(self._decoder.layers, self.held_caches[::2]):
            assert layer.cross is not None
            layer.cross.store(vectors, batch.kv(index))

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        """It has no recurrent blocks."""

    def forward(self, batch: ForwardBatch) -> Residual:
        stream = self._decoder(batch, list(self.held_caches[::2]))
        return stream if batch.wanted is None else Residual(take_rows(stream, batch.wanted))

    def final_states(self, hidden: Tensor) -> Tensor:
        states = self._decoder.final_states(hidden)
        return states if self.spec.logit_scale == 1 else states * self.spec.logit_scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.final_states(hidden))
