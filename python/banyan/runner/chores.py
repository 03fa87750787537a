"""The runner's share of the orders that take a while. What is slow and changes nothing happens on a thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from banyan.config import StartupError
from banyan.messages import Chore, ForgetAdapter, LoadAdapter, RequestError
from banyan.runner.adapters import Adapters

logger = logging.getLogger(__name__)


class RunnerChores:
    def __init__(self, adapters: Adapters | None, device: torch.device) -> None:
        self._adapters, self._device = adapters, device
        self._prepared: Future[Any] = Future()

    def prepare(self, order: Chore) -> None:
        match order:
            case LoadAdapter(name, path) if self._adapters:
                self._start(partial(self._adapters.read, name, path))

    def is_prepared(self) -> bool:
        return self._prepared.done()

    def perform(self, order: Chore) -> str:
        match order:
            case LoadAdapter(key=key) if self._adapters:
                self._adapters.images[key] = self._take()
            case ForgetAdapter(key) if self._adapters:
                del self._adapters.images[key]
        return ""

    def _start(self, function: Callable[[], Any]) -> None:
        """The thread is a daemon, since a download may hang."""
        self._prepared = future = Future()

        def run() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="chore", daemon=True).start()

    def _take(self) -> Any:
        """Nothing has changed yet, so any failure is only a refusal."""
        prepared, self._prepared = self._prepared, Future()
        if (error := prepared.exception()) is None:
            return prepared.result()
        if not isinstance(error, StartupError):
            logger.error("An order could not be prepared.", exc_info=error)
        raise RequestError(str(error))
