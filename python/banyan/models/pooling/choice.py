"""Whether a checkpoint pools, and with which head."""

import re

from banyan.hub.checkpoint import read_model_config
from banyan.models.families import ENCODERS, FAMILIES
from banyan.models.families.family import Family, Keys
from banyan.models.families.settings import convert
from banyan.models.pooling.head import LAST_TOKEN, Dense, PoolingHeadSpec, PoolingSpec
from banyan.models.pooling.sentence_files import SentenceFiles, has_pooling_module
from banyan.models.spec import TransformerSpec
from banyan.models.transformer import HEAD
from banyan.protocol.capacity import Pooling
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.names import NameRule, WeightMap

CLASSIFIER = "ForSequenceClassification"
_ARCHITECTURE = re.compile(rf"(.+?)(ForCausalLM|LMHeadModel|Model|ForMaskedLM|{CLASSIFIER})")
_FAMILIES: dict[str, Family] = {
    **{match[1]: family for name, family in FAMILIES.items() if (match := _ARCHITECTURE.fullmatch(name))},
    **ENCODERS,
}


def pools(config: ModelConfig) -> bool:
    stem, ending = _architecture(read_model_config(config))
    headless = stem in _FAMILIES and ending in ("Model", "ForMaskedLM")
    return config.is_embedding or headless or ending == CLASSIFIER or has_pooling_module(config)


def find_pooling_family(config: ModelConfig, keys: Keys) -> Family:
    compatibility.check(config, compatibility.POOLING)
    stem, _ = _architecture(keys)
    if stem not in _FAMILIES:
        raise StartupError(
            f"config.json has the architectures {keys.get('architectures')}. Embedding and classifying need one of "
            f"{', '.join(_FAMILIES)}, followed by Model, ForCausalLM, ForMaskedLM or {CLASSIFIER}."
        )
    if stem not in ENCODERS and keys.get("is_causal") is False:
        raise StartupError("config.json turns is_causal off, and a decoder's attention is always causal here.")
    return _FAMILIES[stem]


def read_pooling(config: ModelConfig, keys: Keys, model: TransformerSpec) -> PoolingSpec:
    files = SentenceFiles.read(config, model.context_length)
    _, ending = _architecture(keys)
    classifies = ending == CLASSIFIER
    if classifies:
        head = _classifier(model, _count_labels(keys))
    else:
        head = files.head or PoolingHeadSpec((LAST_TOKEN if model.is_causal else "cls",), normalize=True)
    padding = keys.get("pad_token_id")
    about = Pooling(
        task="classify" if classifies else "embed",
        size=head.output_size(model.hidden_size),
        whole=not model.is_causal or head.modes != (LAST_TOKEN,),
        normalized=head.normalize,
        max_text_tokens=files.max_seq_length,
        lowercase=files.lowercase,
        prefix=files.prefix,
        padding_id=padding if classifies and model.is_causal and isinstance(padding, int) else None,
        sigmoid=classifies and _has_sigmoid(keys, files),
    )
    return PoolingSpec(head, about)


def pooling_rules(rules: WeightMap, pooling: PoolingSpec, model: TransformerSpec) -> WeightMap:
    if model.is_causal:  # a decoder that was saved without its head lacks the usual prefix
        return NameRule(r"^(embed_tokens|layers|norm)\.", r"model.\g<0>"), *rules, NameRule(rf"^{HEAD}\.", None)
    if pooling.about.task == "embed":
        return *rules, NameRule(r"^pooler\.", None)
    return rules


def _architecture(keys: Keys) -> tuple[str, str]:
    """The name's start, which gives the family, and its ending, which gives the head."""
    names = keys.get("architectures")
    match = _ARCHITECTURE.fullmatch(str(names[0])) if isinstance(names, list) and names else None
    return (match[1], match[2]) if match else ("", "")


def _classifier(model: TransformerSpec, labels: int) -> PoolingHeadSpec:
    if model.is_causal:
        return PoolingHeadSpec((LAST_TOKEN,), (Dense("score", labels, bias=False),))
    pooler = Dense("pooler.dense", model.hidden_size, bias=True, tanh=True)
    return PoolingHeadSpec(("cls",), (pooler, Dense("classifier", labels, bias=True)))


def _count_labels(keys: Keys) -> int:
    names = convert(keys.get("id2label") or {}, Keys, "id2label")
    return len(names) or convert(keys.get("num_labels", 2), int, "num_labels")


def _has_sigmoid(keys: Keys, files: SentenceFiles) -> bool:
    """A cross-encoder's activation has been saved in three places over time."""
    section = convert(keys.get("sentence_transformers") or {}, Keys, "sentence_transformers section")
    name = files.activation or section.get("activation_fn") or keys.get("sbert_ce_default_activation_function")
    kind = str(name or "Sigmoid").rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise StartupError(f"The checkpoint's scores pass through {name}. Supported: Sigmoid and Identity.")
    return kind == "Sigmoid"
