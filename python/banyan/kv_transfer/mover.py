"""Carries out the scheduler's transfers."""

import hashlib
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from banyan import __version__
from banyan.hub.checkpoint import read_model_config
from banyan.kv_transfer.link import Link
from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.kv_transfer.wire import Identity
from banyan.protocol.transfer import Available, Copy, Done, Transfer
from banyan.runner.caches.storage import GIB, device_memory
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)

HOST_SHARE = 0.75  # of the available memory: pinned memory cannot be swapped out
SAMPLED_VALUES = 256  # of each weight


class PageMover:
    """Implements interface.Mover. `wake` is called, on any thread, when there is news."""

    def __init__(
        self,
        config: Config,
        pools: Sequence[Tensor],
        weights: Sequence[Tensor],
        link: Link | None,
        wake: Callable[[], None],
    ) -> None:
        self._copier = copier = PageCopier(pools)
        self._link, self._wake = link, wake
        self._news: deque[Available | Done | BaseException] = deque()
        self.role = config.transfer.disaggregation_mode
        self.host_pages = _size_tier(config, pools[0], copier.page_bytes)
        self._host = HostPages(self.host_pages, copier.page_bytes, copier.device)
        if link:
            link.open(copier, _identity(config, pools, weights), self._report)
        if self.host_pages and copier.device.type == "cuda":
            threading.Thread(target=self._pin, name="pinning", daemon=True).start()

    def start(self, transfer: Transfer) -> None:
        if isinstance(transfer, Copy):

            def report(copying: Future[None]) -> None:
                self._report(copying.exception() or Done(transfer.id))

            places = [page - 1 for page in transfer.host_pages]
            self._copier.copy(transfer.pages, self._host, places, transfer.to_host).add_done_callback(report)
        else:
            assert self._link is not None
            self._link.start(transfer)

    def take_news(self, wait: bool = False) -> list[Available | Done]:
        if wait:
            self._copier.wait()
        news = []
        while self._news:
            if isinstance(item := self._news.popleft(), BaseException):
                raise item
            news.append(item)
        return news

    def _report(self, item: Available | Done | BaseException) -> None:
        self._news.append(item)
        self._wake()

    def _pin(self) -> None:
        try:
            self._host.pin_all()
        except RuntimeError as error:
            error.add_note("The host tier's memory cannot be pinned. Lower --hicache-ratio or --hicache-size.")
            self._report(error)


def _size_tier(config: Config, pool: Tensor, page_bytes: int) -> int:
    settings, device_pages, page_size = config.transfer, pool.shape[2] - 1, pool.shape[4]
    if not settings.enable_hierarchical_cache:
        return 0
    size = settings.hicache_size
    wanted = int(size * 1e9 / page_bytes if size else settings.hicache_ratio * device_pages)
    pages = min(
        wanted, int(HOST_SHARE * device_memory(torch.device("cpu"))[0]) // config.parallel.dp_size // page_bytes
    )
    if pages < 1:
        raise StartupError("The host tier would not hold a page. Raise --hicache-ratio or --hicache-size.")
    if pages < wanted:
        logger.warning(
            "The host tier should have %.1f GiB, and the machine has less to spare.", wanted * page_bytes / GIB
        )
    if pages <= device_pages:
        logger.warning("The host tier copies what the KV pool holds, so one that is no larger gains little.")
    logger.info("The host tier holds %s tokens in %.2f GiB.", f"{pages * page_size:,}", pages * page_bytes / GIB)
    return pages


def _identity(config: Config, pools: Sequence[Tensor], weights: Sequence[Tensor]) -> Identity:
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
        "--page-size": str(pools[0].shape[4]),
        "the type of KV": str(pools[0].dtype).removeprefix("torch."),
        "the shape of KV, a draft head's included": str([[*pool.shape[:2], *pool.shape[3:]] for pool in pools]),
        "config.json": hashlib.sha256(settings).hexdigest()[:16],
        "the weights": values.hexdigest()[:16],
    }
