"""Copies parts of tensors from files to a device, as fast as the page cache gives them up."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from banyan.settings.config import StartupError
from banyan.weights.files import Stored

THREADS = min(8, os.cpu_count() or 1)
BUFFER_BYTES = 16 << 20

Region = tuple[slice, ...]
"""Of a tensor's first dimensions, each with its start and stop."""


class Copy(NamedTuple):
    """The same region of one or more tensors of one type and shape, such as a matrix of several experts."""

    sources: list[Stored]
    region: Region
    target: Tensor  # [sources, *the region's sizes], or any shape that can be viewed so


class _Upload(NamedTuple):
    """Equally many bytes from each of `starts`, which together fit in a buffer. Their `region` is wanted."""

    starts: list[tuple[Path, int]]
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the bytes at one start
    region: Region
    target: Tensor  # [starts, *the region's sizes]


class Reader:
    """A thread fills a staging buffer, which is pinned for a GPU, and waits for that buffer's upload.

    Both release the GIL, so one thread's upload overlaps the others' reads. Rows outside a region are never read.
    """

    def __init__(self, device: torch.device, pool: ThreadPoolExecutor) -> None:
        self._device = device
        self._pool = pool
        self._buffers: SimpleQueue[Tensor | None] = SimpleQueue()
        for _ in range(THREADS):
            self._buffers.put(None)  # made when first needed: weights that come from memory need none

    def copy(self, copies: list[Copy], done: Callable[[int], object] = int) -> None:
        """Converts the dtype, and applies no relayout. `done` is told how many elements have arrived."""
        uploads: list[_Upload] = []
        for sources, region, target in copies:
            if not target.numel():
                continue
            first = sources[0]
            target = target.view(len(sources), *_sizes(first.shape, region))
            starts = [(source.origin, source.offset) for source in sources if isinstance(source.origin, Path)]
            if starts:
                uploads += _split(_Upload(starts, first.dtype, first.shape, region, target))
                continue
            for source, entry in zip(sources, target, strict=True):
                assert isinstance(source.origin, Tensor)
                entry.copy_(source.origin.reshape(source.shape)[region])
            done(target.numel())
        uploads.sort(key=lambda upload: upload.starts[0])  # a cold disk is read in its own order
        for count in self._pool.map(self._upload, uploads):
            done(count)

    def fetch(self, sources: list[Stored], region: Region = ()) -> Tensor:
        """[sources, *the region's sizes] on the device, in the stored dtype."""
        first = sources[0]
        target = torch.empty(len(sources), *_sizes(first.shape, region), dtype=first.dtype, device=self._device)
        self.copy([Copy(sources, region, target)])
        return target

    def laid_out(self, stored: Stored) -> Stored:
        """The whole tensor on the device, in our layout."""
        [tensor] = self.fetch([replace(stored, relayouts=())])
        return Stored.of(stored.laid_out(tensor))

    @torch.inference_mode()  # the mode is per thread, and the caller may have allocated the targets in it
    def _upload(self, upload: _Upload) -> int:
        starts, dtype, shape, region, target = upload
        buffer = self._buffers.get()
        try:
            with torch.cuda.device_of(target):
                if buffer is None:
                    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=target.is_cuda)
                staged = buffer[: len(starts) * math.prod(shape) * dtype.itemsize]
                _read_into(staged.numpy().data, starts)
                source = staged.view(dtype).view(len(starts), *shape)
                if source.dtype != target.dtype or source.shape != target.shape:
                    source = source.to(target.device)  # the device converts and cuts faster than the host
                target.copy_(source[:, *region])
        finally:
            self._buffers.put(buffer)
        return target.numel()


def _read_into(buffer: memoryview, starts: list[tuple[Path, int]]) -> None:
    """Fills equal parts of the buffer, one from each start."""
    size = len(buffer) // len(starts)
    filled = 0
    for path, starts_in_file in itertools.groupby(starts, key=lambda start: start[0]):
        with path.open("rb") as file:
            for _, offset in starts_in_file:
                file.seek(offset)
                if file.readinto(buffer[filled : filled + size]) != size:
                    raise StartupError(f"{path} was truncated while it was being read.")
                filled += size


def _sizes(shape: tuple[int, ...], region: Region) -> tuple[int, ...]:
    return *(span.stop - span.start for span in region), *shape[len(region) :]


def _split(whole: _Upload) -> Iterator[_Upload]:
    """Into uploads that fit in a buffer: small tensors share one, and a large tensor takes several."""
    starts, dtype, shape, region, target = whole
    shape = shape or (1,)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    rows = region[0] if region else slice(0, shape[0])
    row_count = rows.stop - rows.start
    target = target.view(len(starts), row_count, *target.shape[2:])

    def starts_of_row(row: int, tensors: slice = slice(None)) -> list[tuple[Path, int]]:
        return [(path, offset + (rows.start + row) * row_bytes) for path, offset in starts[tensors]]

    if row_bytes > BUFFER_BYTES:
        for row in range(row_count):
            yield from _split(_Upload(starts_of_row(row), dtype, shape[1:], region[1:], target[:, row]))
        return
    rows_at_once = min(row_count, BUFFER_BYTES // row_bytes)
    tensors_at_once = BUFFER_BYTES // (rows_at_once * row_bytes)
    for first in range(0, len(starts), tensors_at_once):
        tensors = slice(first, first + tensors_at_once)
        for row in range(0, row_count, rows_at_once):
            part = target[tensors, row : row + rows_at_once]
            part_shape = part.shape[1], *shape[1:]
            yield _Upload(starts_of_row(row, tensors), dtype, part_shape, (slice(None), *region[1:]), part)
