"""The memory that all cache groups share, and each group's views of it. layout.py describes its shape."""

import logging

import torch
from torch import Tensor

from banyan.process.memory import GIB
from banyan.protocol.capacity import SPARE_PAGES
from banyan.runner.caches.layout import CacheLayout, GroupLayout
from banyan.runner.caches.sizing import PoolSize, device_memory, pool_budget, size_pool
from banyan.runner.limits import Limits
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)


class DevicePool:
    def __init__(self, layout: CacheLayout, size: PoolSize, device: torch.device) -> None:
        self.layout = layout
        self.size = size
        self.device = device
        # Padding may leave NaN in page 0. So an entry that has left a window points at this page, which stays zero.
        self.blank_page = size.pool_pages + 1
        self.banks: list[Tensor] = []
        for bank in layout.banks:
            memory = torch.empty(
                bank.lanes, size.pool_pages + SPARE_PAGES, bank.width, dtype=torch.uint8, device=device
            )
            memory[:, 0] = 0
            memory[:, self.blank_page] = 0
            self.banks.append(memory)

    @classmethod
    def in_free_memory(
        cls, layout: CacheLayout, config: Config, limits: Limits, working_bytes: int, device: torch.device
    ) -> "DevicePool":
        """Takes the memory that is left once a step has its `working_bytes`."""
        memory = device_memory(device)
        budget = pool_budget(config, memory, working_bytes, on_gpu=device.type == "cuda")
        size = size_pool(layout, config, limits, budget)
        if size is None:
            raise StartupError(
                f"There is no memory for a KV pool: {memory.free / GIB:.1f} of {memory.total / GIB:.1f} GiB are free "
                f"after loading, and a step needs up to {working_bytes / GIB:.1f} GiB. Free the device, raise "
                "--mem-fraction-static, or lower --chunked-prefill-size, --max-running-requests or --context-length."
            )
        _log_size(layout, size)
        return cls(layout, size, device)

    def describe(self) -> dict[str, str]:
        """What two servers must agree on, for a page to mean the same to both."""
        layout = self.layout
        groups = [*layout.full, *layout.windows, *layout.states, *([layout.draft] if layout.draft else [])]
        shapes = [[len(group.owners), *(tensor.shape for tensor in group.spec.tensors)] for group in groups]
        return {
            "--page-size": str(layout.page_size),
            "the type of KV": str(layout.dtypes.kv).removeprefix("torch."),
            "the type of recurrent states": str(layout.dtypes.state).removeprefix("torch.") if layout.states else "",
            "the shape of KV, a draft head's included": str(shapes),
        }

    def planes(self, group: GroupLayout) -> Tensor:
        """[lanes, planes in a lane, page indices, kv_heads, page_size, head_dim], of which each plane is dense.

        Where a lane holds m planes, they interleave, and the pool's page p has the index m * p in each.
        """
        lanes = self.banks[group.bank][group.lanes.start : group.lanes.stop].view(self.layout.dtypes.kv)
        per_lane = self.layout.planes_per_lane(group)
        kv_heads, head_dim = group.spec.tensors[0].shape
        page_size = self.layout.page_size
        plane = kv_heads * page_size * head_dim
        indices = (lanes.shape[1] - 1) * per_lane + 1
        shape = len(lanes), per_lane, indices, kv_heads, page_size, head_dim
        strides = lanes.stride(0), plane, plane, page_size * head_dim, head_dim, 1
        return lanes.as_strided(shape, strides)


def _log_size(layout: CacheLayout, size: PoolSize) -> None:
    tokens = size.num_pages * layout.page_size
    logger.info("The KV pool holds %s tokens in %.2f GiB.", f"{tokens:,}", size.pool_pages * layout.page_bytes / GIB)
    for group in layout.windows:
        logger.info(
            "The %d layers with a window take %d page(s) for each page of tokens.",
            len(group.owners),
            group.pages_per_entry,
        )
    for group in layout.states:
        state_tokens = group.pages_per_entry * layout.page_size
        logger.info("A state of the %d recurrent layers takes the room of %d tokens.", len(group.owners), state_tokens)
