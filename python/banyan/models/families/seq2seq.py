"""T5 and BART: an encoder reads the prompt, and a decoder writes the output while attending across to it.

The decoder starts with `decoder_start_token_id`, and then any `forced_bos_token_id`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

from banyan.hub.checkpoint import locate, read_json, read_model_config
from banyan.layers.block import BlockSpec, LayerSpec
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.cross_attention import CrossAttentionSpec
from banyan.layers.mixers.interface import MixerSpec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.rope import NoRope
from banyan.models.embedding import EMBEDDING, EmbeddingSpec, RelativeBuckets
from banyan.models.families.family import Family, Keys
from banyan.models.families.settings import UNGATED_ACTIVATIONS, Count, Few, convert
from banyan.models.options import choose_context
from banyan.models.spec import LmHeadSpec, TransformerSpec
from banyan.models.transformer import HEAD, HEAD_BIAS
from banyan.protocol.capacity import encoder_kv_length
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule

LONGEST_RELATIVE = 1 << 16  # that --context-length may ask of relative positions, which have no end of their own
NO_HEAD = LmHeadSpec(tied=True)  # an encoder's, which takes no memory


class _T5Keys(msgspec.Struct, frozen=True):
    vocab_size: Count = 32128
    d_model: Count = 512
    d_kv: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31, multiple_of=2)] = 64
    d_ff: Count = 2048
    num_layers: Few = 6
    num_decoder_layers: Few | None = None
    num_heads: Count = 8
    n_positions: Count = 512
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4, lt=1 << 31)] = 32
    relative_attention_max_distance: Count = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: Literal["relu", "gelu", "gelu_new", "gated-gelu", "gated-gelu_new"] = "relu"
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None  # transformers 5's name for what untied embeddings meant

    def __post_init__(self) -> None:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance must exceed half of relative_attention_num_buckets")


class _BartKeys(msgspec.Struct, frozen=True):
    vocab_size: Count = 50265
    d_model: Count = 1024
    max_position_embeddings: Count = 1024
    encoder_layers: Few = 12
    decoder_layers: Few = 12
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
        if self.activation_function not in UNGATED_ACTIVATIONS:
            known = ", ".join(UNGATED_ACTIVATIONS)
            raise ValueError(f"activation_function {self.activation_function!r} is none of {known}")


def _attention(heads: int, head_dim: int, scale: float, positions: int, bias: bool) -> AttentionSpec:
    rope = NoRope(head_dim=head_dim, max_position_embeddings=positions, rope_theta=1.0)
    return AttentionSpec(heads, heads, head_dim, scale, rope, qkv_bias=bias, output_bias=bias)


def _layers(
    count: int, attention: AttentionSpec, mlp: MlpSpec, *, crosses: bool, norm_first: bool
) -> tuple[LayerSpec, ...]:
    layers = []
    for index in range(count):
        mixers: dict[str, MixerSpec] = {"self_attn": replace(attention, causal=crosses)}
        if crosses:  # each layer then has two caches
            mixers["cross_attn"] = CrossAttentionSpec(replace(attention, relative_bias=False), shares=2 * index)
        mixers["mlp"] = mlp
        if norm_first:
            blocks = (BlockSpec(name, mixer, input_norm=f"{name}.norm") for name, mixer in mixers.items())
        else:
            blocks = (BlockSpec(name, mixer, post_norm=f"{name}.norm") for name, mixer in mixers.items())
        layers.append(tuple(blocks))
    return tuple(layers)


def _t5(config: Keys) -> TransformerSpec:
    keys = convert(config, _T5Keys, "model settings")
    attention = replace(_attention(keys.num_heads, keys.d_kv, 1.0, keys.n_positions, bias=False), relative_bias=True)
    if keys.feed_forward_proj.startswith("gated"):
        mlp = MlpSpec(keys.d_ff, "gelu_tanh")
    else:
        mlp = MlpSpec(keys.d_ff, UNGATED_ACTIVATIONS[keys.feed_forward_proj], gated=False)
    buckets = RelativeBuckets(keys.relative_attention_num_buckets, keys.relative_attention_max_distance)
    encoder = TransformerSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.d_model,
        context_length=keys.n_positions,
        norm_eps=keys.layer_norm_epsilon,
        layers=_layers(keys.num_layers, attention, mlp, crosses=False, norm_first=True),
        embedding=EmbeddingSpec(buckets=buckets),
        head=NO_HEAD,
        module="encoder",
    )
    scales = keys.tie_word_embeddings if keys.scale_decoder_outputs is None else keys.scale_decoder_outputs
    return replace(
        encoder,
        layers=_layers(keys.num_decoder_layers or keys.num_layers, attention, mlp, crosses=True, norm_first=True),
        head=LmHeadSpec(tied=scales, input_scale=keys.d_model**-0.5 if scales else 1.0),
        module="decoder",
        encoder=encoder,
    )


def _bart(config: Keys) -> TransformerSpec:
    keys = convert(config, _BartKeys, "model settings")
    head_dim = keys.d_model // keys.decoder_attention_heads
    positions = keys.max_position_embeddings
    attention = _attention(keys.decoder_attention_heads, head_dim, head_dim**-0.5, positions, bias=True)
    encoder_mlp = MlpSpec(keys.encoder_ffn_dim, UNGATED_ACTIVATIONS[keys.activation_function], bias=True, gated=False)
    decoder_mlp = replace(encoder_mlp, width=keys.decoder_ffn_dim)
    embedding = EmbeddingSpec(
        scale=keys.d_model**0.5 if keys.scale_embedding else 1.0,
        learned_positions=range(2, positions + 2),
        normed=True,
    )
    encoder = TransformerSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.d_model,
        context_length=positions,
        norm_eps=1e-5,
        layers=_layers(keys.encoder_layers, attention, encoder_mlp, crosses=False, norm_first=False),
        embedding=embedding,
        head=NO_HEAD,
        module="encoder",
        layer_norms=True,
        final_norm=False,
    )
    return replace(
        encoder,
        layers=_layers(keys.decoder_layers, attention, decoder_mlp, crosses=True, norm_first=False),
        head=LmHeadSpec(tied=keys.tie_word_embeddings),
        module="decoder",
        encoder=encoder,
    )


@dataclass(frozen=True, kw_only=True)
class Seq2SeqFamily(Family):
    read_spec: Callable[[Keys], TransformerSpec]

    def spec(self, config: Keys) -> TransformerSpec:
        return self.read_spec(config)

    def with_context(self, spec: TransformerSpec, requested: int | None) -> TransformerSpec:
        """The prompt and the output may each be that long, and a slot holds both."""
        assert spec.encoder is not None
        trained = spec.encoder.context_length
        longest = choose_context(requested or trained, LONGEST_RELATIVE if spec.embedding.buckets else trained)
        encoder = replace(spec.encoder, context_length=longest)
        return replace(spec, encoder=encoder, context_length=encoder_kv_length(longest) + longest)

    def with_checkpoint(self, spec: TransformerSpec, weights: Weights, config: ModelConfig) -> TransformerSpec:
        embedding = f"{EMBEDDING}.weight"
        for stack in "encoder", "decoder":  # the one embedding is saved under any of its names
            weights.tie(f"{stack}.embed_tokens.weight", embedding)
        may_tie = spec.head.tied or not weights.is_stored(f"{HEAD}.weight")
        tied = may_tie and weights.tie(f"{HEAD}.weight", embedding)
        head = replace(spec.head, tied=tied, bias=weights.is_stored(HEAD_BIAS))
        return replace(spec, head=head, start_ids=_start_ids(config, spec.vocab_size))


def _start_ids(config: ModelConfig, vocab_size: int) -> tuple[int, ...]:
    generation = read_json(locate(config.model_path, config) / "generation_config.json")
    keys = read_model_config(config)
    keys |= {name: value for name, value in generation.items() if value is not None}
    keys |= config.json_model_override_args or {}
    names = ["decoder_start_token_id"]
    if keys.get("forced_bos_token_id") is not None:
        names.append("forced_bos_token_id")
    for name in names:
        if type(keys.get(name)) is not int or not 0 <= keys[name] < vocab_size:
            raise StartupError(
                f"The checkpoint's {name} is {keys.get(name)!r}, and must be a token id under {vocab_size:,}. "
                "Set it with --json-model-override-args."
            )
    return tuple(keys[name] for name in names)


T5 = Seq2SeqFamily(
    read_spec=_t5,
    weight_map=(
        NameRule(r"^shared\.", f"{EMBEDDING}."),
        NameRule(r"\.EncDecAttention\.relative_attention_bias\.", None),  # early checkpoints hold one, and never use it
        NameRule(r"\.block\.0\.layer\.0\.SelfAttention(\.relative_attention_bias\.)", r"\1"),
        NameRule(r"\.final_layer_norm\.", ".norm."),
        NameRule(r"\.block\.", ".layers."),
        NameRule(r"\.layer\.0\.(SelfAttention\.)?", ".self_attn."),
        NameRule(r"^(decoder\.layers\.\d+)\.layer\.1\.(EncDecAttention\.)?", r"\1.cross_attn."),
        NameRule(r"\.layer\.[12]\.(DenseReluDense\.)?", ".mlp."),
        NameRule(r"\.([qkvo])\.", r".\1_proj."),
        NameRule(r"\.layer_norm\.", ".norm."),
        NameRule(r"\.wi_0\.", ".gate_proj."),
        NameRule(r"\.wi(_1)?\.", ".up_proj."),
        NameRule(r"\.wo\.", ".down_proj."),
    ),
)

BART = Seq2SeqFamily(
    read_spec=_bart,
    weight_map=(
        NameRule(r"^model\.", ""),
        NameRule(r"^shared\.", f"{EMBEDDING}."),
        NameRule(r"^(en|de)coder\.version$", None),
        NameRule(r"\.layernorm_embedding\.", ".embed_norm."),
        NameRule(r"\.encoder_attn", ".cross_attn"),
        NameRule(r"\.final_layer_norm\.", ".mlp.norm."),
        NameRule(r"_attn_layer_norm\.", "_attn.norm."),
        NameRule(r"\.out_proj\.", ".o_proj."),
        NameRule(r"\.fc1\.", ".mlp.up_proj."),
        NameRule(r"\.fc2\.", ".mlp.down_proj."),
    ),
)
