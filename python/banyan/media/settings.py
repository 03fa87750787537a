"""A vision checkpoint's settings, as transformers reads them. Importing this takes seconds."""

import copy
import importlib
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from banyan.hub.checkpoint import locate, read_model_config
from banyan.media.choice import BadMediaFlag
from banyan.media.families import VisionFamily
from banyan.media.layouts import Layout
from banyan.settings.config import Config, StartupError

# Without torchvision, transformers 5.17 offers these only in their own modules.
_HIDDEN = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


def read_settings(keys: dict[str, Any]) -> Any:
    """config.json, with the many defaults that these checkpoints leave out."""
    try:
        return transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(copy.deepcopy(keys))
    except Exception as error:  # its checks raise several types
        raise StartupError(f"transformers cannot read config.json: {error!r}") from error


def load_processor(folder: Path, model_type: str, **overrides: Any) -> Any:
    """The checkpoint's image processor, in the form that needs only PIL."""
    if name := _HIDDEN.get(model_type):
        module = importlib.import_module(f"transformers.models.{model_type}.image_processing_pil_{model_type}")
        return getattr(module, name).from_pretrained(folder, **overrides)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **overrides)


def load_layout(family: VisionFamily, config: Config) -> Layout:
    settings = read_settings(read_model_config(config.model))
    overrides = config.media.mm_process_config or {}
    overrides = overrides.get("image", overrides)
    if config.model.context_length:  # no item is longer
        settings.text_config.max_position_embeddings = config.model.context_length
    try:
        processor = load_processor(locate(config.model.model_path, config.model), settings.model_type, **overrides)
        unknown = sorted(overrides.keys() - processor.valid_kwargs.__annotations__.keys())
        if unknown:
            raise BadMediaFlag(f"--mm-process-config has {unknown[0]!r}, which this model's image processor lacks.")
        most = family.layout.default_max_pixels
        if most and not overrides.keys() & {"size", "max_pixels"}:
            processor.size["longest_edge"] = min(processor.size["longest_edge"], most)
        return family.layout(settings, processor)
    except (OSError, ValueError, TypeError, AttributeError, KeyError, ImportError) as error:
        if overrides:
            raise BadMediaFlag(f"The image processor cannot be used with this --mm-process-config: {error}") from error
        raise StartupError(f"The model's image processor cannot be used: {error}") from error
