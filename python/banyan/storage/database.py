"""The data folder's SQLite database: its format, its creation on first use, and its transactions."""

import asyncio
import contextlib
import fcntl
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from sqlite3 import Connection
from typing import Literal, TypeVar

from banyan.protocol.messages import RequestError
from banyan.storage.schema import FORMAT_VERSION, SCHEMA, format_of, upgrade
from banyan.storage.space import Space, is_disk_full, pragma

T = TypeVar("T")
Mode = Literal["read", "write", "add"]

BUSY_SECONDS = 10  # how long a write waits for another replica's
READ_ONLY = "it is read-only"
_CONNECTION_SETTINGS = """
PRAGMA synchronous = NORMAL;
-- What the log holds must fit the reserve, or a full disk could not take it into the database.
PRAGMA wal_autocheckpoint = 64;
PRAGMA journal_size_limit = 262144;
-- Zeroing a deleted row's pages would pass them all through the log. They are cut off the file instead.
PRAGMA secure_delete = FAST;
"""


class StorageError(RequestError):
    """The data folder cannot be used. Everything that does not need it goes on working."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The server's data folder (--file-storage-path) cannot be used: {cause}.", status=503)


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(error.strerror or str(error)) from error
    except sqlite3.Error as error:
        raise StorageError(str(error)) from error


def new_id(prefix: str) -> str:
    """Ids cannot be guessed, and sort by age, so a list's cursor still works once its object is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(12)}"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "banyan").expanduser()


class Database:
    """One connection, on a thread of its own. Each call is one transaction, and calls run in the order made."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.space = Space(folder)
        self._path = folder / "banyan.db"
        self._thread = ThreadPoolExecutor(1, "storage")
        self._connection: Connection | None = None

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await self._submit("read", query)

    async def write(self, change: Callable[[Connection], T]) -> T:
        """For a change to what is there. It may use the reserve (space.py), and never creates the database."""
        return await self._submit("write", change)

    async def add(self, change: Callable[[Connection], T]) -> T:
        """For a change that takes room. It is refused unless the reserve is whole."""

        def checked(connection: Connection) -> T:
            self.space.require_reserve()
            upgrade(connection)
            return change(connection)

        return await self._submit("add", checked)

    async def create(self) -> None:
        """Makes sure of the folder, ahead of work that would be wasted without it."""
        await self._submit("add", lambda _: self.space.require_reserve())

    def exists(self) -> bool:
        with storage_errors():
            return self._connection is not None or self._path.exists()

    def is_read_only(self) -> bool:
        return any(os.path.exists(path) and not os.access(path, os.W_OK) for path in (self.folder, self._path))

    def close(self) -> None:
        self._thread.shutdown()
        self._disconnect()

    async def _submit(self, mode: Mode, work: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._run, mode, work))

    def _run(self, mode: Mode, work: Callable[[Connection], T]) -> T:
        with storage_errors():
            if mode != "add" and not self.exists():
                with contextlib.closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(SCHEMA)
                    return work(empty)
            result = self._recovering(mode, lambda connection: self._transact(connection, mode, work))
        if mode != "read":
            with contextlib.suppress(OSError, sqlite3.Error, StorageError):  # the change itself has been made
                self._recovering("write", self.space.reclaim)
                self.space.refill_reserve()
        return result

    def _recovering(self, mode: Mode, attempt: Callable[[Connection], T]) -> T:
        """Tries a second time if the first failed for a cause that can be removed."""
        try:
            return attempt(self._connect())
        except (OSError, sqlite3.OperationalError) as error:
            if is_disk_full(error):
                if mode == "add":
                    raise
                self.space.release_reserve()
                with contextlib.suppress(sqlite3.OperationalError):
                    self._connect().execute("PRAGMA wal_checkpoint(TRUNCATE)").close()
            elif self.is_read_only():
                raise StorageError(READ_ONLY) from error
            elif isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                self._disconnect()  # a connection that was opened read-only stays so, whatever becomes of the disk
            else:
                raise
        return attempt(self._connect())

    def _transact(self, connection: Connection, mode: Mode, work: Callable[[Connection], T]) -> T:
        with connection:
            connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            _check_format(connection)  # every time, because a newer replica may have moved the folder on
            size_before = _size(connection)
            result = work(connection)
            size = _size(connection)
            if size > size_before:
                # New pages go to the log, and from there to the database, behind those that still wait in the log.
                self.space.require((size - size_before) + (size - self._path.stat().st_size))
            return result

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection = self._open()
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open(self) -> Connection:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            # SQLite does not wait its turn to change the journal mode, so replicas that start together queue here.
            lock = os.open(self.folder, os.O_RDONLY)
            always.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._path.exists():
                self._path.touch(0o600)  # SQLite gives its other files the same mode
            connection = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            on_failure.callback(connection.close)
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(
                    "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
                    f"BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
                )
            connection.executescript(_CONNECTION_SETTINGS)
            on_failure.pop_all()
            return connection


def _size(connection: Connection) -> int:
    return pragma(connection, "page_count") * pragma(connection, "page_size")


def _check_format(connection: Connection) -> None:
    version = format_of(connection)
    if not 1 <= version <= FORMAT_VERSION:
        raise StorageError(
            f"it is in format {version}, and this release reads formats 1 to {FORMAT_VERSION}. "
            "Run the release that wrote it, or choose another folder"
        )
