"""Finds a checkpoint's files, on disk or on the hub, and reads its JSON."""

import json
from pathlib import Path
from typing import Any

from banyan.config import ModelConfig, StartupError

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def locate(source: str, config: ModelConfig, patterns: list[str] = SMALL_FILES) -> Path:
    """The folder of `source`. A hub id has the files that match `patterns` downloaded first."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    revision = config.revision if source == config.model_path else None
    try:
        return Path(
            snapshot_download(
                source, revision=revision, cache_dir=config.download_dir, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except (OSError, ValueError) as error:
        raise StartupError(f"{source!r} is not a folder, and could not be fetched from the hub: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark or UTF-16 is understood
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_model_config(config: ModelConfig) -> dict[str, Any]:
    """config.json, with the operator's overrides."""
    path = locate(config.model_path, config) / "config.json"
    if not path.is_file():
        raise StartupError(f"{path.parent} has no config.json. Point --model-path at a Hugging Face checkpoint.")
    return read_json(path) | (config.json_model_override_args or {})
