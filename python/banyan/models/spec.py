"""A model's sizes and blocks, without its weights. A family makes one from config.json."""

from dataclasses import dataclass

from banyan.layers.block import LayerSpec
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.interface import MixerSpec
from banyan.models.draft_layer import DraftLayerSpec
from banyan.models.embedding import EmbeddingSpec
from banyan.protocol.cache_spec import Encoder
from banyan.settings import compatibility


@dataclass(frozen=True)
class LmHeadSpec:
    tied: bool = False  # to the embedding
    input_scale: float = 1.0
    bias: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits approach it softly
    input_only_tokens: int = 0  # at the vocabulary's end, which the head has no rows for


@dataclass(frozen=True)
class TransformerSpec:
    """Implements interface.ModelSpec."""

    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    embedding: EmbeddingSpec = EmbeddingSpec()
    head: LmHeadSpec = LmHeadSpec()
    module: str = "model"  # the start of its weights' names
    layer_norms: bool = False  # in place of RMS norms
    final_norm: bool = True
    draft_layer: DraftLayerSpec | None = None  # the checkpoint may have been saved without it
    encoder: "TransformerSpec | None" = None  # reads the prompt, with the same embedding table
    start_ids: tuple[int, ...] = ()  # the tokens that open the output, if there is an encoder

    @property
    def mixers(self) -> list[MixerSpec]:
        return [block.mixer for layer in self.layers for block in layer]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionSpec)]

    @property
    def intermediate_size(self) -> int:
        widest = max(mixer.activation_width for mixer in self.mixers)
        return max(widest, self.encoder.intermediate_size if self.encoder else 0)

    @property
    def top_k(self) -> int:
        return max(mixer.top_k for mixer in self.mixers)

    @property
    def is_causal(self) -> bool:
        return all(attention.causal for attention in self.attentions)

    @property
    def has_cross_attention(self) -> bool:
        return any(mixer.cache and isinstance(mixer.cache.retention, Encoder) for mixer in self.mixers)

    @property
    def traits(self) -> list[compatibility.Feature]:
        has_trait = {
            compatibility.ENCODER_DECODER: self.encoder is not None,
            compatibility.CROSS_ATTENTION: self.has_cross_attention,
            compatibility.NO_DRAFT_LAYER: self.draft_layer is None,
        }
        return [trait for trait, present in has_trait.items() if present]

    def layer_name(self, index: int) -> str:
        return f"{self.module}.layers.{index}"

    def caches_before(self, layer: int) -> int:
        """Caches are numbered in the order of their blocks, so this is also the index of the layer's first."""
        return sum(block.mixer.cache is not None for earlier in self.layers[:layer] for block in earlier)
