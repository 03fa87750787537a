"""Has transformers load a checkpoint, and refuses what paged attention cannot serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from banyan.hub.checkpoint import find_architecture, locate
from banyan.models.fallback.model import TransformersModel, Unservable
from banyan.models.fallback.towers import tower_names
from banyan.models.families import FAMILIES
from banyan.models.options import choose_context, choose_dtype
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.files import find_tensors
from banyan.weights.fit import abridge

LAYER_TYPES = {"full_attention", "sliding_attention"}
MISSING_DESIGNS = {"index_topk": "sparse attention", "attention_chunk_size": "chunked attention"}  # by their keys
GENERATING_CLASSES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
}


class _Architecture(NamedTuple):
    model_class: Any
    settings: Any  # an instance of its config class
    context_length: int


def load_with_transformers(config: ModelConfig, keys: dict[str, Any], device: torch.device) -> TransformersModel:
    with _architecture(config, keys) as architecture:
        model = _load(architecture, config, choose_dtype(config.dtype, keys, device))
        model.to(device).eval().requires_grad_(False)
        return TransformersModel(model, architecture.context_length)


def check_config(config: ModelConfig, keys: dict[str, Any]) -> None:
    """Refuses all that can be refused without running the model."""
    with _architecture(config, keys):
        pass


def count_weight_bytes(config: ModelConfig, keys: dict[str, Any], device: torch.device) -> int:
    """From config.json alone."""
    with _architecture(config, keys) as architecture, torch.device("meta"):
        model = architecture.model_class(architecture.settings)
    towers = _tower_prefixes(model)
    count = sum(weight.numel() for name, weight in model.named_parameters() if not name.startswith(towers))
    return count * choose_dtype(config.dtype, keys, device).itemsize


@contextmanager
def _architecture(config: ModelConfig, keys: dict[str, Any]) -> Iterator[_Architecture]:
    """Any failure in the block becomes a StartupError."""
    _refuse_missing_designs(keys)
    name = _class_name(keys)
    quantized = [compatibility.QUANTIZED] if keys.get("quantization_config") else []
    compatibility.check(config, compatibility.FALLBACK, *quantized)
    try:
        model_class = getattr(transformers, name)
        if not model_class.is_backend_compatible():
            raise Unservable("it does not use the attention interface")
        settings = model_class.config_class.from_dict(keys)
        _refuse_other_layers(settings)
        context_length = choose_context(config.context_length, _longest_context(settings))
        yield _Architecture(model_class, settings, context_length)
    except StartupError:
        raise
    except Exception as error:  # another library's model may fail in any way
        raise StartupError(f"{name} cannot be served through transformers: {error}.") from error


def _class_name(keys: dict[str, Any]) -> str:
    name = find_architecture(keys, {name: name for name in GENERATING_CLASSES})
    if name is None:
        raise StartupError(
            f"config.json has the architectures {keys.get('architectures')}. Supported: {', '.join(FAMILIES)}, and "
            "most other causal models in transformers."
        )
    return name


def _refuse_missing_designs(keys: dict[str, Any]) -> None:
    text_keys = keys["text_config"] if isinstance(keys.get("text_config"), dict) else keys
    for key, design in MISSING_DESIGNS.items():
        if text_keys.get(key):
            raise StartupError(f"The model has {design} ({key} in config.json), which Banyan lacks.")


def _refuse_other_layers(settings: Any) -> None:
    """A short trial would not expose them all."""
    if settings.is_encoder_decoder:
        raise Unservable("it has an encoder and a decoder")
    layer_types = settings.get_text_config().to_dict().get("layer_types") or []
    others = set(layer_types) - LAYER_TYPES
    if others:
        raise Unservable(f"it has layers of the type {', '.join(sorted(others))}")


def _longest_context(settings: Any) -> int:
    text_settings = settings.get_text_config()
    rope = text_settings.to_dict().get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":  # past this, frequencies would depend on a step's other requests
        return int(rope["original_max_position_embeddings"])
    return int(text_settings.max_position_embeddings)


def _load(architecture: _Architecture, config: ModelConfig, dtype: torch.dtype) -> Any:
    model_class, settings, _ = architecture
    options = {"dtype": dtype, "attn_implementation": "eager"}
    if config.load_format == "dummy":
        is_causal = model_class.__name__ in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        auto_class: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMultimodalLM
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return auto_class.from_config(settings, **options)
    tensors = find_tensors(config)  # downloads the files, and names a damaged one
    is_pickled = any(isinstance(stored.origin, torch.Tensor) for stored in tensors.values())
    model, report = model_class.from_pretrained(
        locate(config.model_path, config),
        config=settings,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_safetensors=not is_pickled,
        weights_only=True,
        **options,
    )
    _refuse_misfits(report, _tower_prefixes(model))
    return model


def _refuse_misfits(report: dict[str, Any], towers: tuple[str, ...]) -> None:
    names_by_fault = {
        "Missing": report["missing_keys"],
        "Unused": report["unexpected_keys"],
        "Misshapen": [name for name, *_ in report["mismatched_keys"]],
    }
    sentences = []
    for fault, names in names_by_fault.items():
        in_text_model = [name for name in names if not name.startswith(towers)]
        if in_text_model:
            sentences.append(f"{fault}: {abridge(in_text_model)}.")
    if sentences:
        raise StartupError(" ".join(["The checkpoint's weights do not fit its config.json.", *sentences]))


def _tower_prefixes(model: Any) -> tuple[str, ...]:
    return tuple(f"{name}." for name in tower_names(model))
