"""The requests in a batch's input file, and the checks that the file passes before any is run."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banyan.batches.jsonl import LineError, read_lines

MAX_ERRORS = 100
MAX_ID_CHARACTERS = 512


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str | int
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class InputFile:
    path: Path
    urls: Collection[str]  # that its lines may name
    max_characters: int  # in a line
    max_lines: int | None = None

    def check(self) -> tuple[int, list[LineError]]:
        """How many requests there are, and the first faults. What is inside a body is left to its endpoint."""
        first_use: dict[str | int, int] = {}
        errors: list[LineError] = []
        for line in self._read():
            if isinstance(line, LineError):
                errors.append(line)
            elif first_use.setdefault(line.custom_id, line.number) != line.number:
                message = f"repeats the custom_id {line.custom_id!r} of line {first_use[line.custom_id]}."
                errors.append(LineError(line.number, "duplicate_custom_id", message, "custom_id"))
            elif self.max_lines is not None and len(first_use) > self.max_lines:
                message = f"is past the limit of {self.max_lines:,} requests in a batch. Split the file."
                errors.append(LineError(line.number, "too_many_tasks", message))
                break
            if len(errors) == MAX_ERRORS:
                break
        if not first_use and not errors:
            errors.append(LineError(None, "empty_file", "The file holds no requests."))
        return len(first_use), errors

    def lines(self, skip: Collection[int] = ()) -> Iterator[Line]:
        """The requests of a file that has passed its check, but for the line numbers in `skip`."""
        for line in self._read():
            if isinstance(line, LineError):
                raise line
            if line.number not in skip:
                yield line

    def _read(self) -> Iterator[Line | LineError]:
        try:
            for entry in read_lines(self.path, self.max_characters):
                yield entry if isinstance(entry, LineError) else self._request(*entry)
        except FileNotFoundError:
            yield LineError(None, "missing_file", "The input file is no longer on disk.")

    def _request(self, number: int, fields: dict[str, Any]) -> Line | LineError:
        for name in ("custom_id", "url", "body"):
            if fields.get(name) is None:
                return LineError(number, "missing_required_parameter", f"has no {name}.", name)
        custom_id = fields["custom_id"]
        url = fields["url"]
        body = fields["body"]
        if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= MAX_ID_CHARACTERS:
            message = f"needs a custom_id of 1 to {MAX_ID_CHARACTERS} characters."
            return LineError(number, "invalid_custom_id", message, "custom_id")
        method = str(fields.get("method") or "POST")
        if method.upper() != "POST":
            return LineError(number, "invalid_method", f"has the method {method[:80]!r}, not POST.", "method")
        if not isinstance(url, str) or url not in self.urls:
            message = f"has the url {str(url)[:80]!r}, and this batch takes {' or '.join(self.urls)}."
            return LineError(number, "invalid_url", message, "url")
        if not isinstance(body, dict):
            return LineError(number, "invalid_body", "has a body that is not a JSON object.", "body")
        return Line(number, custom_id, url, body)
