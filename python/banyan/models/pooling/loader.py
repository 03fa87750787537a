"""Decides whether a checkpoint pools, and builds its model and its head."""

import re
from dataclasses import dataclass, replace

import torch

from banyan.hub.checkpoint import read_model_config
from banyan.models.families import FAMILIES
from banyan.models.family import Family, Keys
from banyan.models.interface import Model
from banyan.models.load import allocating, choose_context, choose_dtype
from banyan.models.pooling.encoder import Encoder, EncoderSpec
from banyan.models.pooling.encoder_families import ENCODERS, EncoderFamily
from banyan.models.pooling.head import LAST_TOKEN, Dense, Head, HeadSpec
from banyan.models.pooling.sentence_files import SentenceFiles, dense_tensors, has_pooling_module
from banyan.models.settings import convert
from banyan.models.transformer import HEAD, Decoder
from banyan.protocol.capacity import Pooling
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import Rule, WeightMap

CLASSIFIER = "ForSequenceClassification"
_ARCHITECTURE = re.compile(rf"(.+?)(ForCausalLM|LMHeadModel|Model|ForMaskedLM|{CLASSIFIER})")
_FAMILIES: dict[str, Family | EncoderFamily] = {
    **{match[1]: family for name, family in FAMILIES.items() if (match := _ARCHITECTURE.fullmatch(name))},
    **ENCODERS,
}


@dataclass(frozen=True)
class Pooled:
    model: Model
    head: Head
    about: Pooling

    @property
    def bidirectional(self) -> bool:
        return isinstance(self.model, Encoder)


def pools(config: ModelConfig) -> bool:
    stem, ending = _architecture(read_model_config(config))
    headless = stem in _FAMILIES and ending in ("Model", "ForMaskedLM")
    return config.is_embedding or headless or ending == CLASSIFIER or has_pooling_module(config)


def load_pooled(config: ModelConfig, device: torch.device) -> Pooled:
    keys = read_model_config(config)
    family, classifies = _find_family(config, keys), _architecture(keys)[1] == CLASSIFIER
    spec = family.spec(keys)
    files = SentenceFiles.read(config, spec.context_length)
    is_encoder = isinstance(spec, EncoderSpec)
    if classifies:
        head_spec = _classifier(is_encoder, spec.hidden_size, _count_labels(keys))
    else:
        head_spec = files.head or HeadSpec(("cls" if is_encoder else LAST_TOKEN,), normalize=True)

    context = choose_context(config.context_length, spec.context_length)
    # An encoder that names no type was trained in float32, which float16 follows more closely than bfloat16 does.
    dtype = choose_dtype(config.dtype, {"torch_dtype": "float16"} | keys if is_encoder else keys, device)
    if isinstance(spec, EncoderSpec):
        rules = family.weight_map if classifies else (*family.weight_map, Rule(r"^pooler\.", None))
    else:
        rules = _without_logits(family.weight_map, range(len(spec.layers), len(spec.layers) + spec.draft_layers))
    parameters = Weights(config, keys, rules, dtype, device, context)
    if not classifies and config.load_format != "dummy":
        parameters.sources |= dense_tensors(config, head_spec)
    model: Model
    with allocating(dtype, device):
        if isinstance(spec, EncoderSpec):
            model = Encoder(replace(spec, context_length=context), parameters)
        else:  # a tied head takes no memory
            model = Decoder(replace(spec, context_length=context, tied_head=True), parameters)
        head = Head(head_spec, spec.hidden_size, parameters)
        parameters.load()

    padding = keys.get("pad_token_id")
    about = Pooling(
        task="classify" if classifies else "embed",
        size=head.size,
        whole=is_encoder or head_spec.modes != (LAST_TOKEN,),
        normalized=head_spec.normalize,
        max_text_tokens=files.max_seq_length,
        lowercase=files.lowercase,
        prefix=files.prefix,
        padding_id=padding if classifies and not is_encoder and isinstance(padding, int) else None,
        sigmoid=classifies and _has_sigmoid(keys, files),
    )
    return Pooled(model, head, about)


def _architecture(keys: Keys) -> tuple[str, str]:
    """The name's start, which gives the family, and its ending, which gives the head."""
    names = keys.get("architectures")
    match = _ARCHITECTURE.fullmatch(str(names[0])) if isinstance(names, list) and names else None
    return (match[1], match[2]) if match else ("", "")


def _find_family(config: ModelConfig, keys: Keys) -> Family | EncoderFamily:
    compatibility.check(config, compatibility.POOLING)
    if (family := _FAMILIES.get(_architecture(keys)[0])) is None:
        raise StartupError(
            f"config.json has the architectures {keys.get('architectures')}. Embedding and classifying need one of "
            f"{', '.join(_FAMILIES)}, followed by Model, ForCausalLM, ForMaskedLM or {CLASSIFIER}."
        )
    if isinstance(family, Family) and keys.get("is_causal") is False:
        raise StartupError("config.json turns is_causal off, and a decoder's attention is always causal here.")
    return family


def _classifier(is_encoder: bool, hidden_size: int, labels: int) -> HeadSpec:
    if is_encoder:
        pooler = Dense("pooler.dense", hidden_size, bias=True, tanh=True)
        return HeadSpec(("cls",), (pooler, Dense("classifier", labels, bias=True)))
    return HeadSpec((LAST_TOKEN,), (Dense("score", labels, bias=False),))


def _count_labels(keys: Keys) -> int:
    names = convert(keys.get("id2label") or {}, Keys, "id2label")
    return len(names) or convert(keys.get("num_labels", 2), int, "num_labels")


def _without_logits(rules: WeightMap, draft_layers: range) -> WeightMap:
    """For a decoder's weights, which lack their usual prefix if it was saved without a head."""
    unused = [rf"^{HEAD}\.", *(rf"^model\.layers\.{index}\." for index in draft_layers)]
    return Rule(r"^(embed_tokens|layers|norm)\.", r"model.\g<0>"), *rules, Rule("|".join(unused), None)


def _has_sigmoid(keys: Keys, files: SentenceFiles) -> bool:
    """A cross-encoder's activation has been saved in three places over time."""
    section = convert(keys.get("sentence_transformers") or {}, Keys, "sentence_transformers section")
    name = files.activation or section.get("activation_fn") or keys.get("sbert_ce_default_activation_function")
    kind = str(name or "Sigmoid").rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise StartupError(f"The checkpoint's scores pass through {name}. Supported: Sigmoid and Identity.")
    return kind == "Sigmoid"
