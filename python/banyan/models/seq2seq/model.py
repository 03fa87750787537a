"""The one encoder-decoder. In a decoder layer's KV, the prompt's places hold what cross attention reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from banyan.layers.cache_groups import CacheGroup
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.linear import Linear
from banyan.layers.mixers.attention import Attention, AttentionSpec
from banyan.layers.mixers.cross_attention import CrossAttention
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.pooling.encoder import ACTIVATIONS
from banyan.protocol.capacity import EncoderDecoder, preface_places
from banyan_kernel import Gate, Normed, Residual, attention, norm, take_rows
from banyan_kernel.worklist import WorkList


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
    picks = 0

    @property
    def context_length(self) -> int:
        return preface_places(self.max_tokens) + self.max_tokens

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def intermediate_size(self) -> int:
        return max(self.encoder.width, self.decoder.width)

    @property
    def softmaxes(self) -> list[tuple[float, int | None]]:
        return [(self.attention.scale, None)] * self.decoder.layers

    @property
    def plain_softmax(self) -> bool:
        return self.buckets is None


def _norm(spec: Seq2SeqSpec, module: str, parameters: Parameters) -> Norm:
    bias = None if spec.norm_first else parameters.tensor(f"{module}.bias", spec.hidden_size)
    return Norm(parameters.weight(module, spec.hidden_size), spec.norm_eps, bias)


class Layer:
    def __init__(self, spec: Seq2SeqSpec, width: int, crosses: bool, name: str, parameters: Parameters) -> None:
        hidden, bias = spec.hidden_size, spec.attention.output_bias
        self._spec = spec
        self._attention = Attention(spec.attention, hidden, f"{name}.self_attn", parameters, spec.norm_eps)
        self.cross = CrossAttention(spec.attention, hidden, f"{name}.cross_attn", parameters) if crosses else None
        pieces = {f"{name}.mlp.{piece}_proj": width for piece in ["gate"] * spec.gated + ["up"]}
        self._up = parameters.linear(pieces, hidden, bias)
        self._down = parameters.linear({f"{name}.mlp.down_proj": hidden}, width, bias)
        blocks = ["self_attn", *["cross_attn"] * crosses, "mlp"]
        self._norms = [_norm(spec, f"{name}.{block}.norm", parameters) for block in blocks]

    def __call__(
        self, stream: Residual, batch: ForwardBatch, work: WorkList, kv: Tensor, bias: Tensor | None
    ) -> Residual:
        def attend(x: Tensor | Normed, stream: Residual) -> None:
            queries, scale = self._attention.store(x, batch, kv[0], kv[1]), self._spec.attention.scale
            self._attention.output(attention(queries, kv[0], kv[1], scale, None, work, bias=bias).flatten(1), stream)

        blocks: list[Callable[[Tensor | Normed, Residual], object]] = [attend, self._feed_forward]
        if self.cross is not None:
            blocks.insert(1, partial(self.cross, batch, kv))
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

    def __call__(self, batch: ForwardBatch, work: WorkList, kvs: list[Tensor]) -> Residual:
        spec, x = self._spec, torch.embedding(self._embedding, batch.input_ids)
        if spec.embedding_scale != 1:
            x *= spec.embedding_scale
        if spec.learned_positions:
            x += torch.embedding(self._positions, batch.positions)
        stream = Residual(x if spec.norm_first else norm(self._norm(Residual(x))))
        bias = self._biases.T.index_select(1, self._buckets).contiguous() if spec.buckets else None
        for layer, kv in zip(self.layers, kvs):
            stream = layer(stream, batch, work, kv, bias)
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
        self.cache_group = CacheGroup(spec.decoder.layers, *spec.attention.cache_row)

    def encode(self, batch: ForwardBatch, work: WorkList) -> None:
        """Stores the cross-attention KV of whole prompts. Until then, each encoder layer borrows the first's rows."""
        stream = self._encoder(batch, work, [batch.kv[0]] * len(self._encoder.layers))
        states = self._encoder.final_states(take_rows(stream))
        for layer, kv in zip(self._decoder.layers, batch.kv):
            assert layer.cross is not None
            layer.cross.store(states, batch.kv_addresses, kv)

    def forward(self, batch: ForwardBatch) -> Residual:
        assert batch.across is not None
        stream = self._decoder(batch, batch.across.own, list(batch.kv))
        return stream if batch.wanted is None else Residual(take_rows(stream, batch.wanted))

    def final_states(self, hidden: Tensor) -> Tensor:
        states = self._decoder.final_states(hidden)
        return states if self.spec.logit_scale == 1 else states * self.spec.logit_scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.final_states(hidden))
