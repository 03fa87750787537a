"""Reads a call's arguments in JSON or as literals, and passes them on as JSON, a piece at a time.

JSON is passed on as the model wrote it. Nothing here mends a fault: the caller checks the whole once it has ended.
"""

import json
import re
import unicodedata
from typing import Any, NoReturn

from banyan.chat.formats import Pairs
from banyan.chat.markup import NO_MARKUP
from banyan.chat.scanner import CutOff, Malformed, Reading, Scanner, Sink

_SCALAR = re.compile(r"[\w.+-]{0,256}")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PYTHON_KEY = re.compile(r"[\w.$@-]{1,128}")
_PYTHON = Pairs("python", "=")
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_NEXT_KEY = re.compile(r" ?[\w.$@-]{0,256}")
_REST_OF_KEY = re.compile(r"[^<,:{}\[\]\ud800-\udfff]{0,256}")
_PYTHON_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/")) | {"\n": ""}
_ESCAPE_BODY = re.compile(r"\\(?:N\{?[\w -]{0,128}\}?|[xuU]?[0-9a-fA-F]{0,8})")
_CODE_POINT = re.compile(r"\\(?:([0-7]{1,3})|x(\w{2})|u(\w{4})|U(\w{8})|N\{(.+)\})")

quote = json.JSONEncoder(ensure_ascii=False).encode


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
        size = yield from scanner.span(_SCALAR)
        if not size:
            raise Malformed
        sink(scanner.take(size))
        return
    depth = 0
    stops = ('"', "{", "}", "[", "]", *bounds)
    while True:
        found = yield from scanner.read_until(stops, sink)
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
    """Reads from after the opening quote to after the closing one."""
    quote_and_escapes = ('"', '\\"', "\\\\")
    stops: tuple[str, ...] = (*quote_and_escapes, "\n")
    while True:
        found = yield from scanner.read_until(stops, sink)
        if found in bounds:
            raise Malformed
        sink(scanner.take(len(found)))
        if found == '"':
            return
        if found == "\n":  # JSON forbids it, so the closing quote may be missing: markup counts again
            stops = (*quote_and_escapes, *bounds)


def literal_pairs(scanner: Scanner, pairs: Pairs, end: str, bounds: tuple[str, ...], sink: Sink) -> Reading[None]:
    """Bare keys and Python's or `quoted` values, up to the bracket `end`, which is left unconsumed."""
    python = pairs.values == "python"
    brackets = {"{": "}", "[": "]"}
    if python:
        brackets["("] = ")"
    quotes = _PYTHON_QUOTES if python else (pairs.quote,)
    key_end = pairs.key_end.strip()
    stops = (",", ":", key_end, *brackets, *brackets.values(), *quotes, *bounds)
    closers = [end]  # of the brackets that are open
    comma = ""  # held back, since Python allows one before a closing bracket
    sink("{")
    while True:
        word, found = yield from _word(scanner, stops, python)
        if word:
            may_be_key = not python or (len(closers) == 1 and PYTHON_KEY.fullmatch(word))
            as_json = quote(word) if found == key_end and may_be_key else PYTHON_WORDS.get(word, word)
            sink(comma + as_json)
            comma = ""
        if found == closers[-1]:
            closers.pop()
            sink("}" if found == "}" or not closers else "]")
            if not closers:
                return
        elif found in bounds or found in brackets.values():
            raise Malformed
        elif found == ",":
            sink(comma)
        elif found in quotes:
            sink(comma + '"')
        elif found in brackets:
            sink(comma + ("{" if found == "{" else "["))
            closers.append(brackets[found])
        else:
            sink(comma + ": ")
        comma = ", " if found == "," else ""
        if found in quotes and not pairs.escapes and len(closers) == 1:
            yield from _unescaped_string(scanner, sink)
        elif found in quotes:
            yield from _literal_string(scanner, found, python, sink)
        else:
            scanner.drop(found)


def python_to_json(source: str) -> str | None:
    """One Python literal as JSON, or None if it is not one."""
    scanner = Scanner(NO_MARKUP)
    scanner.add(f"value={source})")
    scanner.ended = True
    pieces: list[str] = []
    try:
        next(literal_pairs(scanner, _PYTHON, ")", (), pieces.append), None)
    except (CutOff, Malformed):
        return None
    text = "".join(pieces).removeprefix('{"value": ').removesuffix("}")
    return text if scanner.peek(0, 2) == ")" else None


def _word(scanner: Scanner, stops: tuple[str, ...], python: bool) -> Reading[tuple[str, str]]:
    """The bare word before the next of `stops`, and that stop. A bare key may hold colons, as og:title does."""
    pieces: list[str] = []
    found = yield from scanner.read_until(stops, pieces.append)
    while found == ":" and pieces and not python:
        end = yield from scanner.span(_REST_OF_KEY, 1)
        if scanner.peek(end, end + 1) != ":":
            break
        pieces.append(scanner.take(end))
    return "".join(pieces).strip(), found


def _literal_string(scanner: Scanner, mark: str, python: bool, sink: Sink) -> Reading[None]:
    def write(text: str) -> None:
        sink(quote(text)[1:-1])

    scanner.drop(mark)
    stops = (mark, "\\") if python else (mark,)
    while (yield from scanner.read_until(stops, write)) != mark:
        character = yield from _python_escape(scanner)
        if "\ud800" <= character <= "\udfff":  # half of a pair, which JSON writes as an escape too
            sink(json.dumps(character)[1:-1])
        else:
            write(character)
    scanner.drop(mark)
    sink('"')


def _unescaped_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """A string that may hold bare quotes. Only one that the next argument or the call's end follows closes it."""
    mark = scanner.take(1)
    while True:
        yield from scanner.read_until((mark,), lambda text: sink(quote(text)[1:-1]))
        scanner.take(1)
        if (yield from scanner.is_exactly_at(",")):
            end = yield from scanner.span(_NEXT_KEY, 1)
            closes = scanner.peek(end, end + 1) in ("=", ")")
        else:
            closes = (yield from scanner.is_exactly_at(")")) and (yield from _ends_call(scanner))
        if closes:
            sink('"')
            return
        sink(quote(mark)[1:-1])


def _ends_call(scanner: Scanner) -> Reading[bool]:
    """Whether the bracket that comes next is followed by the end of its list, or by another call."""
    try:
        if (yield from scanner.is_exactly_at("]", 1)):
            return True
        end = yield from scanner.span(_NEXT_KEY, 2)
    except CutOff:
        return True
    follower = scanner.peek(1, 2)
    if follower in ",\n":
        return scanner.peek(end, end + 1) == "("
    return follower == "<" or follower >= "\ud800"  # a tag, or a marker


def _python_escape(scanner: Scanner) -> Reading[str]:
    """Consumes an escape in a Python string, and returns the character that it stands for."""
    end = yield from scanner.span(_ESCAPE_BODY)
    body = scanner.peek(0, end + 1)
    if body[1] in _PYTHON_ESCAPES:
        return _PYTHON_ESCAPES[scanner.take(2)[1]]
    if body[1] not in "01234567xuUN":
        return scanner.take(1)
    escape = _CODE_POINT.match(body)
    if not escape:
        raise Malformed
    scanner.take(escape.end())
    octal, hex_2, hex_4, hex_8, name = escape.groups()
    try:
        if name:
            return unicodedata.lookup(name)
        if octal:
            return chr(int(octal, 8))
        return chr(int(hex_2 or hex_4 or hex_8, 16))
    except (KeyError, ValueError, OverflowError) as error:
        raise Malformed from error
