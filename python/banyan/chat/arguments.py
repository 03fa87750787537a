"""Reads a call's arguments in each notation, and passes them on as JSON, a piece at a time.

JSON is passed on as the model wrote it. Nothing here mends a fault: the caller checks the whole once it has ended.
"""

import json
import re
import unicodedata
from typing import Any, NoReturn

from banyan.chat.formats import Pairs
from banyan.chat.markup import words
from banyan.chat.scanner import Malformed, Reading, Scanner, Sink
from banyan.chat.schemas import is_raw_text, parameter_types, type_of

_SCALAR = re.compile(r"[\w.+-]{0,256}")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NULLS = ("null", "None")
_PYTHON_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/")) | {"\n": ""}
_ESCAPE_BODY = re.compile(r"\\(?:N\{?[\w -]{0,128}\}?|[xuU]?[0-9a-fA-F]{0,8})")
_CODE_POINT = re.compile(r"\\(?:([0-7]{1,3})|x(\w{2})|u(\w{4})|U(\w{8})|N\{(.+)\})")

_quote = json.JSONEncoder(ensure_ascii=False).encode


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def decode(text: str) -> Any:
    """Strict JSON, or ValueError."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def is_object(text: str) -> bool:
    try:
        return isinstance(decode(text), dict)
    except ValueError:
        return False


def json_value(scanner: Scanner, bounds: tuple[str, ...], sink: Sink) -> Reading[None]:
    """One JSON value. `bounds` are markup that cannot be inside it, other than in a string."""
    if (yield from scanner.skip_space()) not in '{["':
        if not (size := (yield from scanner.span(_SCALAR))):
            raise Malformed
        sink(scanner.take(size))
        return
    depth, stops = 0, ('"', "{", "}", "[", "]", *bounds)
    while True:
        found = yield from scanner.before(stops, sink)
        if found in bounds:
            raise Malformed
        sink(scanner.take(1))
        if found == '"':
            yield from _json_string(scanner, bounds, sink)
        else:
            depth += 1 if found in "{[" else -1
        if not depth:
            return


def _json_string(scanner: Scanner, bounds: tuple[str, ...], sink: Sink) -> Reading[None]:
    stops: tuple[str, ...] = ('"', '\\"', "\\\\", "\n")
    while True:
        found = yield from scanner.before(stops, sink)
        if found in bounds:
            raise Malformed
        sink(scanner.take(len(found)))
        if found == '"':
            return
        if found == "\n":  # JSON forbids it, so the closing quote may be missing: markup counts again
            stops = (*stops[:3], *bounds)


def tagged_pairs(scanner: Scanner, pairs: Pairs, end: str, parameters: Any, sink: Sink) -> Reading[None]:
    """Tagged keys and raw values, up to `end`, which is left unconsumed."""
    sink("{")
    comma = ""
    while (yield from scanner.accept(pairs.key_start)):
        pieces: list[str] = []
        yield from scanner.before((words(pairs.key_end)[0], "\n", end), pieces.append)
        yield from scanner.expect(pairs.key_end)
        if pairs.key_end.endswith("\n") and (yield from scanner.exactly("\n")):
            scanner.take(1)
        key = "".join(pieces)
        sink(f"{comma}{_quote(key)}: ")
        comma, allowed = ", ", parameter_types(parameters, key)
        value = _RawString(sink, "null" in allowed) if is_raw_text(allowed) else _TypedValue(sink, allowed)
        yield from _tagged_value(scanner, pairs, end, value)
        value.close()
    if not (yield from scanner.ahead(end)):
        raise Malformed
    sink("}")


def _tagged_value(scanner: Scanner, pairs: Pairs, end: str, value: "_RawString | _TypedValue") -> Reading[None]:
    """The end tag counts only before other markup. Where each tag has its own line, it may also be left out."""
    tag = pairs.value_end.strip()
    on_own_line = pairs.value_end.startswith("\n")
    unclosed = ("\n" + pairs.key_start, "\n" + end) if on_own_line else ()
    stops = (tag, pairs.value_end.rstrip(), *unclosed)
    while (found := (yield from scanner.before(stops, value.add))) not in unclosed:
        seen = scanner.drop(found)
        is_data = on_own_line and found == tag and value.has_strings and not (yield from scanner.exactly("\n"))
        if not is_data and ((yield from scanner.ahead(pairs.key_start)) or (yield from scanner.ahead(end))):
            return
        value.add(seen)


class _RawString:
    """Streams raw text as a JSON string, once it can no longer be a null."""

    has_strings = False

    def __init__(self, sink: Sink, nullable: bool) -> None:
        self._sink, self._nulls = sink, _NULLS if nullable else ()
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(_quote(text)[1:-1])
            return
        self._held = held = self._held + text
        if not any(null.startswith(held) for null in self._nulls):
            self._held = None
            self._sink(_quote(held)[:-1])

    def close(self) -> None:
        self._sink('"' if self._held is None else "null" if self._held in self._nulls else _quote(self._held))


class _TypedValue:
    """JSON of a type that the schema allows is passed on as it is, and any other text as a string."""

    def __init__(self, sink: Sink, allowed: frozenset[str]) -> None:
        self._sink, self._allowed = sink, allowed
        self._pieces: list[str] = []
        self.has_strings = False  # a JSON string can hold any markup, but no line end

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self.has_strings |= '"' in text

    def close(self) -> None:
        text = "".join(self._pieces)
        source = text.strip()
        source = _PYTHON_WORDS.get(source, source)
        try:
            found = type_of(decode(source))
        except ValueError:
            found = None
        is_number = found in ("integer", "number") and not self._allowed.isdisjoint(("integer", "number"))
        fits = found is not None and (found in self._allowed or is_number or "string" not in self._allowed)
        self._sink(source if fits else _quote(text))


def literal_pairs(scanner: Scanner, pairs: Pairs, end: str, bounds: tuple[str, ...], sink: Sink) -> Reading[None]:
    """Bare keys and Python's or `quoted` values, up to the bracket `end`, which is left unconsumed."""
    python = pairs.values == "python"
    brackets = {"{": "}", "[": "]"} | ({"(": ")"} if python else {})
    quotes = ('"""', "'''", '"', "'") if python else (pairs.quote,)
    stops = (",", ":", pairs.key_end, *brackets, *brackets.values(), *quotes, *bounds)
    closers, comma = [end], ""
    sink("{")
    while True:
        pieces: list[str] = []
        found = yield from scanner.before(stops, pieces.append)
        word = "".join(pieces).strip()
        if word:
            is_key = found == pairs.key_end and (not python or word.isidentifier() and len(closers) == 1)
            sink(comma + (_quote(word) if is_key else _PYTHON_WORDS.get(word, word)))
            comma = ""
        if found == closers[-1]:  # a comma before it is dropped, as Python allows one
            closers.pop()
            sink("}" if found == "}" or not closers else "]")
            if not closers:
                return
        elif found in bounds or found in brackets.values():
            raise Malformed
        elif found == ",":
            sink(comma)
        else:
            sink(comma + ('"' if found in quotes else "{" if found == "{" else "[" if found in brackets else ": "))
        comma = ", " if found == "," else ""
        scanner.drop(found)
        if found in brackets:
            closers.append(brackets[found])
        elif found in quotes:
            yield from _literal_string(scanner, found, python, sink)


def _literal_string(scanner: Scanner, quote: str, python: bool, sink: Sink) -> Reading[None]:
    def write(text: str) -> None:
        sink(_quote(text)[1:-1])

    while (yield from scanner.before((quote, "\\") if python else (quote,), write)) != quote:
        character = yield from _python_escape(scanner)
        if "\ud800" <= character <= "\udfff":  # half of a pair, which JSON writes as an escape too
            sink(json.dumps(character)[1:-1])
        else:
            write(character)
    scanner.drop(quote)
    sink('"')


def _python_escape(scanner: Scanner) -> Reading[str]:
    body = scanner.peek(0, (yield from scanner.span(_ESCAPE_BODY)) + 1)
    if body[1] in _PYTHON_ESCAPES:
        return _PYTHON_ESCAPES[scanner.take(2)[1]]
    if body[1] not in "01234567xuUN":
        return scanner.take(1)
    try:
        if not (escape := _CODE_POINT.match(body)):
            raise Malformed
        scanner.take(escape.end())
        if escape[5]:
            return unicodedata.lookup(escape[5])
        return chr(int(escape[1], 8) if escape[1] else int(escape[2] or escape[3] or escape[4], 16))
    except (KeyError, ValueError, OverflowError) as error:
        raise Malformed from error
