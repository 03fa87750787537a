"""The leases that give each batch to one replica at a time.

Every change that a replica makes to a batch checks its lease in the same transaction, and a line's answer is keyed by
its number. So a replica that was killed or stalled can neither repeat an answer nor lose one.

A replica that is suspended in the middle of a write holds up the others' writes, until it resumes or dies.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

from banyan.storage.batch_record import Ending, FinalStatus, LineResult, StoredBatch, find_batch, save_batch
from banyan.storage.database import Database, new_id
from banyan.storage.files import FileStore, insert_file, new_file
from banyan.storage.results import ResultFile, move_page
from banyan.storage.schema import upgrade

GROUP_BYTES = 64 << 10  # of answers in one transaction, which needs room for them twice


class LeaseLost(Exception):
    """Another replica has taken the batch over."""


class Lease:
    """The right to change one batch. It lasts until another replica takes over, which one may do once it lapses."""

    def __init__(self, database: Database, files: FileStore, batch: StoredBatch, holder: str, seconds: float) -> None:
        self._database = database
        self._files = files
        self._holder = holder
        self._seconds = seconds
        self._unrecorded: dict[int, LineResult] = {}  # by line
        self._recording = asyncio.Lock()
        self.batch = batch  # as of the last change
        self.input = files.path(batch.input_file_id)

    async def renew(self) -> None:
        await self._change(lambda connection, batch: None)

    async def release(self) -> None:
        query = "UPDATE batches SET holder = NULL, held_until = 0 WHERE id = ? AND holder = ?"
        await self._database.write(lambda connection: connection.execute(query, (self.batch.id, self._holder)).close())

    async def start(self, lines: int) -> None:
        def start(_: Connection, batch: StoredBatch) -> None:
            if batch.status == "validating":
                batch.totals.lines = lines
                batch.enter("in_progress")

        await self._change(start)

    async def answered_lines(self) -> set[int]:
        query = "SELECT line FROM answers WHERE batch_id = ?"
        rows = await self._database.read(lambda connection: connection.execute(query, (self.batch.id,)).fetchall())
        return {line for (line,) in rows}

    async def record(self, answers: Sequence[LineResult]) -> None:
        """Answers that arrive while a transaction runs share the next one."""
        self._unrecorded |= {answer.line: answer for answer in answers}
        async with self._recording:
            while any(answer.line in self._unrecorded for answer in answers):
                group = _first_group(self._unrecorded.values())
                self.batch = await self._database.add(self._leased(partial(_insert_answers, group)))
                for answer in group:
                    del self._unrecorded[answer.line]

    async def record_unanswered(self, answers: Sequence[LineResult]) -> None:
        """For the lines of a batch that has been stopped. They may use the reserve, since they let the batch end."""
        await self._change(partial(_insert_answers, answers))

    async def report(self, obstacle: str) -> None:
        """Tells the batch's owner why it waits, until it next advances."""

        def note(_: Connection, batch: StoredBatch) -> None:
            batch.obstacle = obstacle

        if self.batch.obstacle != obstacle:
            await self._change(note)

    async def end(self, status: FinalStatus, errors: Sequence[dict[str, Any]] = ()) -> None:
        """Moves the answers into the output and error files, in the order of the input. It resumes an earlier call."""

        def advance(connection: Connection, batch: StoredBatch) -> None:
            if batch.has_ended:
                return
            if batch.ending is None:
                upgrade(connection)  # a release that knows nothing of endings must not take the batch over
                output = ResultFile(new_id("file-"))
                failures = ResultFile(new_id("file-"))
                batch.ending = Ending(status, list(errors), output, failures)
                return
            results = {True: batch.ending.output, False: batch.ending.failures}
            if not move_page(connection, batch.id, results, self._files, self._database.space):
                _publish(connection, batch, batch.ending)
            batch.obstacle = None

        await self._change(advance)
        while not self.batch.has_ended:
            await self._change(advance)
        await self._files.discard_unused(self.batch.input_file_id)

    async def _change(self, change: Callable[[Connection, StoredBatch], None]) -> None:
        self.batch = await self._database.write(self._leased(change))

    def _leased(self, change: Callable[[Connection, StoredBatch], None]) -> Callable[[Connection], StoredBatch]:
        """The change as a transaction, which also checks the lease and renews it."""

        def apply(connection: Connection) -> StoredBatch:
            query = "UPDATE batches SET held_until = ? WHERE id = ? AND holder = ?"
            if not connection.execute(query, (time.time() + self._seconds, self.batch.id, self._holder)).rowcount:
                raise LeaseLost(self.batch.id)
            batch = find_batch(connection, self.batch.id)
            change(connection, batch)
            return save_batch(connection, batch)

        return apply


def _first_group(answers: Iterable[LineResult]) -> list[LineResult]:
    group = []
    size = 0
    for answer in answers:
        group.append(answer)
        size += len(answer.text)
        if size >= GROUP_BYTES:
            break
    return group


def _insert_answers(answers: Sequence[LineResult], connection: Connection, batch: StoredBatch) -> None:
    for answer in answers:
        row = (batch.id, answer.line, answer.succeeded, answer.text)
        if connection.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row).rowcount:
            batch.totals.count(answer)
    batch.obstacle = None
    left = batch.totals.lines - batch.totals.completed - batch.totals.failed
    # An overdue batch's last lines are recorded as unanswered. Whoever ends it must not call it completed.
    if batch.status == "in_progress" and not left and time.time() < batch.expires_at:
        batch.enter("finalizing")


def _publish(connection: Connection, batch: StoredBatch, ending: Ending) -> None:
    (seconds,) = connection.execute("SELECT output_seconds FROM batches WHERE id = ?", (batch.id,)).fetchone()

    def register(result: ResultFile, name: str) -> str | None:
        if not result.size:
            return None
        file = new_file(result.id, result.size, f"{batch.id}_{name}.jsonl", "batch_output", seconds)
        return insert_file(connection, file).id

    batch.output_file_id = register(ending.output, "output")
    batch.error_file_id = register(ending.failures, "error")
    batch.errors = ending.errors
    batch.enter("cancelled" if batch.status == "cancelling" else ending.status)
    connection.execute("UPDATE batches SET ended_at = ? WHERE id = ?", (time.time(), batch.id))
