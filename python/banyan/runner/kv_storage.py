"""Sizes the KV pool from the memory that is free, and allocates it."""

import logging
from pathlib import Path

import psutil
import torch
from torch import Tensor

from banyan.config import RunnerConfig, StartupError
from banyan.models.interface import Model
from banyan.plan import CacheGroup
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
    page_bytes = (
        sum(group.planes * group.layers * group.kv_heads * group.head_dim for group in groups)
        * page_size
        * dtype.itemsize
    )
    free, total, in_use = _memory(device)
    if config.mem_fraction_static is not None:
        room = min(int(config.mem_fraction_static * total) - in_use, free)
    elif device.type == "cuda":
        room = free - working - GPU_SLACK
    else:
        room = free if config.max_total_tokens else int(free * CPU_SHARE)
    pages = min(room // page_bytes - 1, MAX_PAGES)
    if pages < 1:
        raise StartupError(
            f"There is no memory for a KV pool: {free / GIB:.1f} of {total / GIB:.1f} GiB are free after loading, and "
            f"a step needs up to {working / GIB:.1f} GiB. Free the device, raise --mem-fraction-static, or lower "
            "--chunked-prefill-size, --max-running-requests or --context-length."
        )
    if config.max_total_tokens is not None:
        if config.max_total_tokens < page_size:
            raise StartupError(f"--max-total-tokens must be at least --page-size, which is {page_size}.")
        if config.max_total_tokens // page_size > pages:
            logger.warning("--max-total-tokens is %d, and only %d fit.", config.max_total_tokens, pages * page_size)
        pages = min(pages, config.max_total_tokens // page_size)
    shapes = [(group.layers, group.planes, pages + 1, group.kv_heads, page_size, group.head_dim) for group in groups]
    pools = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    for pool in pools:
        pool[:, :, 0] = 0  # page 0 is for padding
    logger.info("The KV pool holds %s tokens in %.2f GiB.", f"{pages * page_size:,}", pages * page_bytes / GIB)
    return pools


def _memory(device: torch.device) -> tuple[int, int, int]:
    """The bytes that are free, that exist, and that this process holds."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return *torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    memory, in_use = psutil.virtual_memory(), psutil.Process().memory_info().rss
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else "max"
    total = min(memory.total, int(limit)) if limit.isdigit() else memory.total
    return min(memory.available, total - in_use), total, in_use
