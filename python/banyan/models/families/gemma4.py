"""Gemma 4's text models.

Beside Gemma 3's sandwich norms, full layers have larger heads, values are normed, and a scalar ends each layer.
26B-A4B has experts beside its MLP. The small models have per-layer embeddings, and their last layers share KV.
"""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec
from msgspec import structs

from banyan.layers.block import BlockSpec, LayerSpec, ParallelBlocksSpec
from banyan.layers.mixers.attention import AttentionSpec, KVSource
from banyan.layers.mixers.per_layer_input import PerLayerInputSpec
from banyan.models.embedding import PerLayerEmbeddingSpec
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Keys
from banyan.models.families.settings import ACTIVATIONS, Count, LayerType, Natural, convert
from banyan.models.spec import TransformerSpec
from banyan.settings.config import StartupError
from banyan.weights.names import LLAMA_WEIGHTS, NameRule, divide_by_root_size, text_model_rules

FULL_ATTENTION_INTERVAL = 6  # where layer_types is absent
DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _LayerOverrides(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Gemma4Keys(msgspec.Struct, frozen=True):
    attention_k_eq_v: bool = False
    # Full layers' heads are given by the next two, or in newer files for each layer by its number.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _LayerOverrides] | None = None
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262_144
    use_bidirectional_attention: Literal["vision"] | None = None  # within an image, in the layers that slide
    pad_token_id: Natural | None = 0


@dataclass(frozen=True)
class Gemma4Keys(DecoderKeys):
    own: _Gemma4Keys

    @property
    def first_sharing_layer(self) -> int:
        return self.common.num_hidden_layers - self.own.num_kv_shared_layers


@dataclass(frozen=True, kw_only=True)
class Gemma4Family(DecoderFamily):
    def spec(self, config: Keys) -> TransformerSpec:
        spec = super().spec(config)
        own = self.read_keys(config).own
        if not own.hidden_size_per_layer_input:
            return spec
        if own.vocab_size_per_layer_input < spec.vocab_size:
            raise StartupError(f"vocab_size_per_layer_input in config.json must be {spec.vocab_size:,} or more.")
        per_layer = PerLayerEmbeddingSpec(
            own.vocab_size_per_layer_input, own.hidden_size_per_layer_input, own.pad_token_id or 0
        )
        return replace(spec, embedding=replace(spec.embedding, per_layer=per_layer))

    def flatten(self, config: Keys) -> Keys:
        keys = super().flatten(config)
        keys["rope_parameters"] = keys.get("rope_parameters") or DEFAULT_ROPE
        if not keys.get("enable_moe_block"):
            keys["num_experts"] = None
        return keys

    def read_keys(self, config: Keys) -> Gemma4Keys:
        own = convert(self.flatten(config), _Gemma4Keys, "model settings")
        return Gemma4Keys(**vars(super().read_keys(config)), own=own)

    def layer_type(self, keys: DecoderKeys, index: int) -> LayerType:
        is_last = index == keys.common.num_hidden_layers - 1
        return "full_attention" if is_last else super().layer_type(keys, index)

    def attention(self, keys: DecoderKeys, index: int) -> AttentionSpec:
        assert isinstance(keys, Gemma4Keys)
        is_full = self.layer_type(keys, index) == "full_attention"
        overrides = _overrides(keys.own, index, is_full)
        sizes = {name: size for name, size in structs.asdict(overrides).items() if size}
        common = convert(structs.asdict(keys.common) | sizes, type(keys.common), f"settings of layer {index}")
        return replace(
            super().attention(replace(keys, common=common), index),
            v_norm=True,
            k_eq_v=is_full and keys.own.attention_k_eq_v,
            bidirectional_images=not is_full and keys.own.use_bidirectional_attention == "vision",
            kv_source=self._kv_source(keys, index),
        )

    def layer(self, keys: DecoderKeys, index: int) -> LayerSpec:
        assert isinstance(keys, Gemma4Keys)
        mlp = self.mlp(keys)
        if keys.own.use_double_wide_mlp and index >= keys.first_sharing_layer:
            mlp = replace(mlp, width=2 * mlp.width)
        feed_forward = BlockSpec("mlp", mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        if keys.moe:
            moe = replace(self.moe(keys), router_norm=True, expert_scales=True)
            dense = replace(feed_forward, output_norm="post_feedforward_layernorm_1")
            sparse = BlockSpec("moe", moe, "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
            feed_forward = BlockSpec("", ParallelBlocksSpec((dense, sparse)), output_norm="post_feedforward_layernorm")

        attention = BlockSpec("self_attn", self.attention(keys, index), "input_layernorm", "post_attention_layernorm")
        blocks = [attention, feed_forward]
        if keys.own.hidden_size_per_layer_input:
            mixer = PerLayerInputSpec(keys.own.hidden_size_per_layer_input, ACTIVATIONS[keys.common.hidden_act])
            blocks.append(BlockSpec("", mixer, output_norm="post_per_layer_input_norm"))
        blocks[-1] = replace(blocks[-1], stream_scale="layer_scalar")
        return tuple(blocks)

    def _kv_source(self, keys: Gemma4Keys, index: int) -> KVSource | None:
        """The last layer of the same type that has KV of its own."""
        if index < keys.first_sharing_layer:
            return None
        layer_type = self.layer_type(keys, index)
        for source in reversed(range(keys.first_sharing_layer)):
            if self.layer_type(keys, source) == layer_type:
                return KVSource(cache_index=source, module=f"model.layers.{source}.self_attn")
        raise StartupError(
            f"num_kv_shared_layers in config.json is {keys.own.num_kv_shared_layers}, which leaves layer {index} no "
            f"earlier {layer_type} layer to share KV with."
        )


def _overrides(own: _Gemma4Keys, index: int, is_full: bool) -> _LayerOverrides:
    if own.per_layer_config is not None:
        by_number = {number.lstrip("0") or "0": layer for number, layer in own.per_layer_config.items()}
        return by_number.get(str(index), _LayerOverrides())
    if not is_full:
        return _LayerOverrides()
    return _LayerOverrides(own.global_head_dim, own.num_global_key_value_heads if own.attention_k_eq_v else None)


GEMMA4 = Gemma4Family(
    defaults={
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "final_logit_softcapping": None,
        "num_experts": None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": None,
    },
    fixed={"mlp_bias": False, "use_qk_norm": True, "scale_attn_weights": False},
    spellings={"hidden_activation": "hidden_act", "top_k_experts": "num_experts_per_tok"},
    section="text_config",
    slides=lambda keys, layer: (layer + 1) % FULL_ATTENTION_INTERVAL != 0,
    weight_map=(
        *LLAMA_WEIGHTS,
        *text_model_rules("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
        NameRule(r"(\.moe)?\.experts\.", ".moe.experts."),
        NameRule(r"\.router\.proj\.", ".moe.gate."),
        NameRule(r"\.router\.scale$", ".moe.gate.norm.weight", divide_by_root_size),
        NameRule(r"\.router\.per_expert_scale$", ".moe.gate.per_expert_scale"),
    ),
    scaled_embedding=True,
)
