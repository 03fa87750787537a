"""What the formats that are not JSON need to know about a tool's JSON schema. A schema here may be invalid."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_VISITS = 1000
_LIMITS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: step <= 0 or Fraction(str(value)) % Fraction(str(step)) == 0,
}


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def resolve(reference: Any, root: Any) -> Any:
    """The schema that a JSON pointer names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schemas that describe a value directly, behind references and combinations."""
    found: list[dict[str, Any]] = []
    seen: set[int] = set()
    pending = [schema]
    while pending and len(seen) < _MAX_VISITS:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        parts = [part for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list) for part in node[key]]
        pending += [*parts, resolve(node.get("$ref"), root)]
        if not (parts or "$ref" in node) or not node.keys().isdisjoint(("type", "enum", "const", "properties")):
            found.append(node)
    return found


def own_types(schema: dict[str, Any]) -> frozenset[str]:
    match schema:
        case {"const": value}:
            return frozenset({type_of(value)})
        case {"enum": list(values)}:
            return frozenset(map(type_of, values))
        case {"type": str(name)} if name in TYPES:
            return frozenset({name})
        case {"type": list(names)}:
            return frozenset(name for name in TYPES if name in names)
    return TYPES


def types(schema: Any, root: Any) -> frozenset[str]:
    """The JSON types that a value may have."""
    return frozenset().union(*map(own_types, alternatives(schema, root))) or TYPES


def member(schema: Any, root: Any, key: str) -> dict[str, Any]:
    """The schema of an object's property."""
    owners = alternatives(schema, root)
    tables = [owner.get("properties") for owner in owners]
    declared = [table[key] for table in tables if isinstance(table, dict) and key in table]
    return {"anyOf": declared or [owner.get("additionalProperties") for owner in owners]}


def item(schema: Any, root: Any) -> dict[str, Any]:
    """The schema of an array's items."""
    return {"anyOf": [owner.get("items") for owner in alternatives(schema, root)]}


def property_names(schema: Any, root: Any, keyword: str) -> set[str]:
    """The names under `properties` or `required`."""
    found = [owner.get(keyword) for owner in alternatives(schema, root)]
    return {name for names in found if isinstance(names, dict | list) for name in names if isinstance(name, str)}


def allows_scalar(schema: Any, root: Any, value: Any) -> bool:
    """Whether the schema has an alternative of the value's type, whose choices and bounds let it pass."""
    kind = type_of(value)
    kinds = {kind, "number"} if kind == "integer" else {kind}

    def allows(option: dict[str, Any]) -> bool:
        if kinds.isdisjoint(own_types(option)):
            return False
        choices = [option["const"]] if "const" in option else option.get("enum")
        if isinstance(choices, list) and value not in choices:
            return False
        return "number" not in kinds or _is_within_bounds(value, option)

    return any(map(allows, alternatives(schema, root) or [{}]))


def _is_within_bounds(number: float, schema: dict[str, Any]) -> bool:
    """A bound that is not a number is ignored."""
    for key, holds in _LIMITS.items():
        bound = schema.get(key)
        if type(bound) in (int, float) and not holds(number, bound):
            return False
    return True


def is_raw_text(allowed: frozenset[str]) -> bool:
    """Whether a tagged value of these types is the string itself. Any other value is written as JSON."""
    return allowed - {"null"} == {"string"}
