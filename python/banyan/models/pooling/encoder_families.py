"""The encoder families: how config.json becomes an encoder's spec, and how the weights are named."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.rope import NoRope
from banyan.models.family import Keys
from banyan.models.pooling.encoder import ACTIVATIONS, EncoderSpec
from banyan.models.settings import Count, Natural, convert
from banyan.weights.names import Rule, WeightMap


class _Settings(msgspec.Struct, frozen=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    pad_token_id: Natural | None = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError(f"hidden_size does not make {self.num_attention_heads} heads of an even size")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act!r}, which is none of {', '.join(ACTIVATIONS)}")
        if self.is_decoder:
            raise ValueError("is_decoder is set, and this architecture is served as an encoder")


@dataclass(frozen=True)
class EncoderFamily:
    weight_map: WeightMap
    counts_from_padding: bool = False  # positions start after the padding token's id

    def spec(self, config: Keys) -> EncoderSpec:
        settings = convert(config, _Settings, "model settings")
        heads, positions = settings.num_attention_heads, settings.max_position_embeddings
        head_dim = settings.hidden_size // heads
        first = (settings.pad_token_id or 0) + 1 if self.counts_from_padding else 0
        rope = NoRope(head_dim=head_dim, max_position_embeddings=positions, rope_theta=1.0)
        attention = AttentionSpec(
            heads, heads, head_dim, head_dim**-0.5, rope, window=None, qkv_bias=True, output_bias=True, qk_norm=False
        )
        return EncoderSpec(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            intermediate_size=settings.intermediate_size,
            context_length=positions - first,
            layers=settings.num_hidden_layers,
            attention=attention,
            activation=settings.hidden_act,
            norm_eps=settings.layer_norm_eps,
            positions=positions,
            first_position=first,
            segments=settings.type_vocab_size,
        )


BERT = EncoderFamily(
    (
        Rule(r"^bert\.", ""),
        Rule(r"^cls\.|^embeddings\.(position|token_type)_ids$", None),  # pretraining's heads, and saved buffers
        Rule(r"\.gamma$", ".weight"),
        Rule(r"\.beta$", ".bias"),
        Rule(r"\.LayerNorm\.", ".norm."),
        Rule(r"\.attention\.self\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        Rule(r"\.attention\.output\.dense\.", ".attention.o_proj."),
    )
)

ROBERTA = EncoderFamily(
    (
        Rule(r"^roberta\.", ""),
        Rule(r"^(lm_head|pooler)\.", None),
        Rule(r"^classifier\.dense\.", "pooler.dense."),
        Rule(r"^classifier\.out_proj\.", "classifier."),
        *BERT.weight_map,
    ),
    counts_from_padding=True,
)

ENCODERS = {"Bert": BERT, "Roberta": ROBERTA, "XLMRoberta": ROBERTA}  # by the start of an architecture's name
