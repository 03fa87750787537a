"""A decoder with gated cross-attention layers among its own, as Llama 3.2 Vision has."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.layers.mixers.cross_attention import CrossAttention
from banyan.layers.mixers.mlp import Mlp, MlpSpec
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.family import Family, Keys
from banyan.models.load import allocating, choose_context, choose_dtype
from banyan.models.transformer import HEAD, Decoder, DecoderSpec
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import Rule
from banyan_kernel import Residual, take_rows

INPUT_ONLY = 8  # tokens at the embedding's end that the head lacks, the image's among them
NEVER_DRAWN = -3e4  # their logit, which is finite in float16


class CrossLayer:
    def __init__(self, model: DecoderSpec, name: str, parameters: Parameters) -> None:
        like, hidden = model.layers[0], model.hidden_size
        assert isinstance(like.mlp, MlpSpec)
        attention = replace(like.attention, qk_norm=True)
        self.attention = CrossAttention(attention, hidden, f"{name}.cross_attn", parameters, model.norm_eps)
        self._mlp = Mlp(like.mlp, hidden, f"{name}.mlp", parameters)
        self._attention_norm, self._mlp_norm = (
            Norm(parameters.weight(f"{name}.{where}_layernorm", hidden), model.norm_eps)
            for where in ("input", "post_attention")
        )
        self._gates = [parameters.tensor(f"{name}.cross_attn_{block}_gate", 1) for block in ("attn", "mlp")]

    def __call__(self, stream: Residual, cache: KVCache) -> None:
        """Leaves a token that sees no image as it is."""
        assert cache.sees is not None
        blind = ~cache.sees[:, None]

        def add(output: Tensor, gate: Tensor) -> None:
            stream.pending = output.mul_(gate.tanh()).masked_fill_(blind, 0)[None]

        add(self.attention(cache, self._attention_norm(stream)), self._gates[0])
        add(self._mlp.output(self._mlp_norm(stream)), self._gates[1])


class CrossDecoder(Decoder):
    """Its `layers` are those with self attention. A cross layer keeps its KV in the rows of the one after it."""

    def __init__(self, spec: DecoderSpec, crossings: list[int], parameters: Parameters) -> None:
        """`crossings` are the layers that a cross layer comes before."""
        super().__init__(replace(spec, vocab_size=spec.vocab_size + INPUT_ONLY, tied_head=True), parameters)
        self.head = parameters.linear({HEAD: spec.vocab_size}, spec.hidden_size)
        self._cross = {index: CrossLayer(spec, f"model.cross_layers.{index}", parameters) for index in crossings}
        self._cross_caches = {index: len(self.layers) + number for number, index in enumerate(crossings)}
        self.caches += [self._cross[index].attention.cache_spec(shares=index) for index in crossings]
        self.held_caches = range(len(self.caches))
        self.traits.append(compatibility.CROSS_ATTENTION)
        self.cross_encoder = self
        self.about = None

    def encode(self, batch: ForwardBatch) -> Tensor:
        raise AssertionError("The vision tower encodes its images.")

    def store(self, vectors: Tensor, batch: ForwardBatch) -> None:
        """Stores the cross-attention KV of an image's vectors."""
        for index, layer in self._cross.items():
            layer.attention.store(vectors, batch.kv(index))

    def forward(self, batch: ForwardBatch) -> Residual:
        stream = Residual(self._embed(batch))
        for index, layer in enumerate(self.layers):
            if index in self._cross:
                self._cross[index](stream, batch.kv(self._cross_caches[index]))
            layer.attend(stream, batch)
            layer.feed_forward(stream, batch)
        return stream if batch.wanted is None else Residual(take_rows(stream, batch.wanted))

    def logits(self, hidden: Tensor) -> Tensor:
        return F.pad(super().logits(hidden), (0, INPUT_ONLY), value=NEVER_DRAWN)


def load_cross_decoder(config: ModelConfig, keys: Keys, family: Family, device: torch.device) -> CrossDecoder:
    spec, crossing = family.spec(keys), sorted(family.fixed["cross_attention_layers"])
    own = [index for index in range(len(spec.layers)) if index not in crossing]
    if any(index + 1 not in own for index in crossing):
        raise StartupError(f"cross_attention_layers is {crossing}, and a layer of self attention must follow each.")
    places = {index: f"cross_layers.{own.index(index + 1)}" for index in crossing}
    places |= {index: f"layers.{place}" for place, index in enumerate(own)}
    renumbering = (Rule(rf"^model\.layers\.{index}\.", f"model.{place}.") for index, place in places.items())
    context, dtype = (
        choose_context(config.context_length, spec.context_length),
        choose_dtype(config.dtype, keys, device),
    )
    spec = replace(spec, layers=spec.layers[: len(own)], context_length=context)
    weights = Weights(config, keys, (*family.weight_map, *renumbering), dtype, device, context)
    with allocating(dtype, device):
        decoder = CrossDecoder(spec, [own.index(index + 1) for index in crossing], weights)
        weights.load()
    return decoder
