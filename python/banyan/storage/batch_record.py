"""A batch as it is stored, and the result of one of its lines."""

import time
from sqlite3 import Connection
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from banyan.protocol.messages import RequestError
from banyan.storage.results import ResultFile

FinalStatus = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | FinalStatus


class LineResult(Struct, frozen=True):
    """One line of an output or error file."""

    line: int  # of the input
    succeeded: bool
    text: bytes
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class BatchTotals(Struct):
    lines: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def count(self, answer: LineResult) -> None:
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


class StoredBatch(Struct):
    id: str
    endpoint: str
    model: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    status: Status = "validating"
    entered: dict[str, int] = {}  # when it took each later status
    totals: BatchTotals = msgspec.field(default_factory=BatchTotals)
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


def find_batch(connection: Connection, batch_id: str) -> StoredBatch:
    row = connection.execute("SELECT record FROM batches WHERE id = ?", (batch_id,)).fetchone()
    if not row:
        raise RequestError(f"There is no batch {batch_id[:80]!r}.", "batch_id", 404)
    return msgspec.json.decode(row[0], type=StoredBatch)


def save_batch(connection: Connection, batch: StoredBatch) -> StoredBatch:
    connection.execute("UPDATE batches SET record = ? WHERE id = ?", (msgspec.json.encode(batch), batch.id))
    return batch
