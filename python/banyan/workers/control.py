"""Orders that take a while: adapters, new weights, and the release of memory. Steps go on while one waits."""

import time
from collections import deque
from collections.abc import Callable, Generator
from itertools import count

from msgspec.structs import replace

from banyan.protocol.control import (
    AsyncControlRequest,
    ControlReply,
    ForgetAdapter,
    FromGroup,
    LoadAdapter,
    ReleaseMemory,
    ResumeMemory,
    UnloadAdapter,
    Update,
)
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Runner
from banyan.scheduler.scheduler import Scheduler

LOOK_SECONDS = 0.005

Work = Generator[None, None, str]


class AsyncControl:
    """One at a time, in order. Each is a generator that yields while it has to wait."""

    def __init__(self, scheduler: Scheduler, runner: Runner, reply: Callable[[ControlReply], None]) -> None:
        self._scheduler, self._runner, self._reply = scheduler, runner, reply
        self._queue: deque[tuple[int, Work]] = deque()
        self._loads, self._idle = count(), False
        self.released = ""  # the parts of the device's memory that are. No step can run without them.

    def add(self, command_id: int, order: AsyncControlRequest) -> None:
        self._queue.append((command_id, self._work(order)))

    def advance(self, idle: bool) -> bool:
        """`idle` says that no step is in flight, and no request that has begun can go on. True means look again."""
        for key in self._scheduler.seating.adapters.take_unused():
            self._runner.perform(ForgetAdapter(key))
        if not self._queue:
            return False
        (command_id, work), self._idle = self._queue[0], idle
        try:
            next(work)
        except StopIteration as end:
            receipt = ControlReply(command_id, end.value)
        except RequestError as refusal:
            receipt = ControlReply(command_id, refusal.message, True, refusal.param)
        else:
            if idle:
                time.sleep(LOOK_SECONDS)
            return True
        self._queue.popleft()
        self._reply(receipt)
        return True

    def _work(self, order: AsyncControlRequest) -> Work:
        adapters = self._scheduler.seating.adapters
        match order:
            case LoadAdapter(name, _, pinned, replaces):
                adapters.check_load(name, pinned, replaces)
                key = f"{name}\0{next(self._loads)}"
                yield from self._on_runner(replace(order, key=key))
                adapters.load(name, key, pinned)
            case UnloadAdapter(name):
                adapters.unload(name)
            case ReleaseMemory() | ResumeMemory():
                self.released = yield from self._on_runner(order)
                return self.released
            case _:
                return (yield from self._on_runner(order))
        return ""

    def _on_runner(self, order: AsyncControlRequest) -> Work:
        runner, scheduler = self._runner, self._scheduler
        runner.prepare(order)
        while not runner.is_prepared():
            yield
        try:
            if isinstance(order, FromGroup):  # what it receives may take the memory that steps need
                yield from self._drain()
            runner.check(order)
            if isinstance(order, Update | ReleaseMemory):
                yield from self._drain()
                scheduler.retract_all()  # those that are paused
                scheduler.flush()
            return runner.perform(order)
        finally:
            scheduler.seating.admit_newcomers()

    def _drain(self) -> Generator[None, None, None]:
        self._scheduler.seating.hold_newcomers()
        while not self._idle:
            yield
