"""A Service inside another program. It has a thread of its own, so it needs no event loop and disturbs none."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from banyan.api.service import Service
from banyan.process.launch import Processes
from banyan.protocol.messages import RequestError
from banyan.settings.config import Config

T = TypeVar("T")

SHUT_DOWN = "The engine has been shut down."
GRACE_SECONDS = 2.0  # for open calls to hear that they have failed


class EmbeddedService:
    """Any thread may use it. Making one blocks until the model is warm."""

    def __init__(self, config: Config) -> None:
        self._processes = Processes(config)
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._closed = False
        self._closing = threading.RLock()
        started: Future[Service] = Future()
        self._thread = threading.Thread(target=self._run, args=(config, started), name="banyan", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.service = started.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Waits for the result. An interrupt cancels the work."""
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def async_call(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._submit(work))

    def iterate(self, groups: AsyncGenerator[list[T], None]) -> Generator[T, None, None]:
        try:
            while group := self.call(_next(groups)):
                yield from group
        finally:
            self._discard(groups)

    async def async_iterate(self, groups: AsyncGenerator[list[T], None]) -> AsyncGenerator[T, None]:
        try:
            while group := await self.async_call(_next(groups)):
                for member in group:
                    yield member
        finally:
            self._discard(groups)

    def stop(self) -> None:
        """Fails the open calls, and ends the children. It does not wait, so the garbage collector may call it."""
        with self._closing:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._closing:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise RequestError(SHUT_DOWN, status=503)

    def _discard(self, groups: AsyncGenerator[Any, None]) -> None:
        async def close() -> None:
            with contextlib.suppress(RuntimeError):  # it is running, and so is being cancelled
                await groups.aclose()

        with contextlib.suppress(RuntimeError):  # the loop has closed, and closed its generators
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(close()))

    def _run(self, config: Config, started: Future[Service]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve_until_stopped(config, started))
        finally:
            self._processes.stop()
            atexit.unregister(self.close)

    async def _serve_until_stopped(self, config: Config, started: Future[Service]) -> None:
        serving = asyncio.create_task(self._serve(config, started))
        await self._stopping.wait()
        serving.cancel()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=GRACE_SECONDS)

    async def _serve(self, config: Config, started: Future[Service]) -> None:
        try:
            service = await Service.start(config, self._processes)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(service)
        try:
            await service.manager.watch()
            self._processes.stop()  # so that the survivors of a fault do not hold the device
        finally:
            service.manager.close(SHUT_DOWN)


async def _next(groups: AsyncGenerator[list[T], None]) -> list[T]:
    """The next group that has members, or an empty one at the end."""
    async for group in groups:
        if group:
            return group
    return []
