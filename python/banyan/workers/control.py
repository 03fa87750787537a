"""Control requests that take a while: adapters, new weights, and the release of memory. Steps go on while one waits."""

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

POLL_SECONDS = 0.005

Work = Generator[None, None, str]  # it yields while it has to wait, and returns the reply's text


class AsyncControl:
    """Carries out the requests one at a time, in order, a little on each turn of the loop."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        reply: Callable[[ControlReply], None],
        name_weights: Callable[[str], None],
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._reply = reply
        self._name_weights = name_weights
        self._queue: deque[tuple[int, Work]] = deque()
        self._loads = count()
        self._idle = False
        self.released = ""  # names the released parts of the device's memory. No step runs while there are any.

    def add(self, message_id: int, request: AsyncControlRequest) -> None:
        self._queue.append((message_id, self._work(request)))

    def advance(self, idle: bool) -> bool:
        """Returns True if there was work, and so the loop must turn again.

        `idle` says that no step is in flight, and no request that has begun can go on.
        """
        for key in self._scheduler.admissions.adapters.take_unused():
            self._runner.perform(ForgetAdapter(key))
        if not self._queue:
            return False
        message_id, work = self._queue[0]
        self._idle = idle
        try:
            next(work)
        except StopIteration as end:
            reply = ControlReply(message_id, end.value)
        except RequestError as refusal:
            reply = ControlReply(message_id, refusal.message, refused=True, param=refusal.param)
        else:
            if idle:
                time.sleep(POLL_SECONDS)
            return True
        self._queue.popleft()
        self._reply(reply)
        return True

    def _work(self, request: AsyncControlRequest) -> Work:
        adapters = self._scheduler.admissions.adapters
        match request:
            case LoadAdapter(name, _, pinned, replaces):
                adapters.check_load(name, pinned, replaces)
                key = f"{name}\0{next(self._loads)}"
                yield from self._on_runner(replace(request, key=key))
                adapters.load(name, key, pinned)
            case UnloadAdapter(name):
                adapters.unload(name)
            case ReleaseMemory() | ResumeMemory():
                self.released = yield from self._on_runner(request)
                return self.released
            case _:
                return (yield from self._on_runner(request))
        return ""

    def _on_runner(self, request: AsyncControlRequest) -> Work:
        runner = self._runner
        scheduler = self._scheduler
        runner.prepare(request)
        while not runner.is_prepared():
            yield
        try:
            if isinstance(request, FromGroup):  # the tensors that it receives may take the memory that steps need
                yield from self._drain()
            runner.check(request)
            if isinstance(request, Update | ReleaseMemory):
                yield from self._drain()
                scheduler.retract_all()  # paused requests still hold KV, which is about to be stale or gone
                scheduler.flush()
            text = runner.perform(request)
            if isinstance(request, Update) and request.version:
                self._name_weights(request.version)
            return text
        finally:
            scheduler.admissions.admit_newcomers()

    def _drain(self) -> Generator[None, None, None]:
        self._scheduler.admissions.hold_newcomers()
        while not self._idle:
            yield
