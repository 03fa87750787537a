"""Gives the device's memory back for a while, so that a trainer can use it.

Only the storage under the tensors is freed, so every tensor and view outlives the release. The storage comes back at
other addresses, and the graphs are captured again.
"""

from collections.abc import Callable, Collection, Iterable

import psutil
import torch
from torch import Tensor, UntypedStorage

from banyan.process.memory import GIB
from banyan.protocol.control import Part
from banyan.protocol.messages import RequestError


class Release:
    """The weights wait on the host. KV is lost."""

    def __init__(
        self, weights: Iterable[Tensor], kv: Iterable[Tensor], device: torch.device,
        drop_graphs: Callable[[], None], warm_up: Callable[[], None],
    ) -> None:  # fmt: skip
        self.away: set[Part] = set()
        self._sizes: dict[Part, dict[UntypedStorage, int]] = {"kv_cache": _sizes(kv), "weights": _sizes(weights)}
        self._copies: dict[UntypedStorage, UntypedStorage] = {}
        self._device, self._drop_graphs, self._warm_up = device, drop_graphs, warm_up

    def check_room(self, parts: Collection[Part]) -> None:
        needed, free = sum(self._sizes["weights"].values()), psutil.virtual_memory().available
        if "weights" in set(parts) - self.away and needed > free:
            raise RequestError(f"The weights need {needed / GIB:.1f} GiB of the host, which has {free / GIB:.1f} free.")

    def release(self, parts: Collection[Part]) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._drop_graphs()
        for part in set(parts) - self.away:
            for storage, size in self._sizes.get(part, {}).items():
                if part == "weights":
                    self._copies[storage] = UntypedStorage(size).copy_(storage)
                storage.resize_(0)
        self.away |= {*parts, "cuda_graph"}
        torch.cuda.empty_cache()

    def reserve(self, parts: Collection[Part]) -> None:
        """Takes the parts' memory again: all of it, or none."""
        sizes = {key: size for part in self.away.intersection(parts) for key, size in self._sizes.get(part, {}).items()}
        try:
            for storage in sorted(sizes, key=sizes.__getitem__, reverse=True):
                storage.resize_(sizes[storage])
        except torch.OutOfMemoryError as error:
            for storage in sizes:
                storage.resize_(0)
            torch.cuda.empty_cache()
            message = f"{self._device} lacks the {sum(sizes.values()) / GIB:.1f} GiB to resume. Free it, and try again."
            raise RequestError(message) from error

    def resume(self, parts: Collection[Part]) -> None:
        """Follows `reserve`. The graphs return with the last of the other parts."""
        for part in self.away.intersection(parts, self._sizes):
            for storage in self._sizes[part]:
                if part == "weights":
                    storage.copy_(self._copies.pop(storage))
                else:
                    torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage).zero_()
            self.away.remove(part)
        if self.away == {"cuda_graph"}:
            try:
                self._warm_up()
            except torch.OutOfMemoryError as error:
                raise RequestError(f"{self._device} lacks the memory for a step. Free it, and try again.") from error
            self.away.clear()


def _sizes(tensors: Iterable[Tensor]) -> dict[UntypedStorage, int]:
    """A storage has one Python object, whichever of its views is asked. One that numpy has seen must stay."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage: storage.nbytes() for storage in storages if storage.resizable()}
