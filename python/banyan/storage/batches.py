"""Batches, their answers so far, and the leases that give each batch to one replica at a time.

Every change that a replica makes to a batch checks its lease in the same transaction, and a line's answer is keyed by
its number. So a replica that was killed or stalled can neither repeat an answer nor lose one.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from banyan.protocol.messages import RequestError
from banyan.storage.database import READ_ONLY, Database, StorageError, new_id
from banyan.storage.files import FileStore, find_file, insert_file, new_file
from banyan.storage.results import ResultFile, move_page
from banyan.storage.schema import upgrade

FinalStatus = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | FinalStatus

WINDOW_SECONDS = 24 * 3600
KEEP_SECONDS = 30 * 24 * 3600  # of a batch that has ended
GROUP_BYTES = 64 << 10  # of answers in one transaction, which needs room for them twice


class Answer(Struct, frozen=True):
    """One line of an output or error file."""

    line: int  # of the input
    succeeded: bool
    text: bytes
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Totals(Struct):
    lines: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def count(self, answer: Answer) -> None:
        self.completed += answer.succeeded
        self.failed += not answer.succeeded
        self.input_tokens += answer.input_tokens
        self.cached_tokens += answer.cached_tokens
        self.output_tokens += answer.output_tokens
        self.reasoning_tokens += answer.reasoning_tokens


class Ending(Struct):
    """What a batch comes to. From the moment that it has one, its answers only move into its files."""

    status: FinalStatus
    errors: list[dict[str, Any]]
    output: ResultFile
    failures: ResultFile


class Batch(Struct):
    id: str
    endpoint: str
    model: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    status: Status = "validating"
    entered: dict[str, int] = {}  # when it took each later status
    totals: Totals = msgspec.field(default_factory=Totals)
    errors: list[dict[str, Any]] = []
    output_file_id: str | None = None
    error_file_id: str | None = None
    ending: Ending | None = None
    obstacle: str | None = None  # why it does not advance at present

    @property
    def has_ended(self) -> bool:
        return self.status in get_args(FinalStatus)

    def enter(self, status: Status) -> None:
        self.status = status
        self.entered[status] = int(time.time())


class LeaseLost(Exception):
    """Another replica has taken the batch over."""


class Lease:
    """The right to change one batch. It lasts until another replica takes over, which one may do once it lapses."""

    def __init__(self, database: Database, files: FileStore, batch: Batch, holder: str, seconds: float) -> None:
        self._database = database
        self._files = files
        self._holder = holder
        self._seconds = seconds
        self._unrecorded: dict[int, Answer] = {}  # by line
        self._recording = asyncio.Lock()
        self.batch = batch  # as of the last change
        self.input = files.path(batch.input_file_id)

    async def renew(self) -> None:
        await self._change(lambda connection, batch: None)

    async def release(self) -> None:
        query = "UPDATE batches SET holder = NULL, held_until = 0 WHERE id = ? AND holder = ?"
        await self._database.write(lambda connection: connection.execute(query, (self.batch.id, self._holder)).close())

    async def start(self, lines: int) -> None:
        def start(_: Connection, batch: Batch) -> None:
            if batch.status == "validating":
                batch.totals.lines = lines
                batch.enter("in_progress")

        await self._change(start)

    async def answered_lines(self) -> set[int]:
        query = "SELECT line FROM answers WHERE batch_id = ?"
        return await self._database.read(lambda connection: {n for (n,) in connection.execute(query, (self.batch.id,))})

    async def record(self, answers: Sequence[Answer]) -> None:
        """Answers that arrive while a transaction runs share the next one."""
        self._unrecorded |= {answer.line: answer for answer in answers}
        async with self._recording:
            while any(answer.line in self._unrecorded for answer in answers):
                group = _first_group(self._unrecorded.values())
                self.batch = await self._database.add(self._leased(partial(_insert_answers, group)))
                for answer in group:
                    del self._unrecorded[answer.line]

    async def record_unanswered(self, answers: Sequence[Answer]) -> None:
        """For the lines of a batch that has been stopped. They may use the reserve, since they let the batch end."""
        await self._change(partial(_insert_answers, answers))

    async def report(self, obstacle: str) -> None:
        """Tells the batch's owner why it waits, until it next advances."""

        def note(_: Connection, batch: Batch) -> None:
            batch.obstacle = obstacle

        if self.batch.obstacle != obstacle:
            await self._change(note)

    async def end(self, status: FinalStatus, errors: Sequence[dict[str, Any]] = ()) -> None:
        """Moves the answers into the output and error files, in the order of the input. It resumes an earlier call."""

        def advance(connection: Connection, batch: Batch) -> None:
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

    async def _change(self, change: Callable[[Connection, Batch], None]) -> None:
        self.batch = await self._database.write(self._leased(change))

    def _leased(self, change: Callable[[Connection, Batch], None]) -> Callable[[Connection], Batch]:
        """The change as a transaction, which also checks the lease and renews it."""

        def apply(connection: Connection) -> Batch:
            query = "UPDATE batches SET held_until = ? WHERE id = ? AND holder = ?"
            if not connection.execute(query, (time.time() + self._seconds, self.batch.id, self._holder)).rowcount:
                raise LeaseLost(self.batch.id)
            batch = _find(connection, self.batch.id)
            change(connection, batch)
            return _save(connection, batch)

        return apply


def _first_group(answers: Iterable[Answer]) -> list[Answer]:
    group = []
    size = 0
    for answer in answers:
        group.append(answer)
        size += len(answer.text)
        if size >= GROUP_BYTES:
            break
    return group


def _insert_answers(answers: Sequence[Answer], connection: Connection, batch: Batch) -> None:
    for answer in answers:
        row = (batch.id, answer.line, answer.succeeded, answer.text)
        if connection.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row).rowcount:
            batch.totals.count(answer)
    batch.obstacle = None
    left = batch.totals.lines - batch.totals.completed - batch.totals.failed
    # An overdue batch's last lines are recorded as unanswered. Whoever ends it must not call it completed.
    if batch.status == "in_progress" and not left and time.time() < batch.expires_at:
        batch.enter("finalizing")


def _publish(connection: Connection, batch: Batch, ending: Ending) -> None:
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


class BatchStore:
    def __init__(self, database: Database, files: FileStore) -> None:
        self._database, self._files = database, files
        self.news = asyncio.Event()  # this process has left a batch to be claimed

    async def add(
        self, input_file_id: str, endpoint: str, model: str, metadata: dict[str, str] | None, output_seconds: int
    ) -> Batch:
        now = int(time.time())
        batch = Batch(new_id("batch_"), endpoint, model, input_file_id, metadata, now, now + WINDOW_SECONDS)

        def insert(connection: Connection) -> None:
            purpose = find_file(connection, input_file_id, "input_file_id").purpose
            if purpose != "batch":
                raise RequestError(f"The file's purpose is {purpose!r}. Upload it with 'batch'.", "input_file_id")
            connection.execute(
                "INSERT INTO batches (id, model, input_file_id, output_seconds, stop_at, record) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (batch.id, model, input_file_id, output_seconds, batch.expires_at, msgspec.json.encode(batch)),
            )

        await self._files.get(input_file_id, "input_file_id")  # so that a wrong id makes no folder
        await self._database.add(insert)
        self.news.set()
        return batch

    async def get(self, batch_id: str) -> Batch:
        return self._explained(await self._database.read(lambda connection: _find(connection, batch_id)))

    async def page(self, after: str | None, limit: int) -> list[Batch]:
        query = "SELECT record FROM batches WHERE :after IS NULL OR id < :after ORDER BY id DESC LIMIT :limit"
        values = {"after": after, "limit": limit}
        rows = await self._database.read(lambda connection: connection.execute(query, values).fetchall())
        return [self._explained(msgspec.json.decode(record, type=Batch)) for (record,) in rows]

    async def cancel(self, batch_id: str) -> Batch:
        def cancel(connection: Connection) -> Batch:
            batch = _find(connection, batch_id)
            if batch.status in ("cancelling", "cancelled"):
                return batch
            if batch.has_ended:
                raise RequestError(f"The batch cannot be cancelled: its status is {batch.status!r}.", "batch_id")
            batch.enter("cancelling")
            connection.execute("UPDATE batches SET stop_at = 0 WHERE id = ?", (batch_id,))
            return _save(connection, batch)

        batch = await self._database.write(cancel)
        self.news.set()
        return batch

    async def claim(self, model: str | None, seconds: float) -> Lease | None:
        """Leases the oldest batch that nobody holds: one of `model`, or any that only has to be wound up."""
        holder = secrets.token_hex(8)

        def vacant(connection: Connection) -> str | None:
            row = connection.execute(
                "SELECT id FROM batches WHERE ended_at IS NULL AND held_until < :now "
                "AND (model = :model OR stop_at <= :now) ORDER BY id LIMIT 1",
                {"now": time.time(), "model": model},
            ).fetchone()
            return row and row[0]

        def take(connection: Connection) -> Lease | None:
            if not (batch_id := vacant(connection)):
                return None
            query = "UPDATE batches SET holder = ?, held_until = ? WHERE id = ?"
            connection.execute(query, (holder, time.time() + seconds, batch_id))
            return Lease(self._database, self._files, _find(connection, batch_id), holder, seconds)

        # Idle replicas ask often, and a read holds up nobody.
        return await self._database.write(take) if await self._database.read(vacant) else None

    async def sweep(self) -> None:
        query = "DELETE FROM batches WHERE ended_at < ?"
        await self._database.write(lambda connection: connection.execute(query, (time.time() - KEEP_SECONDS,)).close())

    def _explained(self, batch: Batch) -> Batch:
        """Adds the one obstacle that cannot be written down."""
        if not batch.has_ended and self._database.is_read_only():
            batch.obstacle = StorageError(READ_ONLY).message
        return batch


def _find(connection: Connection, batch_id: str) -> Batch:
    row = connection.execute("SELECT record FROM batches WHERE id = ?", (batch_id,)).fetchone()
    if not row:
        raise RequestError(f"There is no batch {batch_id[:80]!r}.", "batch_id", 404)
    return msgspec.json.decode(row[0], type=Batch)


def _save(connection: Connection, batch: Batch) -> Batch:
    connection.execute("UPDATE batches SET record = ? WHERE id = ?", (msgspec.json.encode(batch), batch.id))
    return batch
