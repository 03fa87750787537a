"""Writes what a GGUF file says of itself into a cached folder, which the rest of the server reads like any other.

The weights stay where they are. Parsing the metadata takes seconds, and every process needs it.
"""

import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from banyan.hub.gguf_files.model import describe_model
from banyan.process.extras import import_extra
from banyan.settings.config import ModelConfig, StartupError, user_path

GGUF_TENSORS = "gguf_tensors.json"
REVISION = 1  # of the folder's content. Raising it retires what is cached.
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that has a file of this name."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05d}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def unpack(path: Path, config: ModelConfig) -> Path:
    shards = [path.absolute().with_name(name) for name in shard_names(path.name)]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise StartupError(f"{missing[0]} is missing.")
    identity = [REVISION, *((str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in shards)]
    cache = user_path(config.download_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "banyan" / "gguf"
    folder = cache / f"{path.stem}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    if not folder.is_dir():
        _write(_describe(shards), folder)
    if not ((folder / "tokenizer.json").exists() or config.tokenizer_path or config.skip_tokenizer_init):
        raise StartupError(
            f"{path} has no tokenizer of a kind that is read here. Point --tokenizer-path at the original model's."
        )
    return folder


def _describe(shards: list[Path]) -> dict[str, Any]:
    """The files of the folder."""
    from banyan.hub.gguf_files.vocabulary import describe_tokenizer  # few processes need tokenizers

    gguf = import_extra("gguf", "gguf")
    readers = []
    for shard in shards:
        try:
            readers.append(gguf.GGUFReader(shard))
        except (ValueError, IndexError, KeyError) as error:
            raise StartupError(f"{shard} is truncated, or is not a GGUF file ({error}). Fetch it again.") from error
        if readers[-1].byte_order != "I":
            raise StartupError(f"{shard} is for machines of the other byte order.")
    tensors = {tensor.name: (shard, tensor) for shard, reader in zip(shards, readers) for tensor in reader.tensors}
    try:
        metadata = {key: field.contents() for key, field in readers[0].fields.items()}
        keys, tensor_index = describe_model(metadata, tensors)
        files, special_ids = describe_tokenizer(metadata)
    except (KeyError, IndexError, ValueError) as error:
        raise StartupError(f"The metadata of {shards[0]} is incomplete or damaged: {error!r}.") from error
    return files | {"config.json": keys | special_ids, GGUF_TENSORS: tensor_index}


def _write(files: dict[str, Any], folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            whole = Path(staging) / "files"
            whole.mkdir()
            for name, content in files.items():
                (whole / name).write_text(json.dumps(content))
            with suppress(OSError):  # another process got there first
                whole.rename(folder)
        folder.stat()
    except OSError as error:
        raise StartupError(
            f"A GGUF file's settings cannot be kept in {folder} ({error}). Set --download-dir."
        ) from error
