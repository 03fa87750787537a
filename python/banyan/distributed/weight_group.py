"""A torch.distributed group over which a trainer broadcasts weights. It stands apart from any default group."""

import ipaddress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]  # missing from its __all__

from banyan.distributed.interfaces import address_towards, gloo_on, interface_with

MIN_FREE_BYTES = 1 << 30  # of a GPU. Below that, received tensors wait on the host.


class WeightGroup:
    """Rank 0 is the trainer. Making one waits for the other members, and then may raise RuntimeError, as may any use.

    The store's keys are those of a named group that torch makes, so a trainer may use its usual helper instead.
    """

    def __init__(
        self,
        address: str,
        port: int,
        rank: int,
        size: int,
        name: str = "weight_update_group",
        backend: str = "nccl",
        seconds: float = 120,
    ) -> None:
        if backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise RuntimeError("The nccl backend needs a GPU. Use gloo.")
        self._on_gpu = backend == "nccl"
        timeout = timedelta(seconds=seconds)
        store: Store = TCPStore(address, port, world_size=size, is_master=rank == 0, timeout=timeout)
        for prefix in name, f"{name}/", "cuda/" if self._on_gpu else "cpu/":
            store = PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if self._on_gpu else dist.ProcessGroupGloo
        with gloo_on(_interface_towards(address, port) if rank else None):
            self._group = kind(store, rank, size, timeout)

    def broadcast(self, tensor: Tensor) -> None:
        """Rank 0 sends it, and the others receive into it. It is on a GPU for nccl, and on the host for gloo."""
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()

    def receive(self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device if self._on_gpu else "cpu")
        self.broadcast(tensor)
        if not self._on_gpu:
            return tensor
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return tensor.cpu() if free_bytes < MIN_FREE_BYTES else tensor

    def close(self) -> None:
        self._group.shutdown()


def _interface_towards(trainer: str, port: int) -> str | None:
    """None for a trainer on this machine, whose group may still have members on others."""
    own = address_towards(trainer, port)
    return None if ipaddress.ip_address(own).is_loopback else interface_with(own)
