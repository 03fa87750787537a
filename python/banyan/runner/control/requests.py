"""The runner's share of the orders that take a while. What is slow and changes nothing happens on a thread."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from banyan.process.threads import in_daemon_thread
from banyan.protocol.control import (
    AsyncControlRequest,
    ForgetAdapter,
    FromDisk,
    FromGroup,
    FromTensors,
    JoinGroup,
    LeaveGroup,
    LoadAdapter,
    ReadWeight,
    ReleaseMemory,
    ResumeMemory,
    Update,
)
from banyan.protocol.messages import RequestError
from banyan.runner.control.release import Release
from banyan.runner.control.updates import Updates
from banyan.runner.inputs.lora import Adapters
from banyan.settings.config import StartupError

logger = logging.getLogger(__name__)


class RunnerControl:
    """Implements the last four methods of plan.Runner."""

    def __init__(self, adapters: Adapters | None, updates: Updates, release: Release, device: torch.device) -> None:
        self._adapters, self._updates, self._release, self._device = adapters, updates, release, device
        self._preparing: Future[Any] | None = None
        self._checked: Any = None  # what `check` leaves for `perform`

    def prepare(self, order: AsyncControlRequest) -> None:
        match order:
            case LoadAdapter(name, path) if self._adapters:
                self._start(partial(self._adapters.read, name, path))
            case FromDisk():
                self._start(partial(self._updates.from_disk, order))
            case FromTensors():
                self._start(partial(self._updates.from_tensors, order))
            case JoinGroup():
                self._start(partial(self._updates.join, order))

    def is_prepared(self) -> bool:
        return self._preparing is None or self._preparing.done()

    def check(self, order: AsyncControlRequest) -> None:
        preparing, self._preparing, self._checked = self._preparing, None, None
        with _refusing(Exception):
            found = preparing.result() if preparing else None
            match order:
                case FromGroup():
                    found = self._updates.from_group(order)
                case ReleaseMemory(parts):
                    self._release.check_room(parts)
                case ResumeMemory(parts):
                    self._release.reserve(parts)
            if isinstance(order, Update | ReadWeight) and "weights" in self._release.away:
                raise StartupError('The weights are released. Resume them first, with the tag "weights".')
            self._checked = found

    def perform(self, order: AsyncControlRequest) -> str:
        if isinstance(order, ForgetAdapter):  # it may come between the parts of another
            assert self._adapters
            del self._adapters.images[order.key]
            return ""
        checked, self._checked = self._checked, None
        if isinstance(order, Update):
            checked.write()  # a failure leaves the weights mixed, and so ends the process
        with _refusing(StartupError):
            match order:
                case LoadAdapter(key=key) if self._adapters:
                    self._adapters.images[key] = checked
                case LeaveGroup(name):
                    self._updates.leave(name)
                case ReadWeight():
                    return self._updates.read(order)
                case ReleaseMemory(parts):
                    self._release.release(parts)
                case ResumeMemory(parts):
                    self._release.resume(parts)
        return " ".join(sorted(self._release.away))

    def _start(self, function: Callable[[], Any]) -> None:
        def run() -> Any:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            return function()

        self._preparing = in_daemon_thread(run, "chore")


@contextmanager
def _refusing(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if not isinstance(error, StartupError | OSError):
            logger.exception("An order failed before it had changed anything.")
        raise RequestError(str(error)) from error
