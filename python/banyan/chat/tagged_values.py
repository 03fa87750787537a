"""Turns the raw values of a tagged format into a JSON object, with the types that the tool's schema gives them."""

import math
from dataclasses import dataclass, field
from typing import Any

from banyan.chat import schemas
from banyan.chat.arguments import PYTHON_WORDS, decode, python_to_json, quote
from banyan.chat.formats import Pairs
from banyan.chat.scanner import Sink

_NULLS = ("null", "None")


class _RawString:
    """Streams raw text as a JSON string, once it can no longer be a null."""

    def __init__(self, sink: Sink, nullable: bool) -> None:
        self._sink = sink
        self._nulls = _NULLS if nullable else ()
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(quote(text)[1:-1])
            return
        held = self._held + text
        if any(null.startswith(held) for null in self._nulls):
            self._held = held
        else:
            self._held = None
            self._sink(quote(held)[:-1])

    def close(self) -> None:
        if self._held is None:
            self._sink('"')
        else:
            self._sink("null" if self._held in self._nulls else quote(self._held))


@dataclass
class _TypedValue:
    """JSON or a Python literal is passed on as JSON, and any other text as a string.

    Where the schema allows a string as well, the text is one unless it is a value of another type that is allowed.
    """

    sink: Sink
    schema: Any
    root: Any
    may_be_text: bool
    python_containers: bool
    pieces: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        self.pieces.append(text)

    def close(self) -> None:
        text = "".join(self.pieces)
        self.sink(self._as_json(text) or quote(text))

    def _as_json(self, text: str) -> str | None:
        source = text.strip()
        if self.may_be_text and source != text:
            return None
        source = PYTHON_WORDS.get(source, source)
        if self._fits(source):
            return source
        if source.startswith(("[", "{", "(")) and (self.python_containers or not self.may_be_text):
            converted = python_to_json(source)
            return converted if converted and self._fits(converted) else None
        return None

    def _fits(self, source: str) -> bool:
        try:
            value = decode(source)
        except ValueError:
            return False
        if not self.may_be_text:
            return True
        if isinstance(value, list | dict):
            return schemas.type_of(value) in schemas.types(self.schema, self.root)
        if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
            return False
        return schemas.allows_scalar(self.schema, self.root, value)


def new_value(
    sink: Sink, schema: Any, root: Any, allowed: frozenset[str], python_containers: bool = False
) -> _RawString | _TypedValue:
    """Takes the pieces of a raw value, and gives its JSON to `sink`. `allowed` are the types of its schema."""
    if schemas.is_raw_text(allowed):
        return _RawString(sink, nullable="null" in allowed)
    return _TypedValue(sink, schema, root, "string" in allowed, python_containers)


@dataclass
class _HeldValue:
    key: str
    is_json: bool
    markup: str | None  # what would begin it, if it may be only a part of the value before it
    is_likely: bool = False
    pieces: list[str] = field(default_factory=list)


class Members:
    """Writes each value as it comes, up to a line that may either begin the next argument or be text.

    From there on values are held until the call ends. The line then begins an argument only if the call would
    otherwise lack one that is required, or would be malformed.
    """

    def __init__(self, pairs: Pairs, parameters: Any, sink: Sink) -> None:
        self.may_be_text = True  # whether the value that was begun last may be a string
        self._pairs = pairs
        self._parameters = parameters
        self._sink = sink
        self._given: set[str] = set()
        self._value: _RawString | _TypedValue | None = None
        self._held: list[_HeldValue] = []

    def begin(self, key: str, is_json: bool) -> None:
        self._given.add(key)
        if self._held:
            self.may_be_text = self._may_be_text(is_json, schemas.types(self._schema(key), self._parameters))
            self._held.append(_HeldValue(key, is_json, None))
        else:
            self._open(key, is_json)

    def add(self, text: str) -> None:
        if self._held:
            self._held[-1].pieces.append(text)
        elif self._value and text:
            self._value.add(text)

    def maybe_begin(self, key: str, is_json: bool, markup: str, after_end_tag: bool) -> None:
        """Takes markup that begins the argument `key`, unless it is text."""
        declared = self._names("properties")
        if key in self._given or (declared and key not in declared):
            self.add(markup)
            return
        is_likely = key in (declared if after_end_tag else self._names("required"))
        self._held.append(_HeldValue(key, is_json, markup, is_likely))

    def lacks_end_tag(self) -> None:
        """A model that leaves out one end tag has left out the earlier ones too."""
        for held in reversed(self._held):
            if held.markup is None:
                break
            held.is_likely = True

    def release(self) -> None:
        """Writes what is held. The last value stays open."""
        held_values = self._held
        self._held = []
        for held in held_values:
            if held.markup is None or (held.is_likely and held.key not in self._given):
                self._given.add(held.key)
                self._open(held.key, held.is_json)
            else:
                self.add(held.markup)
            self.add("".join(held.pieces))

    def close(self) -> None:
        self.release()
        if self._value:
            self._value.close()

    def _schema(self, key: str) -> Any:
        return schemas.member(self._parameters, self._parameters, key)

    def _names(self, keyword: str) -> set[str]:
        return schemas.property_names(self._parameters, self._parameters, keyword)

    def _may_be_text(self, is_json: bool, allowed: frozenset[str]) -> bool:
        return not is_json and (bool(self._pairs.json_key_end) or "string" in allowed)

    def _open(self, key: str, is_json: bool) -> None:
        if self._value:
            self._value.close()
            self._sink(", ")
        self._sink(f"{quote(key)}: ")
        schema = self._schema(key)
        allowed = schemas.types(schema, self._parameters)
        self.may_be_text = self._may_be_text(is_json, allowed)
        if self._pairs.json_key_end:  # the format says whether it is text, whatever the schema does
            allowed = schemas.TYPES - {"string"} if is_json else frozenset({"string"})
        self._value = new_value(self._sink, schema, self._parameters, allowed, self._pairs.python_containers)
