"""Uploaded and generated files: a row each, and the content in files/ under the id.

Content is written before its row and removed after it, so a kill leaves at worst content without a row.
"""

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO

import msgspec

from banyan.protocol.messages import RequestError
from banyan.storage.database import Database, new_id, storage_errors

ORPHAN_SECONDS = 3600  # content without a row that was written more recently may be about to get one
LIVE = "(expires_at IS NULL OR expires_at > :now)"


class File(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    filename: str
    purpose: str
    status: str
    expires_at: int | None = None


class PendingFile:
    """Content on its way to being a file. It becomes one in the transaction that gives it a row."""

    def __init__(self, path: Path) -> None:
        self.id = path.name
        self._content = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self.size = 0

    async def append(self, source: BinaryIO) -> None:
        def copy() -> None:
            shutil.copyfileobj(source, self._content, 1 << 20)
            self._content.flush()
            os.fsync(self._content.fileno())
            self.size = self._content.tell()

        await asyncio.to_thread(copy)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk, which `append` has reported
            self._content.close()


class FileStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._folder = database.folder / "files"

    def path(self, file_id: str) -> Path:
        """For an id from the database, never one straight from a client."""
        return self._folder / file_id

    @contextlib.asynccontextmanager
    async def _pending_file(self) -> AsyncIterator[PendingFile]:
        """Content that has no row by the end of the block is removed."""
        await self._database.create()
        file_id = new_id("file-")
        with storage_errors():
            self._folder.mkdir(0o700, exist_ok=True)
            try:
                with contextlib.closing(PendingFile(self.path(file_id))) as pending:
                    yield pending
            finally:
                await self.discard_unused(file_id)

    async def add(self, source: BinaryIO, filename: str, purpose: str, seconds: int | None) -> File:
        async with self._pending_file() as pending:
            await pending.append(source)
            file = new_file(pending.id, pending.size, filename, purpose, seconds)
            return await self._database.add(lambda connection: insert_file(connection, file))

    async def get(self, file_id: str, param: str = "file_id") -> File:
        return await self._database.read(lambda connection: find_file(connection, file_id, param))

    async def page(self, purpose: str | None, after: str | None, limit: int, ascending: bool) -> list[File]:
        beyond = ">" if ascending else "<"
        order = "ASC" if ascending else "DESC"
        query = (
            f"SELECT record FROM files WHERE {LIVE} AND (:purpose IS NULL OR purpose = :purpose) "
            f"AND (:after IS NULL OR id {beyond} :after) ORDER BY id {order} LIMIT :limit"
        )
        values = {"now": time.time(), "purpose": purpose, "after": after, "limit": limit}
        return await self._database.read(
            lambda connection: [
                msgspec.json.decode(record, type=File) for (record,) in connection.execute(query, values)
            ]
        )

    async def delete(self, file_id: str) -> None:
        def remove(connection: Connection) -> None:
            find_file(connection, file_id)
            connection.execute("DELETE FROM files WHERE id = ?", (file_id,))

        await self._database.write(remove)
        await self.discard_unused(file_id)

    async def discard_unused(self, file_id: str) -> None:
        """Removes content that has no row, unless a batch still reads or writes it."""
        query = (
            "SELECT 1 FROM files WHERE id = :id UNION ALL "
            "SELECT 1 FROM batches WHERE ended_at IS NULL AND :id IN (input_file_id, "
            "json_extract(CAST(record AS TEXT), '$.ending.output.id'), "
            "json_extract(CAST(record AS TEXT), '$.ending.failures.id'))"
        )
        if not await self._database.read(lambda connection: connection.execute(query, {"id": file_id}).fetchone()):
            with storage_errors():
                await asyncio.to_thread(self.path(file_id).unlink, missing_ok=True)

    async def sweep(self) -> None:
        """Removes what has expired, and what a kill left behind."""

        def expire(connection: Connection) -> set[str]:
            connection.execute("DELETE FROM files WHERE expires_at <= ?", (time.time(),))
            return {file_id for (file_id,) in connection.execute("SELECT id FROM files")}

        def orphans(known: set[str]) -> list[str]:
            found = []
            for path in self._folder.glob("file-" + "[0-9a-f]" * 40):  # the operator's folder may hold other things
                with contextlib.suppress(FileNotFoundError):  # another replica sweeps too
                    if path.name not in known and path.stat().st_mtime < time.time() - ORPHAN_SECONDS:
                        found.append(path.name)
            return found

        with storage_errors():
            known = await self._database.write(expire)
            for file_id in await asyncio.to_thread(orphans, known):
                await self.discard_unused(file_id)


def new_file(file_id: str, size: int, filename: str, purpose: str, seconds: int | None) -> File:
    now = int(time.time())
    expires_at = now + seconds if seconds else None
    return File(file_id, size, now, filename, purpose, status="processed", expires_at=expires_at)


def insert_file(connection: Connection, file: File) -> File:
    row = (file.id, file.purpose, file.expires_at, msgspec.json.encode(file))
    connection.execute("INSERT INTO files VALUES (?, ?, ?, ?)", row)
    return file


def find_file(connection: Connection, file_id: str, param: str = "file_id") -> File:
    query = f"SELECT record FROM files WHERE id = :id AND {LIVE}"
    row = connection.execute(query, {"id": file_id, "now": time.time()}).fetchone()
    if not row:
        raise RequestError(f"There is no file {file_id[:80]!r}. It may have expired or been deleted.", param, 404)
    return msgspec.json.decode(row[0], type=File)
