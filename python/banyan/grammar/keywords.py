"""Drops a schema's keywords that forbid nothing and, unless it is strict, those that cannot be enforced."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from banyan.grammar.string_formats import STRING_FORMATS

Schema = dict[str, Any]

NUMBER_KEYWORDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
STRING_KEYWORDS = frozenset({"minLength", "maxLength", "pattern", "format"})
# llguidance enforces these only in some cases, or never.
UNENFORCED_KEYWORDS = frozenset(
    {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"}
    | {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# These forbid nothing if their value is true or empty.
_OPEN_TO_ALL = (
    *("propertyNames", "unevaluatedProperties", "unevaluatedItems", "patternProperties", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_BEYOND_ANY_OUTPUT = 2**31 - 1  # characters, items or properties
_LARGEST_BOUND = 2**63 - 1024  # the largest double that llguidance can negate as a 64-bit integer
_SMALLEST_BOUND = 1e-15
_LARGEST_DOUBLE = 1.797e308
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(?:\\\\)*\\[1-9k]")  # a look-around or a back-reference


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with `change` applied to the schema and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        elif key not in ("const", "enum", "default"):
            copy[key] = rewritten(value, change)
    return change(copy)


def variants(schema: Any, strict: bool) -> Iterator[Any]:
    """The schema, and then ever looser ones, for when llguidance cannot compile it. `strict` gives only the first."""
    schema = rewritten(schema, _simplified)
    yield schema
    if not strict:
        schema = rewritten(schema, _without_unenforced)
        yield schema
        yield rewritten(schema, _structure_only)


def _simplified(schema: Schema) -> Schema:
    kept = {key: value for key, value in schema.items() if not _forbids_nothing(key, value)}
    if "then" not in kept and "else" not in kept:
        kept.pop("if", None)
    for key in "minimum", "exclusiveMinimum":
        if type(kept.get(key)) in (int, float):
            kept[key] = _narrowed(kept[key])
    for key in "maximum", "exclusiveMaximum":
        if type(kept.get(key)) in (int, float) and not _LARGEST_BOUND < kept[key] < 2**63:
            kept[key] = -_narrowed(-kept[key])
    match kept.get("allOf"):
        case [dict(only)] if kept.keys() - _ANNOTATIONS == {"allOf"}:
            return only
    return kept


def _forbids_nothing(keyword: str, value: Any) -> bool:
    if keyword == "propertyNames" and isinstance(value, dict) and value.get("type") == "string":
        value = {key: inner for key, inner in value.items() if key != "type"}
    if keyword in _OPEN_TO_ALL:
        if not isinstance(value, dict):
            return value is True
        if keyword.startswith(("dependen", "pattern")):  # its keys are names or patterns, and not keywords
            return not value
        return value.keys() <= _ANNOTATIONS
    if keyword == "format":  # to JSON Schema, a format that a validator does not know is a comment
        return isinstance(value, str) and value not in STRING_FORMATS
    if type(value) not in (int, float):
        return keyword in ("uniqueItems", "not") and value is False
    if keyword in ("minimum", "exclusiveMinimum"):
        return bool(value <= -_LARGEST_DOUBLE)
    if keyword in ("maximum", "exclusiveMaximum"):
        return bool(value >= _LARGEST_DOUBLE)
    if keyword in ("maxLength", "maxItems", "maxProperties"):
        return bool(value >= _BEYOND_ANY_OUTPUT)
    return keyword in ("minLength", "minProperties") and value == 0


def _narrowed(lower_bound: float) -> float:
    """The nearest bound that llguidance can write as digits, and that allows no more."""
    if 0 < abs(lower_bound) < _SMALLEST_BOUND:
        return _SMALLEST_BOUND if lower_bound > 0 else 0
    return max(lower_bound, -_LARGEST_BOUND)


def _without_unenforced(schema: Schema) -> Schema:
    kept = {key: value for key, value in schema.items() if key not in UNENFORCED_KEYWORDS}
    if "oneOf" in kept:
        kept.setdefault("anyOf", kept.pop("oneOf"))
    if _NOT_REGULAR.search(str(kept.get("pattern"))):
        del kept["pattern"]
    if not str(kept.get("$ref", "#")).startswith("#"):
        del kept["$ref"]
    return kept


def _structure_only(schema: Schema) -> Schema:
    dropped = NUMBER_KEYWORDS | STRING_KEYWORDS | {"minItems", "maxItems", "allOf"}
    if "patternProperties" in schema:
        dropped |= {"patternProperties", "additionalProperties"}
    if "prefixItems" in schema or isinstance(schema.get("items"), list):
        dropped |= {"prefixItems", "items"}
    return {key: value for key, value in schema.items() if key not in dropped}
