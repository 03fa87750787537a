"""Sizes the KV pool from the memory that is free, and allocates it."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from banyan.layers.cache_groups import CacheGroup
from banyan.models.interface import Model
from banyan.runner.caches.layout import BARE_WINDOW_RATIO, Shares
from banyan.settings.config import RunnerConfig, StartupError
from banyan_kernel.worklist import MAX_NESTING

logger = logging.getLogger(__name__)

GIB = 1 << 30
MAX_PAGES = 1 << 20  # the scheduler keeps a Python integer for each
GPU_SLACK = 3 * GIB // 2  # for graphs, kernels' code, cuBLAS's workspaces and fragmentation
CPU_SHARE = 0.25  # of the available memory: other programs live there too


def working_bytes(model: Model, tokens: int, rows: int, taps: int) -> int:
    """An upper bound on the activations of a step, with the layers that a drafter taps and its copies of them."""
    spec, group = model.spec, model.cache_group
    q_width, kv_width = spec.heads * group.head_dim, group.kv_heads * group.head_dim
    attention = (MAX_NESTING + 4) * q_width + 2 * kv_width
    streams = 4 + 4 * taps + spec.picks
    token = model.dtype.itemsize * (streams * spec.hidden_size + 3 * spec.intermediate_size + attention)
    return tokens * token + rows * spec.vocab_size * 16  # logits, and their float32 copies for logprobs


def allocate_kv(
    groups: list[CacheGroup],
    dtype: torch.dtype,
    config: RunnerConfig,
    page_size: int,
    working: int,
    device: torch.device,
) -> list[Tensor]:
    """For each group, [layers, planes, pages, kv_heads, page_size, head_dim], in what `working` bytes leave."""
    dtype = _cached_as(dtype, config)
    page_bytes, room = sum(_page_bytes(group, dtype, page_size) for group in groups), _Room(config, working, device)
    pages = room.pages(lambda pages: (pages + 1) * page_bytes, page_size)
    logger.info("The KV pool holds %s tokens in %.2f GiB.", f"{pages * page_size:,}", pages * page_bytes / GIB)
    return [_pool(group, pages + 1, dtype, page_size, device) for group in groups]


class Stores(NamedTuple):
    """The pools of a CacheLayout."""

    full: list[Tensor]
    windows: list[Tensor]  # each has a blank page after padding's
    states: list[Tensor]  # if there are any, the last inputs and the states: [layers, pages, ...]


def allocate_groups(
    shares: Shares, others: list[CacheGroup], config: RunnerConfig, working: int, device: torch.device
) -> tuple[Stores, list[Tensor]]:
    """As `allocate_kv`, for a model of several groups. `others`, a draft head's, go by the full groups' pages."""
    layout, page_size, room = shares.layout, shares.page_size, _Room(config, working, device)
    dtype = _cached_as(shares.dtype, config)
    page_bytes = sum(_page_bytes(group, dtype, page_size) for group in layout.full + others)
    states = shares.state_pages(room.bytes)
    if not page_bytes and not shares.config.swa_full_tokens_ratio:  # the windows are all the KV that there is
        ratio = 1.0 if config.max_total_tokens else BARE_WINDOW_RATIO
        shares = replace(shares, config=replace(shares.config, swa_full_tokens_ratio=ratio))

    def cost(pages: int) -> int:
        windows = ((shares.window_pages(g, pages) + 2) * _page_bytes(g, dtype, page_size) for g in layout.windows)
        return (pages + 1) * page_bytes + sum(windows) + (states + 1) * shares.state_bytes

    pages = room.pages(cost, page_size)
    stores = Stores([_pool(group, pages + 1, dtype, page_size, device) for group in layout.full], [], [])
    logger.info("The KV pool holds %s tokens in %.2f GiB.", f"{pages * page_size:,}", cost(pages) / GIB)
    for group in layout.windows:
        count = shares.window_pages(group, pages)
        stores.windows.append(_pool(group, count + 2, dtype, page_size, device))
        stores.windows[-1][:, :, 1] = 0
        logger.info("Its %d layers with a window hold %s tokens.", group.layers, f"{count * page_size:,}")
    if state := layout.state:
        for shape, kind in (state.recent, shares.dtype), (state.state, torch.float32):
            stores.states.append(torch.empty(state.layers, states + 1, *shape, dtype=kind, device=device))
        logger.info("Its %d recurrent layers hold %d states.", state.layers, states)
    return stores, [_pool(group, pages + 1, dtype, page_size, device) for group in others]


def _cached_as(dtype: torch.dtype, config: RunnerConfig) -> torch.dtype:
    if config.kv_cache_dtype == "auto":
        return dtype
    if config.device != "cpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        raise StartupError(
            f"--kv-cache-dtype fp8 needs compute capability 8.9, which {torch.cuda.get_device_name()} lacks."
        )
    return torch.float8_e4m3fn


def _page_bytes(group: CacheGroup, dtype: torch.dtype, page_size: int) -> int:
    return group.planes * group.layers * group.kv_heads * group.head_dim * page_size * dtype.itemsize


def _pool(group: CacheGroup, pages: int, dtype: torch.dtype, page_size: int, device: torch.device) -> Tensor:
    shape = group.layers, group.planes, pages, group.kv_heads, page_size, group.head_dim
    pool = torch.empty(shape, dtype=dtype, device=device)
    pool[:, :, 0] = 0  # page 0 is for padding
    return pool


class _Room:
    """The memory that pools may take."""

    def __init__(self, config: RunnerConfig, working: int, device: torch.device) -> None:
        self._wanted, self._working = config.max_total_tokens, working
        self._free, self._total, in_use = device_memory(device)
        if config.mem_fraction_static is not None:
            self.bytes = min(int(config.mem_fraction_static * self._total) - in_use, self._free)
        elif device.type == "cuda":
            self.bytes = self._free - working - GPU_SLACK
        else:
            self.bytes = self._free if config.max_total_tokens else int(self._free * CPU_SHARE)

    def pages(self, cost: Callable[[int], int], page_size: int) -> int:
        """The most full pages whose cost in bytes fits."""
        pages = bisect_right(range(1, MAX_PAGES + 1), self.bytes, key=cost)
        if pages < 1:
            raise StartupError(
                f"There is no memory for a KV pool: {self._free / GIB:.1f} of {self._total / GIB:.1f} GiB are free "
                f"after loading, and a step needs up to {self._working / GIB:.1f} GiB. Free the device, raise "
                "--mem-fraction-static, or lower --chunked-prefill-size, --max-running-requests or --context-length."
            )
        if self._wanted is None:
            return pages
        if self._wanted < page_size:
            raise StartupError(f"--max-total-tokens must be at least --page-size, which is {page_size}.")
        if self._wanted // page_size > pages:
            logger.warning("--max-total-tokens is %d, and only %d fit.", self._wanted, pages * page_size)
        return min(pages, self._wanted // page_size)


def device_memory(device: torch.device) -> tuple[int, int, int]:
    """The bytes that are free, that exist, and that this process holds."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return *torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    memory, in_use = psutil.virtual_memory(), psutil.Process().memory_info().rss
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else "max"
    total = min(memory.total, int(limit)) if limit.isdigit() else memory.total
    return min(memory.available, total - in_use), total, in_use
