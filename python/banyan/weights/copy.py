"""Copies parts of tensors from files to a device, as fast as the page cache gives them up."""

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


class _Range(NamedTuple):
    """Bytes that fit in a buffer. They have `shape`, and their `region` is wanted."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    region: Region
    target: Tensor


class Reader:
    """A thread reads a range into a staging buffer, which is pinned for a GPU, and waits for that range's copy.

    Both release the GIL, so one thread's copy overlaps the others' reads. Rows outside a region are never read.
    """

    def __init__(self, device: torch.device, pool: ThreadPoolExecutor) -> None:
        self._device = device
        self._pool = pool
        self._buffers: SimpleQueue[Tensor | None] = SimpleQueue()
        for _ in range(THREADS):
            self._buffers.put(None)  # made when first needed: weights that come from memory need none

    def copy(self, parts: list[tuple[Stored, Region, Tensor]], done: Callable[[int], object] = int) -> None:
        """Fills each tensor from a region of as many elements, converting the dtype. Relayouts are not applied."""
        ranges: list[_Range] = []
        for stored, region, target in parts:
            shaped = target.view(_sizes(stored.shape, region))
            if isinstance(stored.origin, Tensor):
                shaped.copy_(stored.origin.reshape(stored.shape)[region])
                done(target.numel())
            else:
                ranges += _split(_Range(stored.origin, stored.offset, stored.dtype, stored.shape, region, shaped))
        for count in self._pool.map(self._copy, sorted(ranges, key=lambda each: each[:2])):  # a cold disk's order
            done(count)

    def fetch(self, stored: Stored, region: Region = ()) -> Tensor:
        target = torch.empty(_sizes(stored.shape, region), dtype=stored.dtype, device=self._device)
        self.copy([(stored, region, target)])
        return target

    def laid_out(self, stored: Stored) -> Stored:
        """The whole tensor on the device, in our layout."""
        return Stored.of(stored.laid_out(self.fetch(replace(stored, relayouts=()))))

    @torch.inference_mode()  # the mode is per thread, and the caller may have allocated the targets in it
    def _copy(self, part: _Range) -> int:
        buffer = self._buffers.get()
        size = math.prod(part.shape) * part.dtype.itemsize
        try:
            with torch.cuda.device_of(part.target):
                if buffer is None:
                    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=part.target.is_cuda)
                with part.path.open("rb") as file:
                    file.seek(part.offset)
                    if file.readinto(buffer[:size].numpy().data) != size:
                        raise StartupError(f"{part.path} was truncated while it was being read.")
                source = buffer[:size].view(part.dtype).view(part.shape)
                if source.dtype != part.target.dtype or source.shape != part.target.shape:
                    source = source.to(part.target.device)  # which converts and cuts faster than the host
                part.target.copy_(source[part.region])
        finally:
            self._buffers.put(buffer)
        return part.target.numel()


def _sizes(shape: tuple[int, ...], region: Region) -> tuple[int, ...]:
    return *(span.stop - span.start for span in region), *shape[len(region) :]


def _split(whole: _Range) -> Iterator[_Range]:
    path, offset, dtype, shape, region, target = whole
    if not shape or not target.numel():
        yield from [whole] if target.numel() else []
        return
    stride = math.prod(shape[1:]) * dtype.itemsize
    offset += region[0].start * stride if region else 0
    if stride > BUFFER_BYTES:
        for i, row in enumerate(target):
            yield from _split(_Range(path, offset + i * stride, dtype, shape[1:], region[1:], row))
        return
    count = BUFFER_BYTES // stride
    for i, rows in enumerate(target.split(count)):
        inner = slice(None), *region[1:]
        yield _Range(path, offset + i * count * stride, dtype, (len(rows), *shape[1:]), inner, rows)
