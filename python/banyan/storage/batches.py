"""Batches, their answers so far, and the leases that give each batch to one replica at a time.

Every change that a replica makes to a batch checks its lease in the same transaction, and a line's answer is keyed by
its number. So a replica that was killed or stalled can neither repeat an answer nor lose one.
"""

import asyncio
import contextlib
import io
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from sqlite3 import Connection
from typing import Any, Literal

import msgspec
from msgspec import Struct

from banyan.protocol.messages import RequestError
from banyan.storage.database import Database, new_id
from banyan.storage.files import FileStore, find_file

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending

WINDOW_SECONDS = 24 * 3600
KEEP_SECONDS = 30 * 24 * 3600  # of a batch that has ended
PAGE_BYTES = 8 << 20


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

    def enter(self, status: Status) -> None:
        self.status = status
        self.entered[status] = int(time.time())


class LeaseLost(Exception):
    """Another replica has taken the batch over."""


class Lease:
    """The right to change one batch. It lasts until another replica takes over, which one may do once it lapses."""

    def __init__(self, database: Database, files: FileStore, batch: Batch, holder: str, seconds: float) -> None:
        self._database, self._files, self._holder, self._seconds = database, files, holder, seconds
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
        def insert(connection: Connection, batch: Batch) -> None:
            for answer in answers:
                row = (batch.id, answer.line, answer.succeeded, answer.text)
                if connection.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row).rowcount:
                    batch.totals.count(answer)
            left = batch.totals.lines - batch.totals.completed - batch.totals.failed
            # An overdue batch's last lines are recorded as unanswered. Whoever ends it must not call it completed.
            if batch.status == "in_progress" and not left and time.time() < batch.expires_at:
                batch.enter("finalizing")

        await self._change(insert)

    async def end(self, status: Ending, errors: Sequence[dict[str, Any]] = ()) -> None:
        """Moves the answers into the output and error files, in the order of the input."""
        async with self._files.draft() as output, self._files.draft() as failures:
            for draft, succeeded in ((output, True), (failures, False)):
                line = 0
                while page := await self._page(succeeded, line):
                    line = page[-1][0]
                    await draft.append(io.BytesIO(b"".join(text for _, text in page)))

            def publish(connection: Connection, batch: Batch) -> None:
                (seconds,) = connection.execute(
                    "SELECT output_seconds FROM batches WHERE id = ?", (batch.id,)
                ).fetchone()
                batch.output_file_id, batch.error_file_id = (
                    draft.register(connection, f"{batch.id}_{name}.jsonl", "batch_output", seconds).id
                    if draft.size
                    else None
                    for draft, name in ((output, "output"), (failures, "error"))
                )
                batch.errors = list(errors)
                batch.enter("cancelled" if batch.status == "cancelling" else status)
                connection.execute("DELETE FROM answers WHERE batch_id = ?", (batch.id,))
                connection.execute("UPDATE batches SET ended_at = ? WHERE id = ?", (time.time(), batch.id))

            await self._change(publish)
        await self._files.discard_unused(self.batch.input_file_id)

    async def _page(self, succeeded: bool, after: int) -> list[tuple[int, bytes]]:
        def fetch(connection: Connection) -> Iterator[tuple[int, bytes]]:
            query = "SELECT line, text FROM answers WHERE batch_id = ? AND line > ? AND succeeded = ? ORDER BY line"
            size = 0
            with contextlib.closing(connection.execute(query, (self.batch.id, after, succeeded))) as rows:
                while size < PAGE_BYTES and (row := rows.fetchone()):
                    size += len(row[1])
                    yield row

        return await self._database.read(lambda connection: list(fetch(connection)))

    async def _change(self, change: Callable[[Connection, Batch], None]) -> None:
        def apply(connection: Connection) -> Batch:
            query = "UPDATE batches SET held_until = ? WHERE id = ? AND holder = ?"
            if not connection.execute(query, (time.time() + self._seconds, self.batch.id, self._holder)).rowcount:
                raise LeaseLost(self.batch.id)
            batch = _find(connection, self.batch.id)
            change(connection, batch)
            return _save(connection, batch)

        self.batch = await self._database.write(apply)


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

        await self._database.write(insert)
        self.news.set()
        return batch

    async def get(self, batch_id: str) -> Batch:
        return await self._database.read(lambda connection: _find(connection, batch_id))

    async def page(self, after: str | None, limit: int) -> list[Batch]:
        query = "SELECT record FROM batches WHERE :after IS NULL OR id < :after ORDER BY id DESC LIMIT :limit"
        values = {"after": after, "limit": limit}
        rows = await self._database.read(lambda connection: connection.execute(query, values).fetchall())
        return [msgspec.json.decode(record, type=Batch) for (record,) in rows]

    async def cancel(self, batch_id: str) -> Batch:
        def cancel(connection: Connection) -> Batch:
            batch = _find(connection, batch_id)
            if batch.status in ("cancelling", "cancelled"):
                return batch
            if batch.status not in ("validating", "in_progress"):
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


def _find(connection: Connection, batch_id: str) -> Batch:
    row = connection.execute("SELECT record FROM batches WHERE id = ?", (batch_id,)).fetchone()
    if not row:
        raise RequestError(f"There is no batch {batch_id[:80]!r}.", "batch_id", 404)
    return msgspec.json.decode(row[0], type=Batch)


def _save(connection: Connection, batch: Batch) -> Batch:
    connection.execute("UPDATE batches SET record = ? WHERE id = ?", (msgspec.json.encode(batch), batch.id))
    return batch
