"""A file that answers are appended to. It is its own record of progress, so a killed run resumes from it."""

import fcntl
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import orjson

from banyan.settings.config import StartupError
from banyan.storage.batch_record import LineResult

_LINE_START = b'{"id":"batch_req_'


class OutputFile:
    """`ids` are the input's custom ids. A file that holds anything but their answers is refused untouched."""

    def __init__(self, path: Path, ids: Collection[str | int]) -> None:
        self.path = path
        self.answered: set[str | int] = set()  # by earlier runs
        self.succeeded = self.failed = 0  # in all runs
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file, and a run needs one to resume from.")
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
        try:
            self._lock()
            self._recover(ids)
        except BaseException:
            self._file.close()
            raise

    async def record(self, answer: LineResult) -> None:
        text = answer.text
        try:
            while text:
                text = text[os.write(self._file.fileno(), text) :]
        except OSError as error:
            raise StartupError(f"Cannot write {self.path}: {error.strerror}. Run again to resume.") from None
        self._count(answer.succeeded)

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _count(self, succeeded: bool) -> None:
        self.succeeded += succeeded
        self.failed += not succeeded

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing {self.path}.") from None

    def _recover(self, ids: Collection[str | int]) -> None:
        self._file.seek(0)
        line = b"\n"
        whole_bytes = 0  # in the lines that have been read without a fault
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    self._note(orjson.loads(line.decode("utf-8-sig")), ids)
            except (ValueError, LookupError, TypeError) as error:
                is_torn = isinstance(error, ValueError) and not line.endswith(b"\n")
                if not (is_torn and _LINE_START.startswith(line[: len(_LINE_START)])):
                    raise StartupError(
                        f"Line {number} of {self.path} is not an answer to this input. Choose another --output-file."
                    ) from None
                self._file.truncate(whole_bytes)  # the kill came in the middle of this line
                return
            whole_bytes += len(line)
        if not line.endswith(b"\n"):
            os.write(self._file.fileno(), b"\n")

    def _note(self, answer: Any, ids: Collection[str | int]) -> None:
        custom_id = answer["custom_id"]
        status = answer["response"]["status_code"]
        if custom_id not in ids:
            raise KeyError(custom_id)
        self.answered.add(custom_id)
        self._count(status == 200)
