"""Ministral 3 and Devstral 2, and the text model of a Mistral 3 checkpoint, which is that or a plain Mistral."""

from dataclasses import dataclass, replace

import msgspec

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.attention_variants import QueryScalingSpec
from banyan.models.families.decoder import DecoderFamily, DecoderKeys
from banyan.models.families.family import Family, Keys
from banyan.models.families.llama import MISTRAL
from banyan.models.families.settings import NO_BIASES, Count, convert
from banyan.models.spec import TransformerSpec
from banyan.models.transformer import HEAD
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import LLAMA_WEIGHTS, text_model_rules


class _QueryScalingKeys(msgspec.Struct, frozen=True):
    llama_4_scaling_beta: float
    original_max_position_embeddings: Count


@dataclass(frozen=True, kw_only=True)
class Ministral3Family(DecoderFamily):
    def attention(self, keys: DecoderKeys, index: int) -> AttentionSpec:
        plain = super().attention(keys, index)
        rope = (keys.common.rope_parameters or {}) | (keys.common.rope_scaling or {})
        if not rope.get("llama_4_scaling_beta"):
            return plain
        own = convert(rope, _QueryScalingKeys, "rope settings")
        trained_context = own.original_max_position_embeddings
        return QueryScalingSpec(**vars(plain), beta=own.llama_4_scaling_beta, trained_context=trained_context)


MINISTRAL3 = Ministral3Family(
    defaults={
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    fixed=NO_BIASES | {"layer_types": None},
)

_TEXT_FAMILIES = {"mistral": MISTRAL, "ministral3": MINISTRAL3}


@dataclass(frozen=True, kw_only=True)
class Mistral3Family(Family):
    def spec(self, config: Keys) -> TransformerSpec:
        model_type = str(convert(config.get("text_config") or {}, Keys, "text_config").get("model_type", "mistral"))
        if model_type not in _TEXT_FAMILIES:
            supported = ", ".join(_TEXT_FAMILIES)
            raise StartupError(f"The text model in config.json is of the type {model_type!r}. Supported: {supported}.")
        return replace(_TEXT_FAMILIES[model_type], section="text_config").spec(config)

    def with_checkpoint(self, spec: TransformerSpec, weights: Weights, config: ModelConfig) -> TransformerSpec:
        """Its config.json need not say whether the head is tied, so a checkpoint without a head is taken as tied."""
        if weights.sources and not weights.is_stored(f"{HEAD}.weight"):
            spec = replace(spec, head=replace(spec.head, tied=True))
        return super().with_checkpoint(spec, weights, config)


MISTRAL3_TEXT_PART = Mistral3Family(
    weight_map=(*text_model_rules("vision_tower", "multi_modal_projector"), *LLAMA_WEIGHTS)
)
