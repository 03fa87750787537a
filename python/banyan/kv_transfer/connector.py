"""Carries out the scheduler's transfers for one rank's share of the pages."""

import hashlib
import json
import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from banyan import __version__
from banyan.hub.checkpoint import read_model_config
from banyan.kv_transfer.link import Link
from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.kv_transfer.wire import Identity
from banyan.process.memory import GIB, host_memory
from banyan.protocol.transfer import Copy, Done, Transfer, TransferEvent
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)

HOST_SHARE = 0.75  # of the available memory: pinned memory cannot be swapped out
SAMPLED_VALUES = 256  # of each weight


class Connector:
    """Implements transfer.KVConnector. It has two stores behind it: the host tier, and with a `link`, a peer."""

    def __init__(
        self, config: Config, banks: Sequence[Tensor], layout: Identity, weights: Sequence[Tensor], link: Link | None
    ) -> None:
        self.copier = PageCopier(banks)
        self.host_pages = _size_tier(config, self.copier)
        self._link = link
        self._events: deque[TransferEvent | BaseException] = deque()  # any thread may add to it
        self._host = HostPages(self.host_pages, self.copier.page_bytes, self.copier.device)
        if link:
            link.open(self.copier, _identity(config, layout, weights), self._events.append)
        if self.host_pages and self.copier.device.type == "cuda":
            threading.Thread(target=self._pin, name="pinning", daemon=True).start()

    def start_transfer(self, transfer: Transfer) -> None:
        if isinstance(transfer, Copy):
            self._copy(transfer)
        else:
            assert self._link is not None
            self._link.start(transfer)

    def poll_transfers(self, wait: bool = False) -> list[TransferEvent]:
        if wait:
            self.copier.wait()
        events = []
        while self._events:
            event = self._events.popleft()
            if isinstance(event, BaseException):
                raise event
            events.append(event)
        return events

    def _copy(self, copy: Copy) -> None:
        def report(copying: Future[None]) -> None:
            self._events.append(copying.exception() or Done(copy.id))

        host_pages = [page - 1 for page in copy.host_pages]
        self.copier.copy(copy.pages, self._host, host_pages, copy.to_host).add_done_callback(report)

    def _pin(self) -> None:
        try:
            self._host.pin_all()
        except RuntimeError as error:
            error.add_note("The host tier's memory cannot be pinned. Lower --hicache-ratio or --hicache-size.")
            self._events.append(error)


def _size_tier(config: Config, copier: PageCopier) -> int:
    """In pages. The ranks and replicas on a machine share its memory equally."""
    settings = config.transfer
    if not settings.enable_hierarchical_cache:
        return 0
    wanted = int(settings.hicache_ratio * copier.device_pages)
    if settings.hicache_size:
        wanted = int(settings.hicache_size * 1e9 / copier.page_bytes)
    processes = config.parallel.dp_size * len(config.parallel.node_ranks)
    fitting = int(HOST_SHARE * host_memory().free) // processes // copier.page_bytes
    pages = min(wanted, fitting)
    if pages < 1:
        raise StartupError("The host tier would not hold a page. Raise --hicache-ratio or --hicache-size.")
    if pages < wanted:
        wanted_size = wanted * copier.page_bytes / GIB
        logger.warning("The host tier should have %.1f GiB, and the machine has less to spare.", wanted_size)
    if pages <= copier.device_pages:
        logger.warning("The host tier copies what the KV pool holds, so one that is no larger gains little.")
    ratio = pages / copier.device_pages
    logger.info("The host tier holds %.1f times the KV pool, in %.2f GiB.", ratio, pages * copier.page_bytes / GIB)
    return pages


def _identity(config: Config, layout: Identity, weights: Sequence[Tensor]) -> Identity:
    settings = json.dumps(read_model_config(config.model), sort_keys=True, default=str).encode()
    values = hashlib.sha256()
    for weight in weights:
        if type(weight) is not Tensor or config.model.load_format == "dummy":  # another library's, or random
            continue
        flat = weight.detach().reshape(-1)
        sample = flat[:: len(flat) // SAMPLED_VALUES | 1]
        values.update(sample.clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu().numpy().tobytes())
    return {
        "Banyan's version": __version__,
        "--tp-size": str(config.parallel.tp_size),
        "--pp-size": str(config.parallel.pp_size),
        **layout,
        "config.json": hashlib.sha256(settings).hexdigest()[:16],
        "the weights": values.hexdigest()[:16],
    }
