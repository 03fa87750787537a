"""Decides whether a checkpoint's images are served, and if not, says why. The front and each rank both go by this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from banyan.hub.checkpoint import locate, read_model_config
from banyan.media.families import VisionFamily, find_vision
from banyan.settings import compatibility
from banyan.settings.config import Config, StartupError

T = TypeVar("T")

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class BadMediaFlag(StartupError):
    """The operator has set how images are to be read, so the start stops where text alone could be served."""


@dataclass(frozen=True)
class VisionChoice(Generic[T]):
    """What was loaded to read images, or else why nothing was. A model without a vision tower has neither."""

    loaded: T | None = None
    why_text_only: str = ""  # whole sentences


def load_vision(config: Config, load: Callable[[VisionFamily], T]) -> VisionChoice[T]:
    """Calls `load` if the model is to read images. For an optional family, a refusal leaves the text model."""
    family = find_vision(read_model_config(config.model))
    if family is None:
        return VisionChoice()
    if reason := _turned_off(config):
        return VisionChoice(why_text_only=reason)
    try:
        compatibility.check(config, compatibility.IMAGES)
        if family.optional and not has_processor(config):
            raise StartupError(f"The checkpoint has no {PROCESSOR_FILES[0]}.")
        return VisionChoice(load(family))
    except StartupError as error:
        if isinstance(error, BadMediaFlag) or not family.optional:
            raise
        return VisionChoice(why_text_only=str(error))


def has_processor(config: Config) -> bool:
    folder = locate(config.model.model_path, config.model)
    return any((folder / name).is_file() for name in PROCESSOR_FILES)


def _turned_off(config: Config) -> str:
    limits = config.media.limit_mm_data_per_request or {}
    if config.media.language_model_only:
        return "--language-model-only is set."
    if limits.get("image") == 0 and limits.get("video") == 0:
        return "--limit-mm-data-per-request allows no image and no video."
    if config.model.skip_tokenizer_init:
        return "--skip-tokenizer-init is set."
    if read_model_config(config.model).get("language_model_only"):
        return "config.json has language_model_only."
    return ""
