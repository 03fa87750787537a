"""The encoder-decoder families: how config.json becomes a spec, and how the weights are named."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.rope import NoRope
from banyan.models.family import Keys
from banyan.models.pooling.encoder import ACTIVATIONS
from banyan.models.seq2seq.model import Buckets, Seq2SeqSpec, StackSpec
from banyan.models.settings import Count, convert
from banyan.weights.names import Rule, WeightMap


class Seq2SeqFamily(NamedTuple):
    spec: Callable[[Keys], Seq2SeqSpec]
    weight_map: WeightMap


class _T5(msgspec.Struct, frozen=True):
    vocab_size: Count = 32128
    d_model: Count = 512
    d_kv: Annotated[int, msgspec.Meta(gt=0, multiple_of=2)] = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    n_positions: Count = 512
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4)] = 32
    relative_attention_max_distance: Count = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: Literal["relu", "gelu", "gelu_new", "gated-gelu", "gated-gelu_new"] = "relu"
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None  # transformers 5's name for what untied embeddings meant

    def __post_init__(self) -> None:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance must exceed half of relative_attention_num_buckets")


class _Bart(msgspec.Struct, frozen=True):
    vocab_size: Count = 50265
    d_model: Count = 1024
    max_position_embeddings: Count = 1024
    encoder_layers: Count = 12
    decoder_layers: Count = 12
    encoder_ffn_dim: Count = 4096
    decoder_ffn_dim: Count = 4096
    encoder_attention_heads: Count = 16
    decoder_attention_heads: Count = 16
    activation_function: str = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.encoder_attention_heads != self.decoder_attention_heads:
            raise ValueError("encoder_attention_heads and decoder_attention_heads must be equal")
        if self.d_model % (2 * self.decoder_attention_heads):
            raise ValueError(f"d_model does not make {self.decoder_attention_heads} heads of an even size")
        if self.activation_function not in ACTIVATIONS:
            raise ValueError(f"activation_function {self.activation_function!r} is none of {', '.join(ACTIVATIONS)}")


def _attention(heads: int, head_dim: int, scale: float, positions: int, bias: bool) -> AttentionSpec:
    rope = NoRope(head_dim=head_dim, max_position_embeddings=positions, rope_theta=1.0)
    return AttentionSpec(heads, heads, head_dim, scale, rope, None, qkv_bias=bias, output_bias=bias, qk_norm=False)


def _t5(config: Keys) -> Seq2SeqSpec:
    its = convert(config, _T5, "model settings")
    scales = its.tie_word_embeddings if its.scale_decoder_outputs is None else its.scale_decoder_outputs
    return Seq2SeqSpec(
        vocab_size=its.vocab_size,
        hidden_size=its.d_model,
        max_tokens=its.n_positions,
        encoder=StackSpec(its.num_layers, its.d_ff),
        decoder=StackSpec(its.num_decoder_layers or its.num_layers, its.d_ff),
        attention=_attention(its.num_heads, its.d_kv, 1.0, its.n_positions, bias=False),
        activation=its.feed_forward_proj,
        norm_eps=its.layer_norm_epsilon,
        norm_first=True,
        gated=its.feed_forward_proj.startswith("gated"),
        buckets=Buckets(its.relative_attention_num_buckets, its.relative_attention_max_distance),
        logit_scale=its.d_model**-0.5 if scales else 1.0,
        tied_head=scales,
    )


def _bart(config: Keys) -> Seq2SeqSpec:
    its = convert(config, _Bart, "model settings")
    heads, positions = its.decoder_attention_heads, its.max_position_embeddings
    return Seq2SeqSpec(
        vocab_size=its.vocab_size,
        hidden_size=its.d_model,
        max_tokens=positions,
        encoder=StackSpec(its.encoder_layers, its.encoder_ffn_dim),
        decoder=StackSpec(its.decoder_layers, its.decoder_ffn_dim),
        attention=_attention(heads, its.d_model // heads, (its.d_model // heads) ** -0.5, positions, bias=True),
        activation=its.activation_function,
        norm_eps=1e-5,
        norm_first=False,
        learned_positions=range(2, positions + 2),
        embedding_scale=its.d_model**0.5 if its.scale_embedding else 1.0,
        tied_head=its.tie_word_embeddings,
    )


T5 = Seq2SeqFamily(
    _t5,
    (
        Rule(r"\.EncDecAttention\.relative_attention_bias\.", None),  # early checkpoints hold one, and never use it
        Rule(r"\.block\.0\.layer\.0\.SelfAttention(\.relative_attention_bias\.)", r"\1"),
        Rule(r"\.final_layer_norm\.", ".norm."),
        Rule(r"\.block\.", ".layers."),
        Rule(r"\.layer\.0\.(SelfAttention\.)?", ".self_attn."),
        Rule(r"^(decoder\.layers\.\d+)\.layer\.1\.(EncDecAttention\.)?", r"\1.cross_attn."),
        Rule(r"\.layer\.[12]\.(DenseReluDense\.)?", ".mlp."),
        Rule(r"\.([qkvo])\.", r".\1_proj."),
        Rule(r"\.layer_norm\.", ".norm."),
        Rule(r"\.wi_0\.", ".gate_proj."),
        Rule(r"\.wi(_1)?\.", ".up_proj."),
        Rule(r"\.wo\.", ".down_proj."),
    ),
)

BART = Seq2SeqFamily(
    _bart,
    (
        Rule(r"^model\.", ""),
        Rule(r"^(en|de)coder\.version$", None),
        Rule(r"\.layernorm_embedding\.", ".norm."),
        Rule(r"\.encoder_attn", ".cross_attn"),
        Rule(r"\.final_layer_norm\.", ".mlp.norm."),
        Rule(r"_attn_layer_norm\.", "_attn.norm."),
        Rule(r"\.out_proj\.", ".o_proj."),
        Rule(r"\.fc1\.", ".mlp.up_proj."),
        Rule(r"\.fc2\.", ".mlp.down_proj."),
    ),
)

SEQ2SEQ_FAMILIES = {"T5ForConditionalGeneration": T5, "T5WithLMHeadModel": T5, "BartForConditionalGeneration": BART}
