"""The one transformer that every family runs on: an embedding, layers of blocks, and a head."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.block import Block, LayerSpec
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import EmbeddingOrHead, Linear
from banyan.layers.lora import Adaptable
from banyan.layers.mixers.interface import Commits, MixerSite, StoresEncoded
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.layers.rope import RopeSpec
from banyan.models.embedding import EMBEDDING, PerLayerEmbedding, RelativeBias, TokenEmbedding
from banyan.models.interface import CrossEncoder
from banyan.models.pooling.head import PoolingHead
from banyan.models.ranks import check_sizes, stage_layers
from banyan.models.spec import TransformerSpec
from banyan.protocol.capacity import EncoderDecoder
from banyan.weights.model_weights import Weights
from banyan_kernel import Residual, take_rows

HEAD = "lm_head"
HEAD_BIAS = "final_logits_bias"
NEVER_DRAWN = -3e4  # the logit of a token that the head lacks. It is finite in float16.

Layer = tuple[Block, ...]


def build_layer(spec: LayerSpec, site: MixerSite) -> Layer:
    """`site` has the layer's name, and the index of its first cache."""
    blocks = []
    for block in spec:
        blocks.append(Block(block, site))
        if block.mixer.cache:
            site = replace(site, cache_index=site.cache_index + 1)
    return tuple(blocks)


class Transformer:
    """Implements interface.Model. Its `spec` is the whole model's, and its `layers` are this rank's."""

    def __init__(self, spec: TransformerSpec, parameters: Parameters, embedding: Tensor | None = None) -> None:
        """An encoder is given its decoder's `embedding`."""
        parallel = parameters.parallel
        check_sizes(spec, parallel.sizes)
        held = stage_layers(spec, parallel.sizes)[parallel.stages.rank]
        self.spec = spec
        self.parameters = parameters
        self.dtype = parameters.dtype
        self.capturable = parallel.capturable or parameters.device.type == "cpu"
        self.traits = spec.traits
        self.num_layers = len(held)
        self._first_layer = held.start
        self.caches = [cache for mixer in spec.mixers if (cache := mixer.held(parallel).cache)]
        self.held_caches = range(spec.caches_before(held.start), spec.caches_before(held.stop))
        self.reads_segments = spec.embedding.segments > 0
        self.site = MixerSite(spec.module, spec.hidden_size, spec.norm_eps, parameters, layer_norms=spec.layer_norms)

        self.embedding = self._allocate_embedding() if embedding is None else embedding
        self._build_inputs(held)
        self._build_layers(held)
        self._build_head()
        self._dealer = sharding.around_attention(parallel) if parallel.sizes.enable_sp_layernorm else None
        self.cross_encoder: CrossEncoder | None = CrossKV(self) if spec.has_cross_attention else None
        self.pooling: PoolingHead | None = None

    def _allocate_embedding(self) -> Tensor:
        spec = self.spec
        parameters = self.parameters
        is_head = parameters.parallel.samples and spec.head.tied
        if parameters.parallel.embeds or is_head or spec.embedding.per_layer:
            return parameters.weight(EMBEDDING, spec.vocab_size, spec.hidden_size)
        parameters.elsewhere(EMBEDDING)
        return torch.empty(0, spec.hidden_size, dtype=parameters.dtype, device=parameters.device)

    def _build_inputs(self, held: range) -> None:
        spec = self.spec
        self._embed = TokenEmbedding(spec.embedding, self.embedding, spec.vocab_size, self.site)
        self._relative_bias = self._per_layer_embed = None
        if spec.embedding.buckets:
            heads = spec.attentions[0].heads
            self._relative_bias = RelativeBias(spec.embedding.buckets, heads, spec.is_causal, self.site)
        if spec.embedding.per_layer:
            self._per_layer_embed = PerLayerEmbedding(spec.embedding.per_layer, held, len(spec.layers), self.site)

    def _build_layers(self, held: range) -> None:
        spec = self.spec
        self.layers: list[Layer] = []
        for index, layer in enumerate(spec.layers):
            name = spec.layer_name(index)
            if index not in held:
                self.parameters.elsewhere(name)
                continue
            site = replace(self.site, name=name, cache_index=spec.caches_before(index), held_layer=len(self.layers))
            self.layers.append(build_layer(layer, site))
        # The last layer's blocks from this one on have no cache, so they can skip the tokens that nobody wants.
        cached = [number for number, block in enumerate(self.layers[-1]) if block.cache_index is not None]
        self._first_narrow_block = cached[-1] + 1 if cached else 0

    def _build_head(self) -> None:
        spec = self.spec
        parameters = self.parameters
        self.norm = None
        if spec.final_norm:
            module = f"{spec.module}.norm"
            self.norm = Norm.allocate(parameters, module, spec.hidden_size, spec.norm_eps, spec.layer_norms)
        num_logits = spec.vocab_size - spec.head.input_only_tokens
        self.readout = EmbeddingOrHead(MatmulLayout({HEAD: Shard.of(num_logits)}, Shard.of(spec.hidden_size)))
        if not parameters.parallel.samples:
            parameters.elsewhere(HEAD)
            return
        rows = sharding.vocabulary(parameters.parallel, num_logits)
        if spec.head.tied:
            head = Linear(self.embedding[rows.within()])
        else:
            head = parameters.linear({HEAD: rows}, spec.hidden_size)
        if spec.head.bias:
            head.bias = parameters.tensor(HEAD_BIAS, 1, rows)[0]
        self.head = sharding.whole_logits(parameters.parallel, head, num_logits)

    @property
    def weights(self) -> list[Tensor]:
        return list(self.parameters.tensors())

    @property
    def checkpoint(self) -> Weights | None:
        return self.parameters if isinstance(self.parameters, Weights) else None

    @property
    def adaptable(self) -> list[Adaptable]:
        return [*self.parameters.linears, self._embed.adaptable, self.readout, *self.parameters.stacks]

    @property
    def rope(self) -> RopeSpec:
        return self.spec.attentions[0].rope

    def forward(self, batch: ForwardBatch) -> Residual:
        """The residual stream before the final norm."""
        stream, batch = self._enter(batch)
        for index, layer in enumerate(self.layers):
            if batch.deepstack:
                self._add_deepstack(stream, batch, after_layer=self._first_layer + index - 1)
            if index in batch.taps:
                take_rows(stream, out=batch.taps[index])
            is_last = index == self.num_layers - 1
            for block in layer[: self._first_narrow_block] if is_last else layer:
                block(stream, batch)

        if batch.wanted is not None:
            stream = Residual(take_rows(stream, batch.wanted))
            if batch.layer_inputs is not None:
                batch = replace(batch, layer_inputs=batch.layer_inputs.index_select(0, batch.wanted))
        for block in self.layers[-1][self._first_narrow_block :]:
            block(stream, batch)

        if self.num_layers in batch.taps:
            take_rows(stream, out=batch.taps[self.num_layers])
        return Residual(self._dealer.gather(take_rows(stream))) if self._dealer else stream

    def _enter(self, batch: ForwardBatch) -> tuple[Residual, ForwardBatch]:
        """The first layer's input, and the batch with what all the layers read."""
        entering = self._embed(batch) if batch.entering is None else batch.entering
        if self._per_layer_embed:
            embedded = entering if batch.entering is None else self._embed(batch)
            batch = replace(batch, layer_inputs=self._per_layer_embed(batch, embedded))
        if self._relative_bias:
            batch = replace(batch, attention_bias=self._relative_bias())
        return Residual(self._dealer.deal(entering) if self._dealer else entering), batch

    def _add_deepstack(self, stream: Residual, batch: ForwardBatch, after_layer: int) -> None:
        _, levels, hidden_size = batch.deepstack[0][1].shape
        if not 0 <= after_layer < levels:
            return
        added = stream.total.new_zeros(len(batch.input_ids), hidden_size)
        for first, vectors in batch.deepstack:
            added[first : first + len(vectors)] = vectors[:, after_layer]
        stream.total = stream.total + (self._dealer.deal(added) if self._dealer else added)

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        for layer in self.layers:
            for block in layer:
                if block.cache_index is not None and block.cache_index in caches:
                    assert isinstance(block.mixer, Commits)
                    block.mixer.commit(caches[block.cache_index])

    def final_states(self, hidden: Tensor) -> Tensor:
        states = self.norm.apply(hidden) if self.norm else hidden
        scale = self.spec.head.input_scale
        return states if scale == 1 else states * scale

    def logits(self, hidden: Tensor) -> Tensor:
        lora_delta = self.readout.lora_delta
        if self.norm and self.spec.head.input_scale == 1 and not lora_delta:
            logits = self.head(self.norm(Residual(hidden)))  # the matmul may fold the norm in
        else:
            states = self.final_states(hidden)
            logits = self.head(states)
            if lora_delta:
                lora_delta(states, logits)
        logits = self.capped(logits)
        if self.spec.head.input_only_tokens:
            return F.pad(logits, (0, self.spec.head.input_only_tokens), value=NEVER_DRAWN)
        return logits

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the head's scale and soft cap, in place."""
        scale = self.spec.head.logit_scale
        cap = self.spec.head.logit_cap
        if cap:
            return logits.div_(cap / scale).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)


class CrossKV:
    """Implements interface.CrossEncoder."""

    def __init__(self, decoder: Transformer) -> None:
        spec = decoder.spec
        mixers = (block.mixer for layer in decoder.layers for block in layer)
        self._readers = [mixer for mixer in mixers if isinstance(mixer, StoresEncoded)]
        self.about = self._encoder = None
        if spec.encoder:
            self.about = EncoderDecoder(spec.encoder.context_length, spec.start_ids)
            self._encoder = Transformer(spec.encoder, decoder.parameters, decoder.embedding)

    def encode(self, batch: ForwardBatch) -> Tensor:
        """Each encoder layer borrows the pages of the first decoder layer, which `store` then overwrites."""
        encoder = self._encoder
        assert encoder is not None
        scratch = dict.fromkeys(encoder.held_caches, batch.kv(0))
        return encoder.final_states(take_rows(encoder.forward(replace(batch, caches=scratch))))

    def store(self, vectors: Tensor, batch: ForwardBatch) -> None:
        for reader in self._readers:
            reader.store_encoded(vectors, batch)
