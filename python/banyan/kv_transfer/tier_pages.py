"""The host tier's memory. It is taken in slabs on threads of its own, for as long as the host has some."""

import mmap
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from banyan.kv_transfer.pages import HostPages
from banyan.process.memory import host_memory
from banyan.protocol.sizes import cdiv

PINNING_THREADS = 4  # page faults take most of the time, and run in parallel


class TierPages(HostPages):
    def __init__(self, count: int, page_bytes: int, device: torch.device, least_free_bytes: int) -> None:
        super().__init__(count, page_bytes, device)
        self._least_free_bytes = least_free_bytes
        self._thread = ThreadPoolExecutor(1, "growth")

    @property
    def ready_pages(self) -> int:
        return min(len(self._slabs) * self._slab_pages, self._count)

    def grow(self, count: int) -> Future[None]:
        """Takes the memory for so many pages in all. The future fails if the host has too little."""
        return self._thread.submit(self._grow, count)

    def _grow(self, count: int) -> None:
        missing = range(len(self._slabs), cdiv(count, self._slab_pages))
        with ThreadPoolExecutor(PINNING_THREADS, "pinning") as threads:
            for index, slab in zip(missing, threads.map(self._take_slab, missing)):
                self._slabs[index] = slab

    def _slab(self, index: int) -> Tensor:
        return self._slabs[index]

    def _take_slab(self, index: int) -> Tensor:
        pages, page_bytes = self._slab_shape(index)
        if host_memory().free - pages * page_bytes < self._least_free_bytes:
            raise MemoryError("Too little of the host's memory is free.")
        return _new_memory(pages * page_bytes, self._device).view(pages, page_bytes)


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
