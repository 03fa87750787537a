"""Copies tensors from files into their final places, as fast as the page cache gives them up."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import Tensor
from tqdm import tqdm

from banyan.config import StartupError
from banyan.models.weight_files import Stored

MAX_THREADS = 8
BUFFER_BYTES = 16 << 20


def copy_weights(pairs: list[tuple[Stored, Tensor]], device: torch.device) -> None:
    """Fills each tensor, converting its dtype and layout.

    A thread reads a range into a staging buffer, which is pinned for a GPU, and waits for that range's copy.
    Both release the GIL, so one thread's copy overlaps the others' reads.
    """
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    buffers: SimpleQueue[Tensor] = SimpleQueue()
    for _ in range(threads):
        buffers.put(torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"))

    @torch.inference_mode()  # the mode is per thread, and the caller may have allocated the targets in it
    def copy(part: tuple[Stored, int, Tensor]) -> int:
        stored, offset, target = part
        buffer, size = buffers.get(), target.numel() * stored.dtype.itemsize
        try:
            with stored.path.open("rb") as file:
                file.seek(offset)
                if file.readinto(buffer[:size].numpy().data) != size:
                    raise StartupError(f"{stored.path} was truncated while it was being read.")
            source = buffer[:size].view(stored.dtype)
            target.copy_(source if source.dtype == target.dtype else source.to(device))  # converts on the device
        finally:
            buffers.put(buffer)
        return size

    total, interval = sum(stored.size for stored, _ in pairs), 0.1 if sys.stderr.isatty() else 10
    progress = tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, mininterval=interval)
    with progress, ThreadPoolExecutor(threads) as pool:

        def fill(unchanged: list[tuple[Stored, Tensor]]) -> None:
            for size in pool.map(copy, _ranges(unchanged)):
                progress.update(size)

        fill([pair for pair in pairs if not pair[0].relayouts])
        for stored, target in pairs:
            if stored.relayouts:  # one at a time, since each is on the device twice
                whole = torch.empty(stored.shape, dtype=stored.dtype, device=device)
                fill([(stored, whole)])
                target.copy_(stored.laid_out(whole))


def _ranges(pairs: list[tuple[Stored, Tensor]]) -> list[tuple[Stored, int, Tensor]]:
    """Offsets in the files, each with the part of a tensor that a buffer read from there fills."""
    return [
        (stored, stored.offset + i * BUFFER_BYTES, piece)
        for stored, target in sorted(pairs, key=lambda pair: (pair[0].path, pair[0].offset))  # a cold disk's order
        for i, piece in enumerate(target.view(-1).split(BUFFER_BYTES // stored.dtype.itemsize))
    ]
