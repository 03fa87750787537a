"""The host tier's memory. It is taken a slab at a time on a thread of its own, for as long as the host has some."""

import mmap
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from banyan.kv_transfer.pages import HostPages
from banyan.process.memory import host_memory
from banyan.protocol.sizes import cdiv


class TierPages(HostPages):
    """Once a slab could not be had, it and all later ones raise MemoryError."""

    def __init__(self, count: int, page_bytes: int, device: torch.device, least_free_bytes: int) -> None:
        super().__init__(count, page_bytes, device)
        self._least_free_bytes = least_free_bytes
        self._thread = ThreadPoolExecutor(1, "pinning")
        self._ordered: list[Future[Tensor]] = []
        self._is_exhausted = False

    def grow(self, count: int) -> None:
        """Orders the memory for so many pages in all, and returns without waiting."""
        for index in range(len(self._ordered), cdiv(min(count, self._count), self._slab_pages)):
            self._ordered.append(self._thread.submit(self._take_slab, self._slab_shape(index)))

    def _slab(self, index: int) -> Tensor:
        return self._ordered[index].result()

    def _take_slab(self, shape: tuple[int, int]) -> Tensor:
        size = shape[0] * shape[1]
        try:
            if self._is_exhausted or host_memory().free - size < self._least_free_bytes:
                raise MemoryError("Too little of the host's memory is free.")
            return _new_memory(size, self._device).view(shape)
        except (MemoryError, OSError, RuntimeError) as error:
            self._is_exhausted = True
            raise MemoryError(str(error)) from error


def _new_memory(size: int, device: torch.device) -> Tensor:
    """For a GPU it is pinned.

    The driver holds a lock while it pins, and launches wait for it. Most of the time of pinning goes into page faults,
    so those are taken first. numpy asks for huge pages, and writes without the GIL.
    """
    padded = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)  # no two slabs may share a page of the system's
    start = -padded.ctypes.data % mmap.PAGESIZE
    array = padded[start : start + size]
    if device.type == "cuda":
        array[:: mmap.PAGESIZE] = 0
        runtime = torch.cuda.cudart()
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostRegister(array.ctypes.data, size, 0))
        weakref.finalize(array, runtime.cudaHostUnregister, array.ctypes.data).atexit = False
    return torch.from_numpy(array)
