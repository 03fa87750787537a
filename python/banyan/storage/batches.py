"""The table of batches: adding, listing, cancelling, and claiming one to run it."""

import asyncio
import secrets
import time
from sqlite3 import Connection

import msgspec

from banyan.protocol.messages import RequestError
from banyan.storage.batch_record import StoredBatch, find_batch, save_batch
from banyan.storage.database import READ_ONLY, Database, StorageError, new_id
from banyan.storage.files import FileStore, find_file
from banyan.storage.leases import Lease

WINDOW_SECONDS = 24 * 3600
KEEP_SECONDS = 30 * 24 * 3600  # of a batch that has ended


class BatchStore:
    def __init__(self, database: Database, files: FileStore) -> None:
        self._database = database
        self._files = files
        self.changed = asyncio.Event()  # set when this process adds or cancels a batch, to wake its worker

    async def add(
        self, input_file_id: str, endpoint: str, model: str, metadata: dict[str, str] | None, output_seconds: int
    ) -> StoredBatch:
        now = int(time.time())
        batch = StoredBatch(
            id=new_id("batch_"),
            endpoint=endpoint,
            model=model,
            input_file_id=input_file_id,
            metadata=metadata,
            created_at=now,
            expires_at=now + WINDOW_SECONDS,
        )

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
        self.changed.set()
        return batch

    async def get(self, batch_id: str) -> StoredBatch:
        return self._with_read_only_notice(
            await self._database.read(lambda connection: find_batch(connection, batch_id))
        )

    async def page(self, after: str | None, limit: int) -> list[StoredBatch]:
        query = "SELECT record FROM batches WHERE :after IS NULL OR id < :after ORDER BY id DESC LIMIT :limit"
        values = {"after": after, "limit": limit}
        rows = await self._database.read(lambda connection: connection.execute(query, values).fetchall())
        return [self._with_read_only_notice(msgspec.json.decode(record, type=StoredBatch)) for (record,) in rows]

    async def cancel(self, batch_id: str) -> StoredBatch:
        def cancel(connection: Connection) -> StoredBatch:
            batch = find_batch(connection, batch_id)
            if batch.status in ("cancelling", "cancelled"):
                return batch
            if batch.has_ended:
                raise RequestError(f"The batch cannot be cancelled: its status is {batch.status!r}.", "batch_id")
            batch.enter("cancelling")
            connection.execute("UPDATE batches SET stop_at = 0 WHERE id = ?", (batch_id,))
            return save_batch(connection, batch)

        batch = await self._database.write(cancel)
        self.changed.set()
        return batch

    async def claim(self, model: str | None, seconds: float) -> Lease | None:
        """Leases the oldest batch that nobody holds: one of `model`, or any that only has to be wound up."""
        holder = secrets.token_hex(8)

        def unleased(connection: Connection) -> str | None:
            row = connection.execute(
                "SELECT id FROM batches WHERE ended_at IS NULL AND held_until < :now "
                "AND (model = :model OR stop_at <= :now) ORDER BY id LIMIT 1",
                {"now": time.time(), "model": model},
            ).fetchone()
            return row and row[0]

        def take(connection: Connection) -> Lease | None:
            batch_id = unleased(connection)
            if not batch_id:
                return None
            query = "UPDATE batches SET holder = ?, held_until = ? WHERE id = ?"
            connection.execute(query, (holder, time.time() + seconds, batch_id))
            return Lease(self._database, self._files, find_batch(connection, batch_id), holder, seconds)

        # Idle replicas ask often, so they first look with a read, which takes no lock.
        if not await self._database.read(unleased):
            return None
        return await self._database.write(take)

    async def sweep(self) -> None:
        query = "DELETE FROM batches WHERE ended_at < ?"
        await self._database.write(lambda connection: connection.execute(query, (time.time() - KEEP_SECONDS,)).close())

    def _with_read_only_notice(self, batch: StoredBatch) -> StoredBatch:
        """A read-only folder stops a batch, and that obstacle cannot be written to the folder."""
        if not batch.has_ended and self._database.is_read_only():
            batch.obstacle = StorageError(READ_ONLY).message
        return batch
