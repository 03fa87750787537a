"""The host tier that a launch line would have on this machine."""

from banyan.check.memory import RankMemory
from banyan.kv_transfer.tier_size import size_tier, wants_tier
from banyan.process.memory import GIB, host_memory
from banyan.settings.config import Config


def describe_tier(config: Config, ranks: list[RankMemory], card_bytes: int) -> str:
    if not wants_tier(config, on_gpu=True, generates=ranks[0].loaded.model.pooling is None):
        return "off"
    free_bytes = host_memory().free
    pool_pages = min(rank.pool(config, card_bytes).pool_pages for rank in ranks)
    page_bytes = max(rank.layout.page_bytes for rank in ranks)
    pages = size_tier(config, pool_pages, page_bytes, free_bytes).pages
    machine = f"this machine has {free_bytes / GIB:.1f} GiB free"
    if not pages:
        return f"none, since {machine}"
    size = f"up to {pages * page_bytes / GIB:.1f} GiB for each card, or {pages / pool_pages:.1f} times its KV pool"
    return f"{size}, as {machine}"
