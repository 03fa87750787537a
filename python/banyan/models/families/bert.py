"""BERT and RoBERTa: learned positions and segments, attention in both directions, and a norm after each block.

RoBERTa's <pad> within a text takes a position like any other token, where transformers gives it none.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec

from banyan.layers.block import BlockSpec
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.rope import NoRope
from banyan.models.embedding import EMBEDDING, EmbeddingSpec
from banyan.models.families.family import Family, Keys
from banyan.models.families.settings import UNGATED_ACTIVATIONS, Count, Few, Natural, convert
from banyan.models.spec import TransformerSpec
from banyan.weights.names import NameRule


class _BertKeys(msgspec.Struct, frozen=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Few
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
        if self.hidden_act not in UNGATED_ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act!r}, which is none of {', '.join(UNGATED_ACTIVATIONS)}")
        if self.is_decoder:
            raise ValueError("is_decoder is set, and this architecture is served as an encoder")


@dataclass(frozen=True, kw_only=True)
class BertFamily(Family):
    # An encoder that names no type was trained in float32, which float16 follows more closely than bfloat16 does.
    default_dtype: str = "float16"
    counts_from_padding: bool = False  # positions start after the padding token's id

    def spec(self, config: Keys) -> TransformerSpec:
        keys = convert(config, _BertKeys, "model settings")
        heads = keys.num_attention_heads
        head_dim = keys.hidden_size // heads
        first_position = (keys.pad_token_id or 0) + 1 if self.counts_from_padding else 0
        positions = range(first_position, keys.max_position_embeddings)
        attention = AttentionSpec(
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=NoRope(head_dim=head_dim, max_position_embeddings=positions.stop, rope_theta=1.0),
            qkv_bias=True,
            output_bias=True,
            causal=False,
        )
        mlp = MlpSpec(keys.intermediate_size, UNGATED_ACTIVATIONS[keys.hidden_act], bias=True, gated=False)
        layer = (
            BlockSpec("attention", attention, post_norm="attention.output.norm"),
            BlockSpec("mlp", mlp, post_norm="output.norm"),
        )
        return TransformerSpec(
            vocab_size=keys.vocab_size,
            hidden_size=keys.hidden_size,
            context_length=len(positions),
            norm_eps=keys.layer_norm_eps,
            layers=(layer,) * keys.num_hidden_layers,
            embedding=EmbeddingSpec(learned_positions=positions, segments=keys.type_vocab_size, normed=True),
            module="encoder",
            layer_norms=True,
            final_norm=False,
        )


BERT = BertFamily(
    weight_map=(
        NameRule(r"^bert\.", ""),
        NameRule(r"^cls\.|^embeddings\.(position|token_type)_ids$", None),  # pretraining's heads, and saved buffers
        NameRule(r"\.gamma$", ".weight"),
        NameRule(r"\.beta$", ".bias"),
        NameRule(r"\.LayerNorm\.", ".norm."),
        NameRule(r"^embeddings\.word_embeddings\.", f"{EMBEDDING}."),
        NameRule(r"^embeddings\.position_embeddings\.", "encoder.embed_positions."),
        NameRule(r"^embeddings\.token_type_embeddings\.", "encoder.embed_segments."),
        NameRule(r"^embeddings\.norm\.", "encoder.embed_norm."),
        NameRule(r"^encoder\.layer\.", "encoder.layers."),
        NameRule(r"\.attention\.self\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        NameRule(r"\.attention\.output\.dense\.", ".attention.o_proj."),
        NameRule(r"\.intermediate\.dense\.", ".mlp.up_proj."),
        NameRule(r"\.output\.dense\.", ".mlp.down_proj."),
    )
)

ROBERTA = BertFamily(
    weight_map=(
        NameRule(r"^roberta\.", ""),
        NameRule(r"^(lm_head|pooler)\.", None),
        NameRule(r"^classifier\.dense\.", "pooler.dense."),
        NameRule(r"^classifier\.out_proj\.", "classifier."),
        *BERT.weight_map,
    ),
    counts_from_padding=True,
)
