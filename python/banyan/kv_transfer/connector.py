"""Carries out the scheduler's transfers for one rank's share of the pages."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Protocol

import torch
from torch import Tensor

from banyan import __version__
from banyan.hub.checkpoint import read_model_config
from banyan.kv_transfer.link import Link
from banyan.kv_transfer.pages import PageCopier
from banyan.kv_transfer.tier_pages import TierPages
from banyan.kv_transfer.tier_size import TierSize, size_tier, wants_tier
from banyan.kv_transfer.wire import Identity
from banyan.process.memory import GIB, host_memory
from banyan.protocol.capacity import SPARE_PAGES
from banyan.protocol.messages import Finish
from banyan.protocol.transfer import Done, GrowTier, HostCopy, Transfer, TransferEvent
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)

SAMPLED_VALUES = 256  # of each weight


class PoolView(Protocol):
    """What a connector knows of the device's pool."""

    @property
    def banks(self) -> Sequence[Tensor]: ...

    def describe(self) -> Identity: ...


def connect(
    config: Config, pool: PoolView, weights: Sequence[Tensor], link: Link | None, generates: bool
) -> "Connector | None":
    """None for a server whose pages go nowhere. One that has not asked for a host tier starts without, if it must."""
    size = TierSize()
    if wants_tier(config, on_gpu=pool.banks[0].is_cuda, generates=generates):
        size = _size_tier(config, pool.banks)
    if not size.pages and link is None:
        return None
    try:
        return Connector(config, pool, weights, link, size)
    except RuntimeError as error:
        if link or config.transfer.enable_hierarchical_cache:
            raise
        logger.warning("The host tier is off, since its buffers cannot be allocated: %s", error)
        return None


class Connector:
    """Implements transfer.KVConnector. It has two stores behind it: the host tier, and with a `link`, a peer."""

    def __init__(
        self, config: Config, pool: PoolView, weights: Sequence[Tensor], link: Link | None, size: TierSize
    ) -> None:
        self.copier = copier = PageCopier(pool.banks)
        self.host_pages = size.pages
        self._link = link
        self._events: deque[TransferEvent | BaseException] = deque()  # any thread may add to it
        self._host = TierPages(size.pages, copier.page_bytes, copier.device, size.least_free_bytes)
        if config.transfer.enable_hierarchical_cache:
            futures.wait([self._host.grow(size.pages)])  # if it fails, the scheduler asks again when it needs more
        self.ready_host_pages = self._host.ready_pages
        if link:
            link.open(copier, _identity(config, pool.describe(), weights), self._events.append)

    def start_transfer(self, transfer: Transfer) -> None:
        if isinstance(transfer, HostCopy):
            self._copy(transfer)
        elif isinstance(transfer, GrowTier):
            self._grow(transfer)
        elif self._link:  # without one, it is the Cancel of a GrowTier that has failed on another rank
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

    def _grow(self, growth: GrowTier) -> None:
        def report(growing: Future[None]) -> None:
            error = growing.exception()
            failure = Finish("error", message=str(error)) if error else None
            self._events.append(Done(growth.id, failure))

        self._host.grow(growth.host_pages).add_done_callback(report)

    def _copy(self, copy: HostCopy) -> None:
        def report(copying: Future[None]) -> None:
            self._events.append(copying.exception() or Done(copy.id))

        host_pages = [page - 1 for page in copy.host_pages]
        self.copier.copy(copy.pages, self._host, host_pages, copy.to_host).add_done_callback(report)


def _size_tier(config: Config, banks: Sequence[Tensor]) -> TierSize:
    pool_pages = banks[0].shape[1] - SPARE_PAGES
    page_bytes = sum(bank[:, 0].nbytes for bank in banks)
    size = size_tier(config, pool_pages, page_bytes, host_memory().free)
    is_asked_for = config.transfer.enable_hierarchical_cache
    if is_asked_for and not size.pages:
        raise StartupError("The host tier would not hold a page. Raise --hicache-ratio or --hicache-size.")
    if is_asked_for and size.pages < size.wanted_pages:
        wanted_gib = size.wanted_pages * page_bytes / GIB
        logger.warning("The host tier should have %.1f GiB, and the machine has less to spare.", wanted_gib)
    if size.pages:
        gib = size.pages * page_bytes / GIB
        logger.info("The host tier holds %.1f times the KV pool, in up to %.2f GiB.", size.pages / pool_pages, gib)
    else:
        logger.info("The host tier is off, since the machine has no memory to spare.")
    return size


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
