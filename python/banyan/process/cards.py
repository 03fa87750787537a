"""The machine's NVIDIA cards as the driver lists them, whether or not torch can use them."""

import os
import subprocess
from typing import NamedTuple

from banyan.settings.config import Config, StartupError

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,driver_version", "--format=csv,noheader,nounits"]
_PATIENCE_SECONDS = 30


class Card(NamedTuple):
    name: str
    memory_bytes: int | None  # a card that shares the host's memory reports none
    driver: str


def visible_cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES leaves, in its order. There are none without a driver."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=_PATIENCE_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    by_index = {}
    by_uuid = {}
    for line in listing.splitlines():
        index, uuid, name, mebibytes, driver = line.split(", ")
        card = Card(name, int(mebibytes) << 20 if mebibytes.isdecimal() else None, driver)
        by_index[index] = card
        by_uuid[uuid] = card
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return list(by_index.values())
    known = by_index | by_uuid
    return [known[entry.strip()] for entry in chosen.split(",") if entry.strip() in known]


def check_card_count(config: Config, found: int) -> None:
    sizes = config.parallel
    ranks = sizes.dp_size * len(sizes.node_ranks)
    last = sizes.base_gpu_id + (ranks - 1) * sizes.gpu_id_step
    if last >= found:
        raise StartupError(
            f"This machine's {ranks} rank(s) need GPUs {sizes.base_gpu_id} to {last}, and it has {found}. "
            "Lower the sizes or --base-gpu-id, or raise --nnodes."
        )
    if sizes.gpu_id_step == 0 and ranks > 1 and config.runner.max_total_tokens is None:
        raise StartupError("Ranks that share a card need --max-total-tokens, or the first would take all its memory.")
