"""Muse Glimmer's text model: sandwich norms, gated attention, and full layers without rope among windowed ones."""

from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from banyan.layers.block import LayerSpec
from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.attention_variants import SeparateGateSpec
from banyan.layers.rope import Positive
from banyan.models.embedding import EmbeddingSpec
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Keys
from banyan.models.families.settings import Few, convert
from banyan.models.spec import TransformerSpec
from banyan.weights.names import LLAMA_WEIGHTS, NameRule, add_one, text_model_rules

FULL_ATTENTION_INTERVAL = 4  # counted from the last layer, where config.json has no lists


class _MuseKeys(msgspec.Struct, frozen=True):
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    post_norm_eps: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 1e-8


@dataclass(frozen=True)
class MuseKeys(DecoderKeys):
    own: _MuseKeys


@dataclass(frozen=True, kw_only=True)
class MuseFamily(DecoderFamily):
    def spec(self, config: Keys) -> TransformerSpec:
        spec = super().spec(config)
        head = replace(spec.head, logit_scale=self.read_keys(config).own.output_multiplier)
        return replace(spec, embedding=EmbeddingSpec(unit_rms=True), head=head)

    def flatten(self, config: Keys) -> Keys:
        keys = super().flatten(config)
        num_layers = convert(keys.get("num_hidden_layers"), Few, "num_hidden_layers")
        slides = [(num_layers - 1 - index) % FULL_ATTENTION_INTERVAL != 0 for index in range(num_layers)]
        if not keys.get("layer_types"):
            keys["layer_types"] = ["sliding_attention" if layer else "full_attention" for layer in slides]
        # The reference model takes theta from rope_parameters, and from this list only whether a layer has rope.
        thetas = convert(keys.get("layer_rope_theta") or [], list[float], "layer_rope_theta")
        keys["no_rope_layers"] = [int(bool(has_rope)) for has_rope in thetas or slides]
        return keys

    def read_keys(self, config: Keys) -> MuseKeys:
        own = convert(self.flatten(config), _MuseKeys, "model settings")
        return MuseKeys(**vars(super().read_keys(config)), own=own)

    def attention(self, keys: DecoderKeys, index: int) -> AttentionSpec:
        assert isinstance(keys, MuseKeys)
        plain = super().attention(keys, index)
        return SeparateGateSpec(**vars(replace(plain, scale=plain.scale * keys.own.qk_scale_factor)))

    def layer(self, keys: DecoderKeys, index: int) -> LayerSpec:
        assert isinstance(keys, MuseKeys)
        return tuple(replace(block, output_norm_eps=keys.own.post_norm_eps) for block in super().layer(keys, index))


MUSE_GLIMMER = MuseFamily(
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
        "no_rope_layers": None,
    },
    fixed={"mlp_bias": False},
    spellings={"hidden_activation": "hidden_act"},
    section="text_config",
    weight_map=(
        *text_model_rules("vision_tower", "vision_adapter", "vision_projection"),
        *LLAMA_WEIGHTS,
        NameRule(r"layernorm\.weight$", relayout=add_one),
    ),
    gated_attention=True,
    sandwich_norms=True,
)
