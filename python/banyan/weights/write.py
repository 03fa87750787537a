"""Writes tensors that are known to fit into a model's parameters, in place."""

import itertools
import math
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from banyan.layers.layout import Shard
from banyan.layers.parameters import Parameters, Quantized
from banyan.weights.copy import THREADS, Copy, Reader, Region
from banyan.weights.files import Stored
from banyan.weights.pieces import Found, PieceReader, stored_alike
from banyan.weights.quant.encoded import Encoded

ROWS_DECODED = 4096  # at once, of a quantized tensor that is held unquantized
WEIGHTS_STORED = 32 << 20  # at once, of a stack of quantized experts, unless one expert has more


@dataclass(frozen=True)
class Fit:
    """Tensors that have been checked against the parameters."""

    parameters: Parameters
    found: dict[str, Found]

    @torch.inference_mode()
    def write(self, workers: int = THREADS) -> None:
        """Each worker has one matrix, or a few experts, on the device twice: as they are stored, and as held."""
        copies, converted = self._sort_targets()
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
            reader.copy(copies, progress.update)

            @torch.inference_mode()
            def work(job: Quantized | list[str]) -> int:
                pieces = PieceReader(reader)
                with torch.cuda.device(device.index if device.type == "cuda" else -1):
                    return self._store(job, pieces) if isinstance(job, Quantized) else self._convert(job, pieces)

            for count in itertools.chain(map(work, converted), working.map(work, self.parameters.quantized)):
                progress.update(count)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # returns what conversion used

    def _sort_targets(self) -> tuple[list[Copy], list[list[str]]]:
        """The unquantized targets: those that are plain copies, and the others by source, so that each is read once."""
        copies: list[Copy] = []
        copied: set[str] = set()
        for names, copy in self._copies_of_stacks():
            copies.append(copy)
            copied.update(names)
        converted: dict[int, list[str]] = {}
        for name, (source, expert, row) in self.found.items():
            target = self.parameters.targets.get(name)
            if target is None or name in copied:
                continue
            if isinstance(source, Stored) and not source.relayouts:
                for region, part in _blocks(self.parameters.shards[name], row, target):
                    copies.append(Copy([source.entry(expert)], region, part))
            else:
                converted.setdefault(id(source), []).append(name)
        return copies, list(converted.values())

    def _copies_of_stacks(self) -> Iterator[tuple[tuple[str, ...], Copy]]:
        """One copy for a piece of all the experts of an unquantized stack, with the names that it fills."""
        for stack, matrices in self.parameters.dense_stacks:
            for names in zip(*matrices):
                sources = [
                    source.entry(expert)
                    for source, expert, _ in self._stackable(names)
                    if isinstance(source, Stored) and not source.relayouts
                ]
                if sources:
                    region = self._region(names[0])
                    first_row = matrices[0][names[0]]
                    target = stack.narrow(1, first_row, len(self.parameters.targets[names[0]]))
                    yield names, Copy(sources, region, target)

    def _convert(self, names: list[str], reader: PieceReader) -> int:
        for name in names:
            found = self.found[name]
            target = self.parameters.targets[name]
            for region, block in _blocks(self.parameters.shards[name], found.row, target):
                for i, part in enumerate(block.split(ROWS_DECODED)):
                    first = region[0].start + i * ROWS_DECODED
                    piece = reader.read(found, (slice(first, first + len(part)), *region[1:]))
                    part.copy_(piece if isinstance(piece, Tensor) else piece.dense(part.dtype))
        return sum(map(self._count, names))

    def _store(self, matmul: Quantized, reader: PieceReader) -> int:
        stacks = {names[0]: self._stackable(names) for names in zip(*matmul.matrices)}
        if len(matmul.matrices) > 1 and all(each and isinstance(each[0].source, Encoded) for each in stacks.values()):
            self._store_stacks(matmul, stacks, reader)
        else:
            self._store_one_by_one(matmul, reader)
        return sum(self._count(name) for firsts in matmul.matrices for name in firsts if name in self.found)

    def _store_stacks(self, matmul: Quantized, stacks: dict[str, list[Found]], reader: PieceReader) -> None:
        """`stacks` has each piece of all the experts, under the first expert's name for it."""
        experts_at_once = max(1, WEIGHTS_STORED // math.prod(matmul.weight.shape[1:]))
        for first in range(0, len(matmul.matrices), experts_at_once):
            experts = slice(first, first + experts_at_once)
            given = {
                first_row: reader.read_stack(stacks[name][experts], self._region(name))
                for name, first_row in matmul.matrices[0].items()
            }
            matmul.weight_format.store(matmul.matrix(experts), given, afresh=first == 0)

    def _store_one_by_one(self, matmul: Quantized, reader: PieceReader) -> None:
        complete = all(name in self.found for firsts in matmul.matrices for name in firsts)
        for index, firsts in enumerate(matmul.matrices):
            given = {
                first_row: reader.read(self.found[name], self._region(name))
                for name, first_row in firsts.items()
                if name in self.found
            }
            if given:
                matmul.weight_format.store(matmul.matrix(index), given, afresh=complete and index == 0)

    def _stackable(self, names: tuple[str, ...]) -> list[Found]:
        """One piece of each expert, if all are given and stored alike. Otherwise nothing."""
        pieces = [self.found[name] for name in names if name in self.found]
        return pieces if len(pieces) == len(names) and stored_alike(pieces) else []

    def _region(self, name: str) -> Region:
        """This rank's rows and columns of a matmul's piece, in its source."""
        [rows], [inputs] = self.parameters.shards[name]
        return rows.within(self.found[name].row), inputs.within()

    def _count(self, name: str) -> int:
        return math.prod([sum([shard.size for shard in dimension]) for dimension in self.parameters.shards[name]])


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
