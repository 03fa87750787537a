"""Whether a server has a host tier, and how much of the host's memory each of its ranks gives it."""

from typing import NamedTuple

from banyan.process.memory import GIB
from banyan.settings.config import Config

# Pinned memory cannot be swapped out, so the tier leaves some of what is free.
ASKED_SHARE = 3 / 4
DEFAULT_SHARE = 2 / 3  # of what is free beyond GROWTH_BYTES
GROWTH_BYTES = 4 * GIB  # for each rank: its process, and the front's and the detokenizer's, grow under load
LEAST_DEFAULT_POOLS = 1 / 8  # a smaller tier holds hardly more than the pages that the pool would keep free for it


class TierSize(NamedTuple):
    """Of one rank."""

    pages: int = 0
    wanted_pages: int = 0  # if the host had the memory
    least_free_bytes: int = 0  # the tier stops growing when the host has less


def wants_tier(config: Config, on_gpu: bool, generates: bool) -> bool:
    if config.transfer.enable_hierarchical_cache:
        return True
    is_turned_off = config.transfer.disable_hierarchical_cache or config.scheduler.disable_radix_cache
    return on_gpu and generates and not is_turned_off


def size_tier(config: Config, pool_pages: int, page_bytes: int, free_bytes: int) -> TierSize:
    """The ranks and replicas on a machine share its memory equally."""
    settings = config.transfer
    wanted_pages = int(settings.hicache_ratio * pool_pages)
    if settings.hicache_size:
        wanted_pages = int(settings.hicache_size * 1e9 / page_bytes)

    ranks = config.parallel.dp_size * len(config.parallel.node_ranks)
    if settings.enable_hierarchical_cache:
        fitting_pages = int(ASKED_SHARE * free_bytes / ranks / page_bytes)
    else:
        fitting_pages = int(DEFAULT_SHARE * (free_bytes / ranks - GROWTH_BYTES) / page_bytes)
        if fitting_pages < LEAST_DEFAULT_POOLS * pool_pages:
            fitting_pages = 0
    pages = min(wanted_pages, fitting_pages)
    left_bytes = free_bytes - ranks * pages * page_bytes
    return TierSize(pages, wanted_pages, least_free_bytes=min(left_bytes // 2, ranks * GROWTH_BYTES))
