"""Gives each tool a form in which a template shows all of its parameters.

Most templates write a schema as JSON. Others translate it to a notation of their own, and lose what that lacks.
"""

import json
import threading
from collections.abc import Callable
from typing import Any

import msgspec
from cachetools import LRUCache, cached

from banyan.chat import schemas
from banyan.chat.learning.support import ToolSupport
from banyan.chat.learning.trials import USER, Trials
from banyan.chat.marks import DISGUISE
from banyan.chat.template import Json
from banyan.grammar.keywords import rewritten

_CACHED_BYTES = 8 << 20
_MAX_INLINED = 2000  # schemas in one tool, since references can multiply them without end


class ShownTools:
    """Any thread may call it."""

    def __init__(self, trials: Trials, support: ToolSupport) -> None:
        self._trials = trials
        self._support = support
        cache: LRUCache[Any, bytes] = LRUCache(_CACHED_BYTES, getsizeof=len)
        self._fit_once = cached(cache, lock=threading.Lock())(self._fit)

    def shown(self, function: Json) -> Json:
        if "parameters" in function and (self._support.hidden_names or not self._support.whole_schemas):
            function = msgspec.json.decode(self._fit_once(msgspec.json.encode(function)))
        return self._support.wrap(function)

    def _fit(self, encoded: bytes) -> bytes:
        function = msgspec.json.decode(encoded)
        parameters = function["parameters"]
        if b'"$ref"' in encoded or not self._shows_every_name(function):
            function["parameters"] = _Inliner(parameters).inline(parameters)
            if not self._shows_every_name(function):
                schema = json.dumps(parameters, ensure_ascii=False)
                function["description"] = f"{function.get('description', '')} Its parameters in full: {schema}".strip()
        function["parameters"] = _disguised(function["parameters"], self._support.hidden_names.__contains__)
        return msgspec.json.encode(function)

    def _shows_every_name(self, function: Json) -> bool:
        names: set[str] = set()

        def note(name: str) -> bool:
            names.add(name)
            return True

        marked = function | {"parameters": _disguised(function["parameters"], note)}
        listing = self._trials.render([USER], tools=[self._support.wrap(marked)])
        return bool(listing) and all(name + DISGUISE in listing for name in names)


def _disguised(parameters: Any, is_chosen: Callable[[str], bool]) -> Any:
    """The schema with a mark after each chosen name of a property."""

    def rename(name: Any) -> Any:
        return name + DISGUISE if isinstance(name, str) and is_chosen(name) else name

    def change(schema: Json) -> Json:
        properties = schema.get("properties")
        required = schema.get("required")
        if not isinstance(properties, dict):
            return schema
        schema["properties"] = {rename(name): value for name, value in properties.items()}
        if isinstance(required, list):
            schema["required"] = [rename(name) if str(name) in properties else name for name in required]
        return schema

    return rewritten(parameters, change)


class _Inliner:
    """Writes a schema without references, and with as few combinations as can be."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._left = _MAX_INLINED

    def inline(self, schema: Any, entered: tuple[str, ...] = ("#",)) -> Any:
        """`entered` holds the references that lead here. One that recurs is shown only by its type."""
        if not isinstance(schema, dict):
            return {} if schema is True else schema
        self._left -= 1
        plain = {key: value for key, value in schema.items() if key not in ("$ref", "$defs", "definitions")}
        for key, value in plain.items():
            if key == "properties" and isinstance(value, dict):
                plain[key] = {name: self.inline(inner, entered) for name, inner in value.items()}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
                plain[key] = [self.inline(inner, entered) for inner in value]
            elif key in ("items", "additionalProperties") and isinstance(value, dict):
                plain[key] = self.inline(value, entered)

        reference = schema.get("$ref")
        target = schemas.resolve(reference, self._root)
        if isinstance(target, dict):
            if reference in entered or self._left <= 0:
                target = {"type": target.get("type", "object")}
            plain = _merged(self.inline(target, (*entered, str(reference))), plain)
        return _with_text_default(_without_combinations(plain))


def _without_combinations(schema: Json) -> Json:
    """Merges an `allOf`, and an `anyOf` or `oneOf` that only makes a value optional."""
    for key in "allOf", "anyOf", "oneOf":
        parts = schema.get(key)
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            continue
        values = [part for part in parts if part.get("type") != "null"]
        if key == "allOf" or len(values) == 1:
            schema = {name: value for name, value in schema.items() if name != key}
            for part in values:
                schema = _merged(part, schema)
            if len(values) < len(parts):
                schema["nullable"] = True
    return schema


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    match first.get("properties"), second.get("properties"):
        case dict(some), dict(others):
            merged["properties"] = some | others
    match first.get("required"), second.get("required"):
        case list(needed), list(also_needed):
            merged["required"] = needed + also_needed
    return merged


def _with_text_default(schema: Json) -> Json:
    """A template may take the default of a list of choices for a string, and fail to join any other to its text."""
    if isinstance(schema.get("default", ""), str) or schema.keys().isdisjoint(("enum", "oneOf")):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
