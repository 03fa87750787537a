"""A batch's output and error files, which grow by as much as its table of answers shrinks.

The answers move a page at a time, so the disk need not hold them twice. One transaction writes a page, deletes its rows
and notes the files' new sizes. Whatever an unfinished transaction wrote is overwritten by the next.
"""

import contextlib
import os
from sqlite3 import Connection

from msgspec import Struct

from banyan.storage.files import FileStore
from banyan.storage.space import Space

MAX_PAGE_BYTES = 8 << 20


class ResultFile(Struct):
    id: str
    size: int = 0  # of the answers that have moved into it


def move_page(
    connection: Connection, batch_id: str, results: dict[bool, ResultFile], files: FileStore, space: Space
) -> bool:
    """Moves the first answers that are left, each to the file for its success. Returns whether there were any."""
    page = _first_page(connection, batch_id, min(MAX_PAGE_BYTES, space.free_bytes() // 4))
    if not page:
        return False
    space.require(sum(len(text) for _, _, text in page))
    for wanted, result in results.items():
        content = b"".join(text for _, succeeded, text in page if succeeded == wanted)
        if content:
            _append(files, result, content)
    last_line = page[-1][0]
    connection.execute("DELETE FROM answers WHERE batch_id = ? AND line <= ?", (batch_id, last_line))
    return True


def _first_page(connection: Connection, batch_id: str, page_bytes: int) -> list[tuple[int, bool, bytes]]:
    """At least one answer, if there is one."""
    query = "SELECT line, succeeded, text FROM answers WHERE batch_id = ? ORDER BY line"
    page: list[tuple[int, bool, bytes]] = []
    size = 0
    with contextlib.closing(connection.execute(query, (batch_id,))) as rows:
        for line, succeeded, text in rows:
            size += len(text)
            if page and size > page_bytes:
                break
            page.append((line, bool(succeeded), text))
    return page


def _append(files: FileStore, result: ResultFile, content: bytes) -> None:
    descriptor = os.open(files.path(result.id), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with open(descriptor, "ab") as file:
        file.truncate(result.size)
        file.write(content)
        file.flush()
        os.fsync(descriptor)
    result.size += len(content)
