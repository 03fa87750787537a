"""What the formats that are not JSON need to know about a tool's JSON schema. A schema here may be invalid."""

from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MOST_VISITS = 1000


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
    while pending and len(seen) < _MOST_VISITS:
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


def parameter_types(parameters: Any, key: str) -> frozenset[str]:
    owners = alternatives(parameters, parameters)
    declared = [
        o["properties"][key] for o in owners if isinstance(o.get("properties"), dict) and key in o["properties"]
    ]
    return types({"anyOf": declared or [owner.get("additionalProperties") for owner in owners]}, parameters)


def is_raw_text(allowed: frozenset[str]) -> bool:
    """Whether a tagged value of these types is the string itself. Any other value is written as JSON."""
    return allowed - {"null"} == {"string"}
