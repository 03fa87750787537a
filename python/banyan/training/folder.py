"""The output folder: the head, and under training/ all that a run needs to resume."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from banyan.hub.checkpoint import read_json
from banyan.settings.config import StartupError
from banyan.training.samples import Sample


class Folder:
    """`run` says what the head is made from. A folder is never taken from another run, or from anything else."""

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self.path = path
        work = path / "training"
        self.checkpoint = work / "checkpoint.pt"
        self._samples = work / "samples.jsonl"
        self._growing = work / "samples.unfinished.jsonl"
        record = work / "run.json"
        if not record.exists() and path.is_dir() and any(entry != work for entry in path.iterdir()):
            raise StartupError(f"{path} holds other files. Give --output-dir a new or empty folder.")
        work.mkdir(parents=True, exist_ok=True)
        self._lock = (work / "lock").open("w")
        try:
            self._claim(record, run)
        except BaseException:
            self.close()
            raise

    def _claim(self, record: Path, run: dict[str, Any]) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing to {self.path}.") from None
        if self.samples():
            earlier = read_json(record)
            changed = [name for name in run if earlier.get(name) != run[name]]
            if changed:
                raise StartupError(f"{self.path} was begun with another {changed[0]}. Give --output-dir a new folder.")
        with replacing(record) as fresh:
            fresh.write_text(json.dumps(run))

    def close(self) -> None:
        self._lock.close()

    @property
    def has_all_samples(self) -> bool:
        return self._samples.exists()

    def samples(self) -> list[Sample]:
        path = self._samples if self.has_all_samples else self._growing
        if not path.exists():
            return []
        samples = []
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # a run was cut off in the middle of this line
                samples.append(msgspec.json.decode(line, type=Sample))
        return samples

    @contextlib.contextmanager
    def adding_samples(self) -> Iterator[Callable[[Sample], None]]:
        with self._growing.open("ab", buffering=0) as file:

            def add(sample: Sample) -> None:
                file.write(msgspec.json.encode(sample) + b"\n")

            if file.tell():  # the last run may have left half a line
                file.write(b"\n")
            yield add

    def finish_samples(self) -> None:
        self._growing.replace(self._samples)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    fresh = path.with_name(f".{path.name}.new")
    try:
        yield fresh
        with fresh.open("rb") as file:
            os.fsync(file.fileno())
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)
