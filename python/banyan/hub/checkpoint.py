"""Finds a checkpoint's files, on disk or on the hub, and reads its JSON."""

import functools
import glob
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from banyan.hub.gguf_files.folder import shard_names, unpack
from banyan.settings.config import ModelConfig, StartupError, user_path

SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt")
_IN_SUBFOLDERS = ["*/*.json", "*/*.model", "*/*.txt"]  # not templates, which additional_chat_templates/ holds
MODELOPT_FILE = "hf_quant_config.json"

T = TypeVar("T")


def locate(source: str, config: ModelConfig, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """The folder of `source`. A hub id has the files that match `patterns` downloaded first."""
    if not source:
        raise StartupError("There is no model to serve. Give --model-path a checkpoint folder or a hub id.")
    folder = user_path(source)
    if folder.suffix == ".gguf" and not os.path.isdir(folder):
        return _locate_gguf(source, config)
    if os.path.isdir(folder):  # Path.is_dir raises for a name that is too long, or a folder that is closed to us
        return _locate_in_folder(folder, config, is_model=source == config.model_path)
    return _fetch(source, config, patterns)


def _locate_in_folder(folder: Path, config: ModelConfig, is_model: bool) -> Path:
    """A folder's GGUF model is taken if --load-format asks for it, or if the folder holds no JSON."""
    asks_for_gguf = is_model and config.load_format == "gguf"
    if not asks_for_gguf and any(folder.glob("*.json")):
        return folder
    files = [path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj")]  # that is a vision tower
    return _locate_gguf(_only_model(files), config) if files else folder


def _locate_gguf(source: str, config: ModelConfig) -> Path:
    """`source` is a file, or owner/repository/file on the hub."""
    path = user_path(source)
    if not path.parent.is_dir() and not path.is_absolute() and len(path.parts) > 2:
        repo = "/".join(path.parts[:2])
        inner = Path(*path.parts[2:])
        shards = [glob.escape(str(inner.with_name(name))) for name in shard_names(inner.name)]
        path = _fetch(repo, replace(config, model_path=repo), shards) / inner
    return unpack(path, config)


def _only_model(files: list[Path]) -> str:
    first_shards = sorted({shard_names(path.name)[0] for path in files})
    if len(first_shards) > 1:
        raise StartupError(
            f"{files[0].parent} has several GGUF models. Point --model-path at one: {', '.join(first_shards)}."
        )
    return str(files[0])


def _fetch(source: str, config: ModelConfig, patterns: Sequence[str]) -> Path:
    revision = config.revision if source == config.model_path else None
    try:
        return _download(source, revision, config.download_dir, tuple(patterns))
    except (OSError, ValueError) as error:
        raise StartupError(f"{source!r} is not a folder, and could not be fetched from the hub: {error}") from error
    except Exception as error:  # a transfer that is cut raises whatever the hub's HTTP or Xet client does
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"The download of {source!r} failed ({cause}). Start again to go on with it.") from error


@functools.cache  # the hub is asked even when every file is here
def _download(repo: str, revision: str | None, cache: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    small = patterns == SMALL_FILES  # every process asks for these, and they come in a moment
    folder = snapshot_download(
        repo,
        revision=revision,
        cache_dir=cache,
        allow_patterns=list(patterns),
        ignore_patterns=_IN_SUBFOLDERS if small else None,
        tqdm_class=Hidden if small else None,
    )
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark or UTF-16 is understood
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def find_architecture(keys: Mapping[str, Any], table: Mapping[str, T]) -> T | None:
    """The table's first entry that config.json names."""
    names = keys.get("architectures")
    if not isinstance(names, list):
        return None
    return next((entry for name, entry in table.items() if name in names), None)


def read_model_config(config: ModelConfig) -> dict[str, Any]:
    """config.json, with its quantization_config wherever that is kept, and with the operator's overrides."""
    path = locate(config.model_path, config) / "config.json"
    if not path.is_file():
        raise StartupError(
            f"{path.parent} has no config.json. Point --model-path at a Hugging Face checkpoint, or a .gguf file."
        )
    keys = read_json(path)
    text_keys = keys.get("text_config")
    if isinstance(text_keys, dict) and text_keys.get("quantization_config"):  # where Kimi K2.5 has it
        keys.setdefault("quantization_config", text_keys["quantization_config"])
    modelopt = _modelopt_settings(keys.get("quantization_config") or {}, read_json(path.with_name(MODELOPT_FILE)))
    if modelopt:
        keys["quantization_config"] = modelopt
    return keys | (config.json_model_override_args or {})


def _modelopt_settings(in_config: object, in_file: dict[str, Any]) -> dict[str, Any] | None:
    """ModelOpt describes a checkpoint in config.json, in a file of its own, or in both. None if it does in neither."""
    if not isinstance(in_config, dict) or not str(in_config.get("quant_method", "modelopt")).startswith("modelopt"):
        return None
    settings: dict[str, Any] = {}
    for section in in_file.get("quantization"), in_config.get("quantization"), in_config:
        if isinstance(section, dict):
            settings |= section
    return settings | {"quant_method": "modelopt"} if settings.get("quant_algo") else None
