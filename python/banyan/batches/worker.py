"""Takes batches from the data folder on lease, and sees each to its end."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

from banyan.batches.input_file import InputFile
from banyan.batches.jsonl import LineError
from banyan.batches.runner import LineRunner, unanswered
from banyan.settings.config import Config
from banyan.storage.batch_record import FinalStatus, LineResult
from banyan.storage.database import StorageError
from banyan.storage.folder import DataFolder
from banyan.storage.leases import Lease, LeaseLost

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAX_LINES = 50_000
UNANSWERED_LINES = 200  # in one transaction, when a batch is stopped
MAX_BATCHES = 4  # running in one replica. The rest wait, or go to other replicas.
TICKS_PER_LEASE = 5  # at each tick a replica renews its leases and looks for a batch without one


class BatchWorker:
    def __init__(self, folder: DataFolder, runner: LineRunner, model: str, config: Config) -> None:
        self._folder = folder
        self._runner = runner
        self._model = model
        self._max_characters = config.http.max_body_bytes
        self._lease_seconds = config.storage.batch_lease_seconds
        self._tick = self._lease_seconds / TICKS_PER_LEASE
        self._running: set[asyncio.Task[None]] = set()
        self._changed = folder.batches.changed

    async def run(self) -> None:
        """Runs until it is cancelled, and then hands its batches back."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                if lease := await self._claim():
                    task = tasks.create_task(self._run_batch(lease))
                    self._running.add(task)
                    task.add_done_callback(self._running.discard)
                    task.add_done_callback(lambda _: self._changed.set())
                    continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._tick):
                        await self._changed.wait()

    async def _claim(self) -> Lease | None:
        with contextlib.suppress(StorageError):  # the sweep logs it, and the routes report it
            if self._folder.database.exists():
                model = self._model if len(self._running) < MAX_BATCHES else None
                return await self._folder.batches.claim(model, self._lease_seconds)
        return None

    async def _run_batch(self, lease: Lease) -> None:
        logger.info("Taking on %s.", lease.batch.id)
        try:
            source = InputFile(lease.input, [lease.batch.endpoint], self._max_characters, MAX_LINES)
            errors = await self._renewing(lease, self._answer(lease, source), stoppable=True)
            ending = self._retry_write(lease, lambda: self._end(lease, source, errors or []))
            await self._renewing(lease, ending, stoppable=False)
            logger.info("%s is %s.", lease.batch.id, lease.batch.status)
        except asyncio.CancelledError:
            with contextlib.suppress(StorageError):
                await lease.release()
            raise
        except LeaseLost:
            logger.warning("%s was taken over by another replica.", lease.batch.id)
        except StorageError as error:
            logger.warning("%s will resume when its lease lapses. %s", lease.batch.id, error.message)
        except Exception:
            logger.exception("%s will resume when its lease lapses.", lease.batch.id)

    async def _renewing(self, lease: Lease, work: Coroutine[None, None, T], stoppable: bool) -> T | None:
        """Keeps the lease while `work` runs. Stoppable work gives None once the batch is cancelled or overdue."""
        task = asyncio.create_task(work)
        try:
            while not task.done():
                if stoppable and (lease.batch.status == "cancelling" or time.time() >= lease.batch.expires_at):
                    return None
                await asyncio.wait([task], timeout=self._tick)
                if not task.done():
                    await lease.renew()  # this reads the batch again, and so learns of a cancellation
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _retry_write(self, lease: Lease, write: Callable[[], Awaitable[None]]) -> None:
        """Repeats a write until the disk takes it, and meanwhile says why the batch waits."""
        while True:
            try:
                return await write()
            except StorageError as error:
                await lease.report(error.message)
            await asyncio.sleep(self._tick)

    async def _answer(self, lease: Lease, source: InputFile) -> list[LineError]:
        """Answers the lines that are left, unless the file has faults. Those are returned."""

        async def record(answer: LineResult) -> None:
            await self._retry_write(lease, lambda: lease.record([answer]))

        if lease.batch.ending:
            return []
        if lease.batch.status == "validating":
            count, errors = await asyncio.to_thread(source.check)
            if errors:
                return errors
            await lease.start(count)
        try:
            lines = source.lines(skip=await lease.answered_lines())
            await self._runner.run(lines, record, lease.report)
        except LineError as error:
            return [error]
        return []

    async def _end(self, lease: Lease, source: InputFile, errors: list[LineError]) -> None:
        await lease.renew()  # a line that was stopped while it recorded its answer has not updated our copy
        batch = lease.batch
        status: FinalStatus
        if batch.ending:
            status = batch.ending.status
        elif errors:
            status = "failed"
        elif batch.status == "finalizing":
            status = "completed"
        else:
            status = "cancelled" if batch.status == "cancelling" else "expired"
            errors = await self._record_unanswered(lease, source, status)
        await lease.end(status, [error.describe() for error in errors])

    async def _record_unanswered(self, lease: Lease, source: InputFile, status: FinalStatus) -> list[LineError]:
        if not lease.batch.totals.lines:  # its file has not been checked
            return []
        lines = source.lines(await lease.answered_lines())
        rest = (unanswered(line, f"batch_{status}", f"The batch was {status} before this line ran.") for line in lines)
        try:
            while answers := await asyncio.to_thread(lambda: list(itertools.islice(rest, UNANSWERED_LINES))):
                await lease.record_unanswered(answers)
        except LineError as error:
            return [error]
        return []
