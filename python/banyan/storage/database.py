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
from typing import TypeVar

from banyan.protocol.messages import RequestError
from banyan.storage.schema import FORMAT_VERSION, SCHEMA, format_of, upgrade

T = TypeVar("T")

BUSY_SECONDS = 10  # how long a write waits for another replica's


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
        self._path = folder / "banyan.db"
        self._thread = ThreadPoolExecutor(1, "storage")
        self._connection: Connection | None = None

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN", query, create=False))

    async def write(self, change: Callable[[Connection], T]) -> T:
        """For a change to what is there. Like a read, it sees empty tables until something has been added."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN IMMEDIATE", change, create=False))

    async def add(self, change: Callable[[Connection], T]) -> T:
        def upgraded(connection: Connection) -> T:
            upgrade(connection)
            return change(connection)

        return await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN IMMEDIATE", upgraded, create=True))

    async def create(self) -> None:
        """Makes sure of the folder, ahead of work that would be wasted without it."""
        await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN", lambda _: None, create=True))

    def exists(self) -> bool:
        with storage_errors():
            return self._connection is not None or self._path.exists()

    def close(self) -> None:
        self._thread.shutdown()
        if self._connection:
            self._connection.close()

    def _transact(self, begin: str, work: Callable[[Connection], T], create: bool) -> T:
        with storage_errors():
            if not create and not self.exists():
                with contextlib.closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(SCHEMA)
                    return work(empty)
            self._connection = self._connection or self._open()
            with self._connection as connection:
                connection.execute(begin)
                _check_format(connection)  # every time, because a newer replica may have moved the folder on
                return work(connection)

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
                    "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                    f"BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
                )
            connection.execute("PRAGMA synchronous = NORMAL")
            on_failure.pop_all()
            return connection


def _check_format(connection: Connection) -> None:
    version = format_of(connection)
    if not 1 <= version <= FORMAT_VERSION:
        raise StorageError(
            f"it is in format {version}, and this release reads formats 1 to {FORMAT_VERSION}. "
            "Run the release that wrote it, or choose another folder"
        )
