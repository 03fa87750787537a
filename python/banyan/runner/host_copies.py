"""Copies between the host and the device that never make the host wait. On a CPU they are plain copies.

Each copy has pinned memory of its own from torch's host allocator, which reuses a block only after the copy has run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def staging(size: int, device: torch.device) -> tuple[Tensor, NDArray[np.int32]]:
    """Uninitialised host memory to fill through the array, and to copy from with `non_blocking`."""
    tensor = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
    return tensor, tensor.numpy()


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read once a later `fence` has been waited for."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for everything launched so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


class Stopwatch:
    """Times what is launched between its making and `stop`, by a GPU's own clock."""

    def __init__(self) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)
        self._start.record()

    def stop(self) -> None:
        self._stop.record()

    def seconds(self) -> float:
        """May be read once a later `fence` has been waited for."""
        return self._start.elapsed_time(self._stop) / 1000


def reserve_staging(device: torch.device) -> None:
    """Stocks the host allocator, which stalls the device when it has to pin more."""
    blocks = [staging(1 << power, device) for power in range(20) for _ in range(4)]
    del blocks
