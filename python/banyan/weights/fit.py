"""Checks that tensors fit a model's parameters, and only then writes them there, in place."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from banyan.layers.layout import Shard
from banyan.layers.parameters import Matrix, Parameters, Quantized
from banyan.settings.config import StartupError
from banyan.weights.copy import THREADS, Reader, Region
from banyan.weights.files import Stored
from banyan.weights.quant.encoded import Encoded, Source, common_format

NAMES_SHOWN = 5
ROWS_DECODED = 4096  # at once, of a quantized tensor that is held unquantized


class Found(NamedTuple):
    """Where a piece lies in a source."""

    source: Source
    expert: tuple[int, ...] = ()
    row: int = 0


@dataclass(frozen=True)
class Fit:
    """Tensors that have been checked against the parameters."""

    parameters: Parameters
    found: dict[str, Found]

    @torch.inference_mode()
    def write(self, workers: int = THREADS) -> None:
        """Each worker has one matmul at a time on the device twice: as it is stored, and as it is held."""
        plain, converted = self._sort_targets()
        progress = tqdm(
            desc="Loading weights",
            total=sum(map(self._count, self.found)),
            unit="",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=len(self.found) < len(self.parameters.shards),
        )
        device = self.parameters.device
        if device.type == "cuda":  # other threads have a current device and stream of their own
            device = torch.empty(0, device=device).device
            torch.cuda.synchronize(device)
        with progress, ThreadPoolExecutor(THREADS) as reading, ThreadPoolExecutor(workers) as working:
            reader = Reader(device, reading)
            reader.copy(plain, progress.update)

            @torch.inference_mode()
            def work(job: Quantized | list[str]) -> int:
                pieces = _PieceReader(reader)
                with torch.cuda.device(device.index if device.type == "cuda" else -1):
                    return self._store(job, pieces) if isinstance(job, Quantized) else self._convert(job, pieces)

            for count in itertools.chain(map(work, converted), working.map(work, self.parameters.quantized)):
                progress.update(count)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # returns what conversion used

    def _sort_targets(self) -> tuple[list[tuple[Stored, Region, Tensor]], list[list[str]]]:
        """The unquantized targets: those that are plain copies, and the others by source, so that each is read once."""
        plain: list[tuple[Stored, Region, Tensor]] = []
        converted: dict[int, list[str]] = {}
        for name, (source, expert, row) in self.found.items():
            target = self.parameters.targets.get(name)
            if target is None:
                continue
            if isinstance(source, Stored) and not source.relayouts:
                for region, part in _blocks(self.parameters.shards[name], row, target):
                    plain.append((source, _at(expert) + region, part))
            else:
                converted.setdefault(id(source), []).append(name)
        return plain, list(converted.values())

    def _count(self, name: str) -> int:
        return math.prod(sum(shard.size for shard in dimension) for dimension in self.parameters.shards[name])

    def _convert(self, names: list[str], pieces: "_PieceReader") -> int:
        for name in names:
            found = self.found[name]
            target = self.parameters.targets[name]
            for region, block in _blocks(self.parameters.shards[name], found.row, target):
                for i, part in enumerate(block.split(ROWS_DECODED)):
                    first = region[0].start + i * ROWS_DECODED
                    piece = pieces.read(found, (slice(first, first + len(part)), *region[1:]))
                    part.copy_(piece if isinstance(piece, Tensor) else piece.dense(part.dtype))
        return sum(map(self._count, names))

    def _store(self, matmul: Quantized, pieces: "_PieceReader") -> int:
        names = [name for firsts in matmul.matrices for name in firsts]
        complete = all(name in self.found for name in names)
        for index, firsts in enumerate(matmul.matrices):
            given = {}
            for name in firsts:
                if found := self.found.get(name):
                    [rows], [inputs] = self.parameters.shards[name]
                    given[firsts[name]] = pieces.read(found, (rows.within(found.row), inputs.within()))
            if given:
                matmul.weight_format.store(matmul.matrix(index), given, afresh=complete and index == 0)
        return sum(self._count(name) for name in names if name in self.found)


class _PieceReader:
    """Reads for one job, and keeps the last tensor that had to be read whole."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._laid_out: Callable[[Stored], Stored] = functools.lru_cache(1)(reader.laid_out)

    def read(self, found: Found, region: Region) -> Tensor | Matrix:
        def fetch(stored: Stored, *inner: slice) -> Tensor:
            tensor = self._reader.fetch(
                self._laid_out(stored) if stored.relayouts else stored, _at(found.expert) + inner
            )
            return tensor[0] if found.expert else tensor

        return found.source.read(fetch, *region) if isinstance(found.source, Encoded) else fetch(found.source, *region)


def _at(expert: tuple[int, ...]) -> Region:
    return tuple(slice(index, index + 1) for index in expert)


def _blocks(shards: list[list[Shard]], row: int, target: Tensor) -> Iterator[tuple[Region, Tensor]]:
    """The regions of a stored tensor that fill the target, each with its part of the target."""

    def spans(dimension: list[Shard], offset: int) -> Iterator[tuple[slice, slice]]:
        held = 0
        for shard in dimension:
            yield shard.within(offset), slice(held, held + shard.size)
            offset = offset + shard.whole
            held = held + shard.size

    for block in itertools.product(*(spans(dimension, 0 if i else row) for i, dimension in enumerate(shards))):
        yield tuple(stored for stored, _ in block), target[tuple(held for _, held in block)]


def fit(parameters: Parameters, sources: Mapping[str, Source], complete: bool = True, update: bool = False) -> Fit:
    """Raises StartupError with every way in which they do not fit. Unless `complete`, some may be missing."""
    found, expected = _match(parameters, sources, complete)
    shapes = {}
    for name, source in sources.items():
        is_spare = isinstance(source, Stored) and source.spare
        if name in expected or not (is_spare or parameters.is_elsewhere(name)):
            shapes[name] = source.loaded_shape
    faults = _misfits(shapes, expected) + _mistyped(parameters, found)
    if update and not faults:
        faults = _unstorable(parameters, found)
    if faults:
        subject = "The checkpoint's weights do not fit its config.json."
        if update:
            subject = "The weights do not fit the model."
        raise StartupError(" ".join([subject, *faults]))
    return Fit(parameters, found)


def _match(
    parameters: Parameters, sources: Mapping[str, Source], complete: bool
) -> tuple[dict[str, Found], dict[str, tuple[int, ...]]]:
    """Where each piece lies among the sources, and the shapes that the sources must have."""
    found: dict[str, Found] = {}
    expected: dict[str, tuple[int, ...]] = {}
    for name in sources.keys() & parameters.wholes.keys():
        fused = parameters.wholes[name]
        expected[name] = fused.shape
        for piece, (expert, row) in fused.pieces.items():
            found[piece] = Found(sources[name], expert, row)
    for name, shards in parameters.shards.items():
        if name in found:
            continue
        if complete or name in sources:
            expected[name] = tuple(sum(shard.whole for shard in dimension) for dimension in shards)
        if name in sources:
            found[name] = Found(sources[name])
    return found, expected


def _mistyped(parameters: Parameters, found: dict[str, Found]) -> list[str]:
    mistyped = []
    for name, (source, *_) in found.items():
        dtype = parameters.targets[name].dtype if name in parameters.targets else parameters.dtype
        if isinstance(source, Stored) and not source.converts_to(dtype):
            mistyped.append(f"{name} is {source.type_name}")
    return [f"Of an unsupported type: {abridge(mistyped)}."] if mistyped else []


def _unstorable(parameters: Parameters, found: dict[str, Found]) -> list[str]:
    lacking: list[str] = []
    unlike: list[str] = []
    for matmul in parameters.quantized:
        for firsts in matmul.matrices:
            given = [name for name in firsts if name in found]
            if given and not matmul.weight_format.piecewise:
                lacking += [name for name in firsts if name not in found]
            sources = [found[name].source for name in given]
            quantized = any(isinstance(source, Encoded) for source in sources)
            if quantized and common_format([sources], parameters.shards[given[0]][1][0]) != matmul.weight_format:
                unlike += given
    faults = {"Fused with others that were sent, and needed with them": lacking, "Quantized in another way": unlike}
    return [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]


def _misfits(shapes: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]]) -> list[str]:
    """A sentence for each way in which the stored tensors differ from those that are expected."""
    faults: dict[str, Collection[str]] = {
        "Missing": expected.keys() - shapes.keys(),
        "Unused": shapes.keys() - expected.keys(),
        "Misshapen": [
            f"{name} is {list(shapes[name])} instead of {list(shape)}"
            for name, shape in expected.items()
            if shapes.get(name, shape) != shape
        ],
    }
    return [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]


def abridge(names: Collection[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def fill_at_random(targets: dict[str, Tensor]) -> None:
    generator = torch.Generator(next(iter(targets.values())).device).manual_seed(0)
    for name, target in targets.items():
        if target.is_floating_point():
            target.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
        else:  # MXFP4's codes, and scales of about 2 ** -7
            least, end = (119, 122) if name.endswith("scales") else (0, 256)
            target.random_(least, end, generator=generator)
