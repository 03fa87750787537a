"""Sorts a model's layers into cache groups, and shares the memory among the groups' pools."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch

from banyan.layers.cache_groups import CacheGroup, StateGroup
from banyan.models.interface import Grouped, Model
from banyan.settings.config import CacheConfig, Config, StartupError
from banyan_kernel.slots import MAX_NODES

WINDOW_RATIO = 1 / 2  # a window pool's tokens to the full pool's
BARE_WINDOW_RATIO = 1 / 8  # if no layer is full, and the full pool's pages only name the tree's places
STATE_SHARE = 1 / 2  # of the memory
STATES_A_REQUEST, MOST_STATES_A_REQUEST = 3, 8  # its own, one that it resumes from or is saving, and the cached


def frees_windows(config: Config) -> bool:
    """If not, layers with a window keep all their pages in a full group, and attention masks the old ones."""
    masks = config.runner.attention_backend == "flashinfer" or config.parallel.pp_size > 1  # stages' groups differ
    return not (config.cache.disable_hybrid_swa_memory or masks or config.transfer.moves_pages)


@dataclass(frozen=True)
class CacheLayout:
    """The tree's pages number every full group's. Each other group has a pool and a page table of its own."""

    full: list[CacheGroup]  # at least one, though it may have no layers
    windows: list[CacheGroup]
    state: StateGroup | None
    homes: list[tuple[int, int]]  # by layer: a group, counted in the order above, and a layer of that group

    @classmethod
    def of(cls, model: Model, config: Config) -> "CacheLayout | None":
        """None if `model.cache_group` says it all."""
        if not isinstance(model, Grouped):
            return None
        longest = model.spec.context_length if frees_windows(config) else 0
        counts: Counter[CacheGroup | StateGroup] = Counter()
        places: list[tuple[CacheGroup | StateGroup, int]] = []
        for kind in model.layer_caches:
            if isinstance(kind, int):
                places.append(places[kind])
                continue
            if isinstance(kind, CacheGroup) and kind.window and kind.window >= longest:
                kind = replace(kind, window=None)
            places.append((kind, counts[kind]))
            counts[kind] += 1
        paged = [kind for kind in counts if isinstance(kind, CacheGroup)]
        full = [kind for kind in paged if not kind.window] or [replace(model.cache_group, layers=1)]
        windows, states = (
            [kind for kind in paged if kind.window],
            [kind for kind in counts if isinstance(kind, StateGroup)],
        )
        if counts[full[0]] == len(places):
            return None
        assert len(states) <= 1, "a model's recurrent layers have one shape"
        state = replace(states[0], layers=counts[states[0]]) if states else None
        homes = [([*full, *windows, *states].index(kind), layer) for kind, layer in places]
        full, windows = ([replace(kind, layers=counts[kind]) for kind in kinds] for kinds in (full, windows))
        return cls(full, windows, state, homes)


@dataclass(frozen=True)
class Shares:
    """The sizes of the side groups' pools. `step` and `rows` are the most tokens and requests in a step."""

    layout: CacheLayout
    config: CacheConfig
    dtype: torch.dtype
    page_size: int
    step: int
    rows: int

    def window_pages(self, group: CacheGroup, full_pages: int) -> int:
        """A request that runs alone always finds its window, a step and its drafts."""
        assert group.window is not None
        least = (group.window + self.step + 3 * MAX_NODES) // self.page_size + 3
        ratio = self.config.swa_full_tokens_ratio or WINDOW_RATIO
        return min(full_pages, max(least, int(ratio * full_pages)))

    def state_pages(self, room: int) -> int:
        if self.layout.state is None:
            return 0
        fitting = min(int(STATE_SHARE * room) // self.state_bytes, MOST_STATES_A_REQUEST * self.rows)
        if (pages := self.config.max_mamba_cache_size or fitting) < STATES_A_REQUEST:
            raise StartupError(
                f"A request needs {STATES_A_REQUEST} recurrent states of {self.state_bytes >> 20} MiB, and the "
                f"pool would hold {max(pages, 0)}. Free the device, or raise --max-mamba-cache-size."
            )
        return pages

    @property
    def state_bytes(self) -> int:
        if (state := self.layout.state) is None:
            return 0
        return state.layers * (math.prod(state.recent) * self.dtype.itemsize + math.prod(state.state) * 4)
