"""Whether the memory has room for a draft layer that no flag asked for."""

import torch

from banyan.distributed.groups import ParallelContext
from banyan.process.memory import GIB
from banyan.runner.caches.sizing import most_full_pages
from banyan.runner.loaded import LoadedModel
from banyan.settings.config import Config

MOST_SHARE = 1 / 5  # of the memory that the pool would have without it


def lack_of_room(
    loaded: LoadedModel, config: Config, parallel: ParallelContext, device: torch.device, budget: int
) -> str:
    """Why the layer has to give way, or nothing. `budget` is what it leaves for the pool, in bytes."""
    plain = loaded.without_drafts()
    layout = loaded.cache_layout(config, device)
    plain_layout = plain.cache_layout(config, device)
    taken = loaded.weight_bytes - plain.weight_bytes
    taken += loaded.working_bytes(layout, parallel) - plain.working_bytes(plain_layout, parallel)

    page_size = loaded.limits.page_size
    needed_tokens = config.runner.max_total_tokens or loaded.limits.length
    if most_full_pages(layout, config, loaded.limits, budget) < needed_tokens // page_size:
        flag = "--max-total-tokens" if config.runner.max_total_tokens else "--context-length"
        text_only = " For text alone, --language-model-only frees the vision tower's memory." if loaded.vision else ""
        return (
            f"Beside it, the KV pool would not hold {needed_tokens:,} tokens. "
            f"Lower {flag}, or pass --speculative-algorithm NEXTN.{text_only}"
        )
    if taken > MOST_SHARE * (budget + taken):
        return (
            f"It would take {taken / GIB:.1f} of the {(budget + taken) / GIB:.1f} GiB that are left for the KV pool. "
            "--speculative-algorithm NEXTN uses it all the same."
        )
    return ""
