"""The grammar of one tool's arguments, in each notation. Whatever it allows parses to JSON that fits the schema."""

import json
from typing import Any

from banyan.chat import schemas
from banyan.chat.formats import Pairs
from banyan.chat.markup import TAG, Markup, words
from banyan.chat.tool_text import write_value
from banyan.grammar import lark
from banyan.grammar.compiler import GrammarError, for_llguidance, rewritten
from banyan.grammar.lark import Part, Rule, Terminal
from banyan.grammar.string_formats import STRING_FORMATS

_MOST_VISITS = 20_000
_KEY = lark.pattern("[A-Za-z_][A-Za-z0-9_]*")
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = _NUMBER_KEYWORDS | {
    *("type", "enum", "const", "pattern", "format", "minLength", "maxLength"),
    *("items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_UNENFORCED = {
    *("oneOf", "allOf", "not", "if", "prefixItems", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


def spelled(literal: str, markup: Markup) -> list[Part]:
    """A literal, with each of its markers as that very token."""
    ids = markup.marker_ids
    return [lark.token(ids[piece]) if piece in ids else piece for piece in TAG.split(literal) if piece]


def _rebase(schema: dict[str, Any]) -> dict[str, Any]:
    """Changes a reference so that it holds once the whole schema lies at #/$defs/root."""
    moved = {key: value for key, value in schema.items() if key != "$id"}
    if isinstance(reference := schema.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved


class PairsGrammar:
    """llguidance compiles every value that is written as JSON; this walks the schema down to those values."""

    def __init__(self, grammar: lark.Grammar, markup: Markup, pairs: Pairs, end: str, root: dict[str, Any]) -> None:
        self._grammar, self._markup, self._pairs, self._root = grammar, markup, pairs, root
        ends = [pairs.quote] if pairs.quote else [pairs.value_end.strip(), pairs.key_start, end]
        self._barred = [lark.escape(word) for literal in ends for word in words(literal)]
        self._rules: dict[int, tuple[Any, Rule]] = {}  # by the schema's identity, which holding it keeps unique
        self._anything: dict[str, Any] = {}
        self._visits = 0

    def arguments(self) -> Rule:
        match self._options(self._root):
            case [schema] if schema.keys().isdisjoint(("enum", "const")):
                return self._members(schema)
        raise GrammarError("in this model's format, the parameters must be one object schema.")

    def _options(self, schema: Any, depth: int = 0) -> list[dict[str, Any]]:
        """The plain schemas of which a value must fit one."""
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise GrammarError("the schema has too many alternatives.")
        if isinstance(schema, bool):
            return [self._anything] if schema else []
        if not isinstance(schema, dict) or depth > 16:
            raise GrammarError("a schema is not an object, or a $ref leads nowhere.")
        if keywords := sorted(_UNENFORCED & schema.keys()):
            raise GrammarError(f"in this model's format, {keywords[0]} cannot be enforced here.")
        combined = [key for key in ("$ref", "anyOf") if key in schema]
        if not combined:
            return [schema]
        if len(combined) > 1 or (_ENFORCED - ({"type"} if schema is self._root else set())) & schema.keys():
            raise GrammarError(f"in this model's format, {combined[0]} cannot have other constraints beside it.")
        parts = [schemas.resolve(schema["$ref"], self._root)] if "$ref" in schema else schema["anyOf"]
        return [option for part in parts for option in self._options(part, depth + 1)]

    def _members(self, schema: dict[str, Any]) -> Rule:
        """The declared properties in their order. An object that declares none takes any keys that it allows."""
        grammar, separator = self._grammar, self._pairs.separator
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        declared = schema.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        if not declared and others is not False and not (schema is self._root and "properties" in schema):
            pair = self._pair(_KEY, others)
            return lark.optional(grammar.sequence([pair, lark.repeated(grammar.sequence([separator, pair]))]))
        rest = first = grammar.sequence([])
        for key, value in reversed(declared.items()):
            if not self._can_write(key):
                raise GrammarError(f"this model's format cannot write the key {key!r}.")
            pair = self._pair(key, value)
            leading, later = grammar.sequence([pair, rest]), grammar.sequence([separator, pair])
            first = leading if key in required else grammar.sequence([lark.either([leading, first])])
            rest = grammar.sequence([later if key in required else lark.optional(later), rest])
        return first

    def _can_write(self, key: str) -> bool:
        if self._pairs.values == "python":
            return key.isidentifier()
        return key == key.strip() != "" and set(key).isdisjoint("<>\n" if self._pairs.values == "tagged" else "<,:{}[]")

    def _pair(self, key: Part, schema: Any) -> Rule:
        grammar, pairs = self._grammar, self._pairs
        head = [*spelled(pairs.key_start, self._markup), key, *spelled(pairs.key_end, self._markup)]
        end = spelled(pairs.value_end, self._markup)
        allowed = schemas.types(schema, self._root)
        values: list[Part]
        if pairs.values == "quoted":
            values = [self._quoted(schema)]
        elif pairs.values == "tagged" and schemas.is_raw_text(allowed):
            values = [text for option in self._options(schema) for text in self._texts(option)]
            values += [write_value(None, pairs)] if "null" in allowed else []
        elif pairs.python_words and isinstance(schema, dict) and schema.get("type") == "boolean":
            values = [write_value(value, pairs) for value in _listed(schema, (True, False))]
        else:
            values = [self._json(schema)]
        return grammar.sequence([*head, _any_of([grammar.sequence([value, *end]) for value in values])])

    def _json(self, schema: Any) -> Rule:
        if '"$ref"' in json.dumps(schema):
            schema = {"$defs": {"root": rewritten(self._root, _rebase)}, "allOf": [rewritten(schema, _rebase)]}
        return self._grammar.json(for_llguidance(schema, None))

    def _texts(self, schema: dict[str, Any]) -> list[Terminal]:
        """The strings that fit a plain schema and hold no markup that would end them."""
        if "string" not in schemas.own_types(schema):
            return []
        limits = [lark.ANY_TEXT]
        if "enum" in schema or "const" in schema:
            limits.append(lark.one_of(value for value in _listed(schema) if isinstance(value, str)).source)
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{_bound(schema, 'maxLength')}}})/")
        if "pattern" in schema:
            limits.append(lark.pattern(_searching(schema["pattern"])).source)
        if "format" in schema:
            if schema["format"] not in STRING_FORMATS:
                raise GrammarError(f"in this model's format, the string format {schema['format']!r} is unknown.")
            limits.append(lark.pattern(STRING_FORMATS[schema["format"]]).source)
        return [lark.text_without(self._barred, " & ".join(limits))]

    def _quoted(self, schema: Any) -> Rule:
        schema = self._anything if schema is True else schema
        if id(schema) not in self._rules:
            self._rules[id(schema)] = schema, (rule := self._grammar.declare())
            self._grammar.define(rule, _any_of([r for option in self._options(schema) for r in self._typed(option)]))
        return self._rules[id(schema)][1]

    def _typed(self, schema: dict[str, Any]) -> list[Rule]:
        grammar, allowed = self._grammar, schemas.own_types(schema)
        quote = spelled(self._pairs.quote, self._markup)
        rules = [grammar.sequence([*quote, text, *quote]) for text in self._texts(schema)]
        if scalars := sorted(allowed - {"string", "array", "object"}):
            kept = {key: value for key, value in schema.items() if key in {*_NUMBER_KEYWORDS, "enum", "const"}}
            rules.append(grammar.json(for_llguidance(kept | {"type": scalars}, None)))
        if "enum" in schema or "const" in schema:
            nested = [write_value(value, self._pairs) for value in _listed(schema) if isinstance(value, list | dict)]
            return rules + [grammar.sequence(spelled(text, self._markup)) for text in nested]
        if "object" in allowed:
            rules.append(grammar.sequence(["{", self._members(schema), "}"]))
        if "array" in allowed:
            rules.append(grammar.sequence(["[", self._items(schema), "]"]))
        return rules

    def _items(self, schema: dict[str, Any]) -> Rule:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 == least:
            return self._grammar.sequence([])
        item = self._quoted(schema.get("items", True))
        later = self._grammar.sequence([",", item]).source
        counts = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = self._grammar.sequence([item, Rule("" if most == 1 >= least else later + counts)])
        return items if least else lark.optional(items)


def _any_of(rules: list[Rule]) -> Rule:
    if not rules:
        raise GrammarError("a property allows no value.")
    return lark.either(rules)


def _bound(schema: dict[str, Any], keyword: str) -> str:
    return str(int(schema[keyword])) if keyword in schema else ""


def _listed(schema: dict[str, Any], default: tuple[Any, ...] = ()) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", default))


def _searching(regex: str) -> str:
    """A schema's pattern may match anywhere in a string, except at an end that it anchors."""
    before = "" if "^" in regex.replace("[^", "") else "(?s:.*)"
    return f"{before}(?:{regex}){'' if '$' in regex else '(?s:.*)'}"
