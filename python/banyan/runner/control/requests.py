"""The runner's share of slow control requests. What is slow and changes nothing happens on a thread."""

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
from banyan.runner.inputs.lora import LoraInput
from banyan.settings.config import StartupError

logger = logging.getLogger(__name__)


class RunnerControl:
    """Implements the last four methods of plan.Runner."""

    def __init__(self, adapters: LoraInput | None, updates: Updates, release: Release, device: torch.device) -> None:
        self._adapters = adapters
        self._updates = updates
        self._release = release
        self._device = device
        self._preparing: Future[Any] | None = None
        self._checked: Any = None  # what `check` leaves for `perform`

    def prepare(self, request: AsyncControlRequest) -> None:
        match request:
            case LoadAdapter(name, path) if self._adapters:
                self._start(partial(self._adapters.read, name, path))
            case FromDisk():
                self._start(partial(self._updates.from_disk, request))
            case FromTensors():
                self._start(partial(self._updates.from_tensors, request))
            case JoinGroup():
                self._start(partial(self._updates.join, request))

    def is_prepared(self) -> bool:
        return self._preparing is None or self._preparing.done()

    def check(self, request: AsyncControlRequest) -> None:
        preparing = self._preparing
        self._preparing = self._checked = None
        with _refusing(Exception):
            found = preparing.result() if preparing else None
            match request:
                case FromGroup():
                    found = self._updates.from_group(request)
                case ReleaseMemory(parts):
                    self._release.check_room(parts)
                case ResumeMemory(parts):
                    self._release.reserve(parts)
            if isinstance(request, Update | ReadWeight) and "weights" in self._release.away:
                raise RequestError('The weights are released. Resume them first, with the tag "weights".')
            self._checked = found

    def perform(self, request: AsyncControlRequest) -> str:
        if isinstance(request, ForgetAdapter):  # it may come between the parts of another
            assert self._adapters
            del self._adapters.images[request.key]
            return ""
        checked = self._checked
        self._checked = None
        if isinstance(request, Update):
            checked.write()  # a failure leaves the weights mixed, and so ends the process
        with _refusing(StartupError):
            match request:
                case LoadAdapter(key=key) if self._adapters:
                    self._adapters.images[key] = checked
                case LeaveGroup(name):
                    self._updates.leave(name)
                case ReadWeight():
                    return self._updates.read(request)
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

        self._preparing = in_daemon_thread(run, "control")


@contextmanager
def _refusing(kind: type[Exception]) -> Iterator[None]:
    """The readers of weights and adapters also serve start-up, and raise its error. Here that fails one request."""
    try:
        yield
    except RequestError:
        raise
    except kind as error:
        if not isinstance(error, StartupError | OSError):
            logger.exception("A control request failed before it had changed anything.")
        raise RequestError(str(error)) from error
