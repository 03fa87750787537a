"""Has transformers load a checkpoint, and refuses what paged attention cannot serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from banyan.hub.checkpoint import locate
from banyan.models.fallback.model import TransformersModel, Unservable
from banyan.models.families import FAMILIES
from banyan.models.options import choose_context, choose_dtype
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.files import find_tensors
from banyan.weights.fit import abridge

LAYER_TYPES = {"full_attention", "sliding_attention"}
MISSING_DESIGNS = {"index_topk": "sparse attention", "attention_chunk_size": "chunked attention"}  # by their keys


def load_with_transformers(config: ModelConfig, keys: dict[str, Any], device: torch.device) -> TransformersModel:
    with _model_class(config, keys) as (kind, settings, context):
        model = _load(kind, settings, config, choose_dtype(config.dtype, keys, device))
        return TransformersModel(model.to(device).eval().requires_grad_(False), context)


def check_config(config: ModelConfig, keys: dict[str, Any]) -> None:
    """Refuses all that can be refused without running the model."""
    with _model_class(config, keys):
        pass


def count_weight_bytes(config: ModelConfig, keys: dict[str, Any], device: torch.device) -> int:
    """From config.json alone."""
    with _model_class(config, keys) as (kind, settings, _), torch.device("meta"):
        parameters = sum(weight.numel() for weight in kind(settings).parameters())
    return parameters * choose_dtype(config.dtype, keys, device).itemsize


@contextmanager
def _model_class(config: ModelConfig, keys: dict[str, Any]) -> Iterator[tuple[Any, Any, int]]:
    """transformers' class, its settings and the context length. Any failure in the block becomes a StartupError."""
    _refuse_missing_designs(keys)
    architectures = keys.get("architectures")
    causal = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() if name in (architectures or [])]
    if not causal:
        raise StartupError(
            f"config.json has the architectures {architectures}. Supported: {', '.join(FAMILIES)}, and most other "
            "causal models in transformers."
        )
    quantized = [compatibility.QUANTIZED] if keys.get("quantization_config") else []
    compatibility.check(config, compatibility.FALLBACK, *quantized)
    try:
        kind = getattr(transformers, causal[0])
        if not kind.is_backend_compatible():
            raise Unservable("it does not use the attention interface")
        settings = kind.config_class.from_dict(keys)
        yield kind, settings, choose_context(config.context_length, _longest_context(settings))
    except StartupError:
        raise
    except Exception as error:  # another library's model may fail in any way
        raise StartupError(f"{causal[0]} cannot be served through transformers: {error}.") from error


def _refuse_missing_designs(keys: dict[str, Any]) -> None:
    text_keys = keys["text_config"] if isinstance(keys.get("text_config"), dict) else keys
    for key, design in MISSING_DESIGNS.items():
        if text_keys.get(key):
            raise StartupError(f"The model has {design} ({key} in config.json), which Banyan lacks.")


def _longest_context(settings: Any) -> int:
    """Also refuses the kinds of layer that a short trial would not expose."""
    keys = settings.get_text_config().to_dict()
    if others := set(keys.get("layer_types") or []) - LAYER_TYPES:
        raise Unservable(f"it has layers of the type {', '.join(sorted(others))}")
    rope = keys.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":  # past this, frequencies would depend on a step's other requests
        return int(rope["original_max_position_embeddings"])
    return int(settings.get_text_config().max_position_embeddings)


def _load(kind: Any, settings: Any, config: ModelConfig, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "attn_implementation": "eager"}
    if config.load_format == "dummy":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return transformers.AutoModelForCausalLM.from_config(settings, **options)
    tensors = find_tensors(config)  # downloads the files, and names a damaged one
    model, report = kind.from_pretrained(
        locate(config.model_path, config),
        config=settings,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_safetensors=not any(isinstance(stored.origin, torch.Tensor) for stored in tensors.values()),
        weights_only=True,
        **options,
    )
    faults = {
        "Missing": report["missing_keys"],
        "Unused": report["unexpected_keys"],
        "Misshapen": [name for name, *_ in report["mismatched_keys"]],
    }
    if found := [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]:
        raise StartupError(" ".join(["The checkpoint's weights do not fit its config.json.", *found]))
    return model
