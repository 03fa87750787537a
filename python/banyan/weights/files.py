"""Finds a checkpoint's weight files, and where each tensor lies in them."""

import glob
import math
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from banyan.hub.checkpoint import locate, read_json
from banyan.hub.gguf_files.folder import GGUF_TENSORS
from banyan.settings.config import ModelConfig, StartupError

SINGLE_FILE = "model.safetensors"
PT_FILES = ["pytorch_model.bin", "*.pt", "*.pth"]
LENGTH_BYTES = 8  # a file opens with its header's length
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
TYPES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I8": torch.int8}
TYPES |= {"I32": torch.int32, "I64": torch.int64}

Relayout = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a file, or one in memory."""

    origin: Path | Tensor
    offset: int
    size: int  # in bytes
    type_name: str
    shape: tuple[int, ...]
    relayouts: tuple[Relayout, ...] = ()  # from the file's layout to ours
    spare: bool = False  # the model may have no place for it

    @classmethod
    def of(cls, tensor: "Tensor | Stored") -> "Stored":
        if isinstance(tensor, Stored):
            return tensor
        name = next((name for name, dtype in TYPES.items() if dtype == tensor.dtype), str(tensor.dtype))
        return cls(tensor.detach(), 0, tensor.nbytes, name, tuple(tensor.shape))

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.type_name]

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        if not self.relayouts:
            return self.shape
        # Only vectors are computed with, and arithmetic on the meta device takes seconds to import torch's compiler.
        device = "cpu" if len(self.shape) <= 1 else "meta"
        try:
            return tuple(self.laid_out(torch.empty(self.shape, device=device)).shape)
        except (RuntimeError, IndexError):  # it is misshapen, and the loader says so
            return self.shape

    @property
    def form(self) -> tuple[object, ...]:
        """Tensors of one form are read in the same way."""
        return isinstance(self.origin, Path), self.type_name, self.shape, self.relayouts

    def entry(self, index: int | None) -> "Stored":
        """One expert of a stack, as it is stored. None stands for a tensor that is no stack."""
        if index is None:
            return self
        if isinstance(self.origin, Tensor):
            return Stored.of(self.origin.reshape(self.shape)[index])
        size = self.size // self.shape[0]
        return Stored(self.origin, self.offset + index * size, size, self.type_name, self.shape[1:])

    def laid_out(self, x: Tensor) -> Tensor:
        for relayout in self.relayouts:
            x = relayout(x)
        return x

    def converts_to(self, dtype: torch.dtype) -> bool:
        return self.type_name in FLOATS if dtype.is_floating_point else TYPES.get(self.type_name) == dtype

    def load(self) -> Tensor:
        """As it is stored, on the CPU. This is for small tensors."""
        if isinstance(self.origin, Tensor):
            return self.origin.cpu().reshape(self.shape)
        data = np.fromfile(self.origin, np.uint8, self.size, offset=self.offset)
        if len(data) < self.size:
            raise StartupError(f"{self.origin} was truncated while it was being read.")
        return torch.from_numpy(data).view(self.dtype).view(self.shape)

    def equals(self, other: "Stored") -> bool:
        alike = (self.type_name, self.shape) == (other.type_name, other.shape)
        return alike and np.array_equal(self._bytes(), other._bytes())

    def _bytes(self) -> np.ndarray:
        if isinstance(self.origin, Tensor):
            return self.load().flatten().view(torch.uint8).numpy()
        return np.memmap(self.origin, np.uint8, "r", self.offset, self.size)


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def find_tensors(config: ModelConfig) -> dict[str, Stored]:
    """Every tensor of the checkpoint by name, after any download."""
    folder = locate(config.model_path, config)
    if (folder / GGUF_TENSORS).is_file():
        return {name: _gguf_tensor(**about) for name, about in read_json(folder / GGUF_TENSORS).items()}
    if config.load_format == "gguf":
        raise StartupError(f"--load-format is gguf, and {config.model_path} neither is nor holds a .gguf file.")
    names = {"safetensors": [SINGLE_FILE], "pt": PT_FILES}.get(config.load_format, [SINGLE_FILE, *PT_FILES])
    for name in names:
        if (tensors := _read_shards(config, folder, name)) is not None:
            return tensors
    hint = " For its GGUF file, add --load-format gguf." if any(folder.glob("*.gguf")) else ""
    raise StartupError(f"{folder / names[0]} is missing, and no other file or index of weights is there.{hint}")


def _read_shards(config: ModelConfig, folder: Path, name: str) -> dict[str, Stored] | None:
    """The tensors of the files that `name` matches, or that its index lists. None if there are no such files."""
    index_path = folder / f"{name}.index.json"
    index = read_json(index_path).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise StartupError(f"The weight_map in {index_path} must map tensor names to file names.")
    listed = sorted(set(index.values()))
    fetched = locate(config.model_path, config, [glob.escape(file) for file in listed] or [name])
    paths = [fetched / file for file in listed] or sorted(fetched.glob(name))
    if not paths:
        return None
    tensors: dict[str, Stored] = {}
    for path in paths:
        if not path.is_file():
            raise StartupError(f"{path} is missing, and {index_path.name} names it.")
        found = _read_header(path) if name == SINGLE_FILE else _read_pickle(path)
        if not index and (twice := tensors.keys() & found.keys()):
            raise StartupError(
                f"{min(twice)} is in {path} and in another {name} file. Keep one checkpoint in a folder."
            )
        # Where two shards hold a tensor, the index says which is meant.
        is_here = {file: fetched / file == path for file in listed}
        tensors |= {key: each for key, each in found.items() if key not in index or is_here[index[key]]}
    return tensors


def read_file(path: Path) -> dict[str, Tensor]:
    """All of a small file. It is read and not mapped, since a trainer may be writing it again."""
    tensors = _read_header(path) if path.suffix == ".safetensors" else _read_pickle(path, may_map=False)
    for name, stored in tensors.items():
        if stored.type_name not in TYPES:
            raise StartupError(f"{name} in {path} is of the type {stored.type_name}, which is not supported.")
    return {name: stored.load() for name, stored in tensors.items()}


def _gguf_tensor(path: str, offset: int, size: int, type: str, shape: list[int], paired: int | None) -> Stored:
    def halves(x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, (paired or 0) // 2, 2)).transpose(1, 2).flatten(0, 2)

    return Stored(Path(path), offset, size, type, tuple(shape), (halves,) if paired else ())


def _read_pickle(path: Path, may_map: bool = True) -> dict[str, Stored]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=may_map and zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise StartupError(f"{path} is damaged, or holds more than tensors. Code in a pickle is never run.") from error
    except Exception as error:  # a cut-off file fails in many ways
        raise StartupError(f"{path} is truncated or damaged: {error!r}. Fetch it again.") from error
    for key in "state_dict", "model":  # as trainers wrap it
        content = content[key] if isinstance(content, dict) and isinstance(content.get(key), dict) else content
    if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
        raise StartupError(f"{path} must hold a dictionary of tensors.")
    return {str(name): Stored.of(tensor) for name, tensor in content.items()}


def _read_header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise StartupError(f"{path} is not a safetensors file. If it is a Git LFS pointer, run git lfs pull.")
        _require_size(path, LENGTH_BYTES + length)
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _HeaderEntry])
        except msgspec.DecodeError as error:
            raise StartupError(f"{path} has a damaged header: {error}.") from error
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        stored = tensors[name] = Stored(path, LENGTH_BYTES + length + start, end - start, entry.dtype, entry.shape)
        if start < 0 or (entry.dtype in TYPES and stored.size != math.prod(entry.shape) * stored.dtype.itemsize):
            raise StartupError(f"{path} has a damaged header: the bytes of {name} do not fit its shape.")
    _require_size(path, max((stored.offset + stored.size for stored in tensors.values()), default=0))
    return tensors


def _require_size(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise StartupError(f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Fetch it again.")
