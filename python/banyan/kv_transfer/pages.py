"""Copies pages between the device's pool and host memory, on a thread and a stream of their own.

On the host a page is one row of bytes, which holds its stretch of every lane of the pool. The device gathers or
scatters a block of such rows at a time, so that only large copies cross the bus.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

BLOCK_BYTES = 32 << 20  # near the bus's full speed, and a step's own upload never waits long behind one
SLAB_BYTES = 256 << 20


class HostPages:
    """Numbered from 0. Pinning is slow, so memory is taken a slab at a time, when it is first asked for."""

    def __init__(self, count: int, page_bytes: int, device: torch.device) -> None:
        self._count = count
        self._page_bytes = page_bytes
        self._device = device
        # torch rounds pinned allocations up to a power of two.
        self._slab_pages = max(SLAB_BYTES, 1 << (16 * page_bytes - 1).bit_length()) // page_bytes
        self._slabs: dict[int, Tensor] = {}

    def runs(self, pages: Sequence[int]) -> list[Tensor]:
        """The pages in order, as the fewest tensors of [pages, page_bytes]."""
        runs = []
        start = 0
        for end in range(1, len(pages) + 1):
            if end == len(pages) or pages[end] != pages[end - 1] + 1 or pages[end] % self._slab_pages == 0:
                index, offset = divmod(pages[start], self._slab_pages)
                runs.append(self._slab(index)[offset : offset + end - start])
                start = end
        return runs

    def _slab(self, index: int) -> Tensor:
        if index not in self._slabs:
            on_gpu = self._device.type == "cuda"
            with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
                self._slabs[index] = torch.empty(self._slab_shape(index), dtype=torch.uint8, pin_memory=on_gpu)
        return self._slabs[index]

    def _slab_shape(self, index: int) -> tuple[int, int]:
        return min(self._slab_pages, self._count - index * self._slab_pages), self._page_bytes


class _Bank:
    """A tensor of [lanes, pages, width] bytes as a matrix, with a row for each page of each lane."""

    def __init__(self, bank: Tensor) -> None:
        lanes, pages, width = bank.shape
        rows = bank.view(lanes * pages, width)
        self.page_bytes = lanes * width
        self._rows = rows.view(torch.int64) if width % 8 == 0 else rows  # wide elements are copied faster
        self._firsts = torch.arange(lanes, device=bank.device) * pages

    def gather(self, pages: Tensor) -> Tensor:
        return self._rows.index_select(0, self._indices(pages)).view(torch.uint8).view(len(pages), -1)

    def scatter(self, pages: Tensor, block: Tensor) -> None:
        rows = block.clone(memory_format=torch.contiguous_format) if block.stride(0) > self.page_bytes else block
        self._rows.index_copy_(0, self._indices(pages), rows.view(self._rows.dtype).view(-1, self._rows.shape[1]))

    def _indices(self, pages: Tensor) -> Tensor:
        return (pages[:, None] + self._firsts).view(-1)


class PageCopier:
    """Copies run in the order in which they were asked for. No step may be writing their pages."""

    def __init__(self, banks: Sequence[Tensor]) -> None:
        self.device = device = banks[0].device
        self._banks = [_Bank(bank) for bank in banks]
        self.page_bytes = sum(bank.page_bytes for bank in self._banks)
        self.block_pages = max(BLOCK_BYTES // self.page_bytes, 1)
        self._thread = ThreadPoolExecutor(1, "pages")
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._stream.wait_stream(torch.cuda.current_stream(device))
            block = self.new_block()
            padding = [0] * self.block_pages
            for to_host in True, False:  # loads the kernels, and leaves the stream its memory
                self.copy(padding, block, range(self.block_pages), to_host).result()

    def new_block(self) -> HostPages:
        return HostPages(self.block_pages, self.page_bytes, self.device)

    def copy(self, pages: Sequence[int], host: HostPages, host_pages: Sequence[int], to_host: bool) -> Future[None]:
        # A step in flight may still load, and mask, a page that has left its window. A load must not put NaN there.
        launched = None
        if self._stream and not to_host:
            launched = torch.cuda.default_stream(self.device).record_event()
        return self._thread.submit(self._copy, pages, host, host_pages, to_host, launched)

    def wait(self) -> None:
        """Returns once every copy so far has ended, and its callbacks have run."""
        self._thread.submit(lambda: None).result()

    @torch.inference_mode()
    def _copy(
        self, pages: Sequence[int], host: HostPages, host_pages: Sequence[int], to_host: bool, after: torch.Event | None
    ) -> None:
        move = self._save if to_host else self._load
        if self._stream and after:
            self._stream.wait_event(after)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            indices = torch.tensor(pages, dtype=torch.int64, pin_memory=self._stream is not None)
            indices = indices.to(self.device, non_blocking=True)
            for first in range(0, len(pages), self.block_pages):
                block = slice(first, first + self.block_pages)
                move(indices[block], host.runs(host_pages[block]))
        if self._stream:
            self._stream.record_event().synchronize()

    def _save(self, pages: Tensor, runs: list[Tensor]) -> None:
        parts = [bank.gather(pages) for bank in self._banks]
        block = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for run, part in zip(runs, block.split([len(run) for run in runs])):
            run.copy_(part, non_blocking=True)

    def _load(self, pages: Tensor, runs: list[Tensor]) -> None:
        block = torch.empty(len(pages), self.page_bytes, dtype=torch.uint8, device=self.device)
        for run, part in zip(runs, block.split([len(run) for run in runs])):
            part.copy_(run, non_blocking=True)
        for bank, part in zip(self._banks, block.split([bank.page_bytes for bank in self._banks], 1)):
            bank.scatter(pages, part)
