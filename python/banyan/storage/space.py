"""Free space on the data folder's disk. Deleting a row is itself a write, so a reserve is set aside for a full disk.

On a full disk nothing new is stored, but things can be read and deleted, and batches cancelled. Cancelling lists each
line that did not run, at about 200 bytes a line, so with thousands of them it may have to wait for room too.

A read-only disk can be read only if SQLite's -wal and -shm files are there, as they are after a kill.
"""

import contextlib
import errno
import os
import shutil
import sqlite3
from pathlib import Path

RESERVE_BYTES = 512 << 10
WORKING_BYTES = 64 << 10  # what one small transaction adds to the write-ahead log
MAX_RECLAIMED_PAGES = 2048  # in one transaction, so that other replicas get their turns
_INCREMENTAL = 2

# SQLite reports a full quota as a failed write, and no room for its index of the log as a failed resize.
_SQLITE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode in _SQLITE_FULL
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _disk_full() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Space:
    """The free bytes under a folder, and a file of filler that is emptied when they run out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reserve = folder / "banyan.reserve"

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def require(self, size: int) -> None:
        """Raises unless `size` more bytes still leave room for a small transaction."""
        if self.free_bytes() < size + WORKING_BYTES:
            raise _disk_full()

    def require_reserve(self) -> None:
        if self.refill_reserve() < RESERVE_BYTES:
            raise _disk_full()

    def refill_reserve(self) -> int:
        """Takes as much of the reserve as the disk has, and returns the reserve's size."""
        descriptor = os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            if size < RESERVE_BYTES:
                filler = os.urandom(RESERVE_BYTES - size)  # a file system that compresses gives zeros no room
                size += os.pwrite(descriptor, filler, size)
            return size
        finally:
            os.close(descriptor)

    def release_reserve(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._reserve, 0)

    def reclaim(self, connection: sqlite3.Connection) -> None:
        """Gives the database's unused pages back to the disk, in steps whose log fits the room that there is."""
        if pragma(connection, "auto_vacuum") != _INCREMENTAL:  # the first release moved pages inside each deletion
            connection.execute(f"PRAGMA auto_vacuum = {_INCREMENTAL}")
        page_size = pragma(connection, "page_size")
        while unused := pragma(connection, "freelist_count"):
            pages = min(max(self.free_bytes() // page_size // 8, 1), MAX_RECLAIMED_PAGES)
            connection.executescript(f"PRAGMA incremental_vacuum({pages}); PRAGMA wal_checkpoint(PASSIVE)")
            if pragma(connection, "freelist_count") >= unused:  # another replica is deleting, and will go on from here
                break


def pragma(connection: sqlite3.Connection, name: str) -> int:
    (value,) = connection.execute(f"PRAGMA {name}").fetchone()
    return value
