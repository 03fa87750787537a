"""Reads JSON Lines as editors, shells and spreadsheets save it."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from banyan.frontend.json_limits import excess
from banyan.text.surrogates import replace_lone_surrogates

PADDING = " \t\n\0\x1a\xa0\u200b\ufeff"  # with the marks that joining files or pasting from a page leaves around a line
UNDECODABLE = "\udfff"  # no valid text holds a surrogate
CONTAINERS = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"PAR1": "Parquet"}

codecs.register_error("banyan.mark", lambda error: (UNDECODABLE, error.end))


class LineError(Exception):
    """Why a line cannot be used. `line` counts from 1, as an editor does, and is None for the file as a whole."""

    def __init__(self, line: int | None, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message if line is None else f"Line {line} {message}")
        self.line = line
        self.code = code
        self.param = param

    def describe(self) -> dict[str, Any]:
        return {"code": self.code, "message": str(self), "param": self.param, "line": self.line}


def read_lines(path: Path, max_characters: int) -> Iterator[tuple[int, dict[str, Any]] | LineError]:
    """The number and object of each line that is not blank, or what is wrong with it."""
    with path.open("rb") as file:
        head = file.peek(4)[:4]
        for magic, container in CONTAINERS.items():
            if head.startswith(magic):
                yield LineError(None, "invalid_file_format", f"This is a {container} file. Give plain JSONL text.")
                return
        encoding = json.detect_encoding(head)
        text = io.TextIOWrapper(file, encoding, "banyan.mark")
        number = 0
        while line := text.readline(max_characters + 1):
            number += 1
            if len(line) > max_characters and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = text.readline(1 << 20)
                yield LineError(number, "line_too_long", f"is over the limit of {max_characters:,} characters.")
            elif line.strip(PADDING):
                yield _parse(number, line, encoding.removesuffix("-sig").upper())


def _parse(number: int, line: str, encoding: str) -> tuple[int, dict[str, Any]] | LineError:
    if UNDECODABLE in line:
        column = line.index(UNDECODABLE) + 1
        return LineError(number, "invalid_encoding", f"is not {encoding} at column {column}. Save the file as UTF-8.")
    if too_much := excess(line):
        return LineError(number, "line_too_long", f"has {too_much}.")
    content = line.strip(PADDING)
    try:
        value = orjson.loads(replace_lone_surrogates(content.encode()))
    except orjson.JSONDecodeError as error:
        if re.fullmatch(r"[\[{]", content):
            return LineError(number, "invalid_json_line", "opens JSON that spans lines. Put each request on one line.")
        column = error.pos + 1 + len(line) - len(line.lstrip(PADDING))
        rest = content[error.pos : error.pos + 20]
        place = f"column {column}, {rest!r}" if rest else "its end"
        return LineError(number, "invalid_json_line", f"is not valid JSON at {place}: {error.msg}.")
    if not isinstance(value, dict):
        return LineError(number, "invalid_json_line", "is not a JSON object. Put each request on a line of its own.")
    return number, value
