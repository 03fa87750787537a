"""The text part of a vision checkpoint, as one of our families."""

from collections.abc import Mapping
from dataclasses import replace

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from banyan.media.families import VisionFamily
from banyan.media.settings import read_settings
from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.family import Family, Keys
from banyan.settings.config import StartupError
from banyan.weights.names import NameRule


def text_family(vision: VisionFamily, keys: Keys, families: Mapping[str, Family]) -> DecoderFamily:
    settings = read_settings(keys)
    text = settings.text_config
    family = families.get(vision.decoder or str(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type)))
    if not isinstance(family, DecoderFamily):
        raise StartupError(f"The text model in config.json is of the type {text.model_type!r}, which has no family.")
    read = text.to_dict() | {
        "tie_word_embeddings": getattr(settings, "tie_word_embeddings", False),
        "rope_scaling": None,
    }
    rules = (
        NameRule(vision.tower, None),
        NameRule(vision.text, "model."),
        NameRule(r"^language_model\.lm_head\.", "lm_head."),
    )
    return replace(family, section="text_config", fixed=read | family.fixed, weight_map=(*rules, *family.weight_map))
