"""Sizes the pool from the memory that is free."""

import logging
from bisect import bisect_right
from dataclasses import dataclass

import torch

from banyan.models.interface import Model
from banyan.process.memory import GIB, MemoryStatus, host_memory
from banyan.protocol.capacity import SPARE_PAGES, GroupCapacity
from banyan.runner.caches.layout import CacheDtypes, CacheLayout, GroupLayout
from banyan.runner.limits import Limits
from banyan.settings.config import Config, StartupError
from banyan_kernel.attention.worklist import MAX_NESTING
from banyan_kernel.slots import MAX_NODES

logger = logging.getLogger(__name__)

MAX_PAGES = 1 << 20  # the scheduler keeps a Python integer for each
GPU_SLACK = 3 * GIB // 2  # for graphs, kernels' code, cuBLAS's workspaces and fragmentation
CPU_SHARE = 0.25  # of the available memory: other programs live there too
STATES_PER_REQUEST = 3  # its own, the checkpoint that it resumes from, and one that it saves
TREE_PAGES_PER_WINDOW_ENTRY = 8  # if no layer is full, so that the tree's pages cost nothing

# What comes on top of --max-total-tokens, unless a flag sets the group's ceiling:
WINDOW_RATIO = 1 / 2  # window tokens for each of those
CACHED_STATES_PER_REQUEST = 8
MOST_STATE_SHARE = 1 / 2  # of the memory


@dataclass(frozen=True)
class PoolSize:
    """The fields of Capacity that have these names."""

    num_pages: int
    extra_pages: int
    pool_pages: int
    groups: tuple[GroupCapacity, ...]
    max_running_requests: int


def cache_dtypes(config: Config, model_dtype: torch.dtype, device: torch.device) -> CacheDtypes:
    kv_dtype = model_dtype
    if config.runner.kv_cache_dtype.startswith("fp8"):
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            card = torch.cuda.get_device_name(device)
            raise StartupError(f"--kv-cache-dtype fp8 needs compute capability 8.9, which {card} lacks.")
        kv_dtype = torch.float8_e4m3fn
    state_name = config.cache.mamba_ssm_dtype
    state_dtype = torch.float32 if state_name == "auto" else getattr(torch, state_name)
    return CacheDtypes(kv_dtype, model_dtype, state_dtype)


def activation_bytes(model: Model, tokens: int, logit_rows: int, taps: int) -> int:
    """An upper bound on the activations of a step, with the layers that a head taps."""
    spec = model.spec
    attention_width = 0
    for cache in model.caches:
        if cache.attention is not None:
            kv_heads, head_dim = cache.tensors[0].shape
            width = ((MAX_NESTING + 4) * cache.attention.heads + 2 * kv_heads) * head_dim
            attention_width = max(attention_width, width)
    # A head keeps its taps and its states. The rest of its memory is what the forward pass has given back by then.
    head_streams = taps + 1 if taps else 0
    streams = 4 + head_streams + spec.top_k
    token_bytes = model.dtype.itemsize * (streams * spec.hidden_size + 3 * spec.intermediate_size + attention_width)
    return tokens * token_bytes + logit_rows * spec.vocab_size * 16  # logits, and their float32 copies for logprobs


def device_memory(device: torch.device) -> MemoryStatus:
    if device.type != "cuda":
        return host_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return MemoryStatus(free, total, torch.cuda.memory_reserved(device))


def pool_budget(config: Config, memory: MemoryStatus, working_bytes: int, on_gpu: bool) -> int:
    """The bytes that the pool may take."""
    fraction = config.runner.mem_fraction_static
    if fraction is not None:
        return min(int(fraction * memory.total) - memory.held, memory.free)
    if on_gpu:
        return memory.free - working_bytes - GPU_SLACK
    return memory.free if config.runner.max_total_tokens else int(memory.free * CPU_SHARE)


def most_full_pages(layout: CacheLayout, config: Config, limits: Limits, budget: int) -> int:
    """The most pages of full attention that one request can fill."""
    needs = _GroupNeeds(layout, config, limits)
    return bisect_right(range(1, MAX_PAGES + 1), _fitting_pages(layout, budget), key=needs.least_pool_pages)


def _fitting_pages(layout: CacheLayout, budget: int) -> int:
    return min(budget // layout.page_bytes - SPARE_PAGES, MAX_PAGES)


def size_pool(layout: CacheLayout, config: Config, limits: Limits, budget: int) -> PoolSize | None:
    """None if the budget does not hold one request of one page."""
    needs = _GroupNeeds(layout, config, limits)
    fitting_pages = _fitting_pages(layout, budget)
    num_pages = most_full_pages(layout, config, limits, budget)
    if num_pages < 1:
        return None

    pool_pages = fitting_pages
    wanted_tokens = config.runner.max_total_tokens
    if wanted_tokens is not None:
        if wanted_tokens < limits.page_size:
            raise StartupError(f"--max-total-tokens must be at least --page-size, which is {limits.page_size}.")
        if wanted_tokens // limits.page_size > num_pages:
            logger.warning("--max-total-tokens is %d, and only %d fit.", wanted_tokens, num_pages * limits.page_size)
        num_pages = min(num_pages, wanted_tokens // limits.page_size)
        pool_pages = min(fitting_pages, needs.usual_pool_pages(num_pages, fitting_pages))

    max_states = config.cache.max_mamba_cache_size if layout.states else None
    return PoolSize(
        num_pages=num_pages,
        extra_pages=pool_pages - num_pages if layout.full else pool_pages,
        pool_pages=pool_pages,
        groups=needs.capacities(num_pages, pool_pages),
        max_running_requests=min(limits.rows, max_states // STATES_PER_REQUEST) if max_states else limits.rows,
    )


class _GroupNeeds:
    """What the windows and states need beside `num_pages` of full attention."""

    def __init__(self, layout: CacheLayout, config: Config, limits: Limits) -> None:
        self._layout = layout
        self._limits = limits
        self._window_ratio = config.cache.swa_full_tokens_ratio
        self._max_states = config.cache.max_mamba_cache_size
        if layout.states and self._max_states is not None and self._max_states < STATES_PER_REQUEST:
            raise StartupError(f"A request needs {STATES_PER_REQUEST} recurrent states. Raise --max-mamba-cache-size.")

    def least_pool_pages(self, num_pages: int) -> int:
        """A request that runs alone must be able to finish."""
        ratio = 0.0 if self._layout.full else self._window_ratio or 1 / TREE_PAGES_PER_WINDOW_ENTRY
        return self._pool_pages(num_pages, ratio, STATES_PER_REQUEST)

    def usual_pool_pages(self, num_pages: int, fitting_pages: int) -> int:
        ratio = self._window_ratio or (WINDOW_RATIO if self._layout.full else 1.0)
        pages_per_state = max(1, sum(group.pages_per_entry for group in self._layout.states))
        fitting_states = int(MOST_STATE_SHARE * fitting_pages) // pages_per_state
        states = self._max_states or min(CACHED_STATES_PER_REQUEST * self._limits.rows, fitting_states)
        return self._pool_pages(num_pages, ratio, max(states, STATES_PER_REQUEST))

    def capacities(self, num_pages: int, pool_pages: int) -> tuple[GroupCapacity, ...]:
        groups = []
        for group in self._layout.windows:
            ceiling = pool_pages // group.pages_per_entry
            if self._window_ratio is not None:
                ceiling = min(ceiling, self._window_entries(group, num_pages, self._window_ratio))
            groups.append(GroupCapacity(ceiling, group.window_size, group.pages_per_entry))
        for group in self._layout.states:
            ceiling = self._max_states or pool_pages // group.pages_per_entry
            groups.append(GroupCapacity(ceiling, None, group.pages_per_entry))
        return tuple(groups)

    def _pool_pages(self, num_pages: int, window_ratio: float, states: int) -> int:
        pages = num_pages if self._layout.full else 0
        for group in self._layout.windows:
            pages += self._window_entries(group, num_pages, window_ratio) * group.pages_per_entry
        return pages + sum(states * group.pages_per_entry for group in self._layout.states)

    def _window_entries(self, group: GroupLayout, num_pages: int, ratio: float) -> int:
        """At least one request's window, a step and its drafts."""
        least = (group.window_size + self._limits.tokens + 3 * MAX_NODES) // self._limits.page_size + 3
        return min(num_pages, max(least, int(ratio * num_pages)))
