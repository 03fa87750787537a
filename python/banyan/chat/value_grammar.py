"""The grammar of a value that fits a schema, as JSON, as a Python literal, or with a quote token around its strings.

llguidance would keep an object's properties in the schema's order, and knows only JSON. So this walks the schema
itself, and leaves to llguidance only strings, bounded numbers, and JSON whose keywords the walk does not know.
"""

import json
from collections.abc import Callable
from typing import Any, Literal

from banyan.chat import schemas
from banyan.chat.formats import Pairs
from banyan.chat.markup import Markup
from banyan.chat.text_grammar import closed_text, listed_values, spelled, text_limits
from banyan.chat.tool_text import write_value
from banyan.grammar import lark
from banyan.grammar.compiler import GrammarError, for_arguments
from banyan.grammar.keywords import NUMBER_KEYWORDS, STRING_KEYWORDS, UNENFORCED_KEYWORDS, Schema, rewritten
from banyan.grammar.lark import Nonterminal, Part, Terminal

COMMA = lark.pattern(", ?")
_COLON = lark.pattern(": ?")
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"}
_JSON_KEY = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"'
_SINGLE_QUOTED_KEY = r"'[^'\\\n\r]*'"
_PYTHON_CHARACTER = r"""(?:[^'\\\n\r]|\\[\\'"nrt]|\\x[0-9a-f]{2})"""
_BARE_KEY = r"[^\s<,:{}\[\]](?:[^<,:{}\[\]]*[^\s<,:{}\[\]])?"
_MAX_VISITS = 50_000
_MAX_REFERENCES = 16  # in a row
WALKED_KEYWORDS = NUMBER_KEYWORDS | STRING_KEYWORDS | {"type", "enum", "const", "items", "minItems", "maxItems"}
WALKED_KEYWORDS |= {"properties", "required", "additionalProperties"}
_OTHER_KEYWORDS = UNENFORCED_KEYWORDS | {"oneOf", "allOf", "prefixItems", "patternProperties"}


Notation = Literal["json", "python"] | Pairs  # Pairs stands for the `quoted` notation, and has its quote


class NotWalked(GrammarError):
    """A schema that only llguidance can enforce, and so only as JSON."""


class ValueGrammar:
    """For the values of one tool. `root` is the schema of its parameters."""

    def __init__(self, grammar: lark.Grammar, markup: Markup, root: Schema, notation: Notation) -> None:
        self._grammar = grammar
        self._markup = markup
        self._root = root
        self._quoted = notation if isinstance(notation, Pairs) else None
        self._python = notation == "python"
        # By the schema's id(). The schema is held beside its rule, so that no other object can get that id.
        self._rules: dict[int, tuple[Any, Nonterminal]] = {}
        self._anything: Schema = {}
        self._visits = 0

    def options(self, schema: Any, depth: int = 0) -> list[Schema]:
        """The plain schemas of which a value must fit one."""
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise GrammarError("the schema has too many alternatives.")
        if isinstance(schema, bool):
            return [self._anything] if schema else []
        if not isinstance(schema, dict) or depth > _MAX_REFERENCES:
            raise NotWalked("a schema is not an object, or a $ref leads nowhere.")
        if keywords := sorted(_OTHER_KEYWORDS & schema.keys()):
            raise NotWalked(f"in this model's format, {keywords[0]} cannot be enforced here.")
        combined = [key for key in ("$ref", "anyOf") if key in schema]
        if not combined:
            _check_shape(schema)
            return [schema]
        beside = WALKED_KEYWORDS & schema.keys()
        if schema is self._root:
            beside -= {"type"}
        if len(combined) > 1 or beside:
            raise NotWalked(f"in this model's format, {combined[0]} cannot have other constraints beside it.")
        parts = [schemas.resolve(schema["$ref"], self._root)] if "$ref" in schema else schema["anyOf"]
        return [option for part in parts for option in self.options(part, depth + 1)]

    def value(self, schema: Any) -> Nonterminal:
        if id(schema) not in self._rules:
            rule = self._grammar.declare()
            self._rules[id(schema)] = (schema, rule)
            self._grammar.define(rule, self._any_option(schema))
        return self._rules[id(schema)][1]

    def of_type(self, schema: Schema, kind: str) -> list[list[Part]]:
        """Each way to write a value of one type that fits a plain schema."""
        if kind == "string":
            return self._strings(schema)
        if kind in _NUMBERS and NUMBER_KEYWORDS & schema.keys():
            kept = {key: schema[key] for key in schema if key in NUMBER_KEYWORDS | {"enum", "const"}}
            return [[self._json(kept | {"type": kind})]]
        choices = listed_values(schema)
        if choices is not None:
            return [parts for value in choices if schemas.type_of(value) == kind for parts in self._literals(value)]
        if kind in _NUMBERS:
            return [[lark.pattern(_NUMBERS[kind])]]
        if kind == "object":
            separator = "," if self._quoted else COMMA
            return [["{", self.members(schema, self.member, separator), "}"]]
        if kind == "array":
            return [["[", self._items(schema), "]"]]
        if kind == "null":
            return self._literals(None)
        return self._literals(True) + self._literals(False)

    def members(
        self, schema: Schema, member: Callable[[str | list[str], Any], Nonterminal], separator: Part
    ) -> Nonterminal:
        """An object's properties, in any order. `member` takes a key, or else the keys that another must not be."""
        required = list(dict.fromkeys(schema.get("required", [])))
        others = schema.get("additionalProperties", True)
        declared = schema.get("properties", {})
        optional = [key for key, value in declared.items() if key not in required and value is not False]
        return self._grammar.any_order(
            required=[member(key, declared.get(key, others)) for key in required],
            optional=[member(key, declared[key]) for key in optional],
            repeatable=[] if others is False else [member([*declared, *required], others)],
            separator=separator,
        )

    def bare_key(self, key: str | list[str], regex: str) -> Part:
        """A declared key, or any other that fits the regex."""
        return key if isinstance(key, str) else lark.without(lark.pattern(regex), key)

    def _any_option(self, schema: Any) -> Nonterminal:
        try:
            options = self.options(schema)
        except NotWalked:
            if self._quoted:
                raise
            return self._json(schema)
        rules = []
        for option in options:
            if not self._quoted and not self._python and option.keys().isdisjoint(WALKED_KEYWORDS):
                rules.append(self._json({}))
            elif option is not schema:  # it may lead back here
                rules.append(self.value(option))
            else:
                ways = [parts for kind in sorted(schemas.own_types(option)) for parts in self.of_type(option, kind)]
                rules += map(self._grammar.sequence, ways)
        return any_of(rules)

    def _json(self, schema: Any) -> Nonterminal:
        if '"$ref"' in json.dumps(schema):
            schema = {"$defs": {"root": rewritten(self._root, _rebase)}, "allOf": [rewritten(schema, _rebase)]}
        return self._grammar.json(for_arguments(schema))

    def _literals(self, value: Any) -> list[list[Part]]:
        """Each way to write one value."""
        if self._quoted:
            texts = [write_value(value, self._quoted)]
            if value is None:
                texts.append("None")
            return [spelled(text, self._markup) for text in texts]
        texts = [json.dumps(value, ensure_ascii=False), json.dumps(value, ensure_ascii=False, separators=(",", ":"))]
        if self._python:
            texts.append(repr(value))
        return [[text] for text in dict.fromkeys(texts)]

    def _strings(self, schema: Schema) -> list[list[Part]]:
        if self._quoted:
            quote = self._quoted.quote
            return [[*spelled(quote, self._markup), *closed_text(self._grammar, self._markup, schema, quote)]]
        kept = {key: schema[key] for key in schema if key in STRING_KEYWORDS | {"enum", "const"}}
        ways: list[list[Part]] = [[self._json(kept | {"type": "string"})]]
        if self._python:
            ways.append(["'", _single_quoted(schema), "'"])
        return ways

    def member(self, key: str | list[str], schema: Any) -> Nonterminal:
        if self._quoted:
            if isinstance(key, str) and not is_bare_key(key, barred="<,{}[]"):
                raise unwritable_key(key)
            return self._grammar.sequence([self.bare_key(key, _BARE_KEY), ":", self.value(schema)])
        keys = [key] if isinstance(key, str) else key
        written = [json.dumps(each, ensure_ascii=False) for each in keys]
        any_key = _JSON_KEY
        if self._python:
            written += map(repr, keys)
            any_key += "|" + _SINGLE_QUOTED_KEY
        head = lark.one_of(written) if isinstance(key, str) else lark.without(lark.pattern(any_key), written)
        return self._grammar.sequence([head, _COLON, self.value(schema)])

    def _items(self, schema: Schema) -> Nonterminal:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if most is not None and int(most) < least:
            raise GrammarError("an array's minItems is above its maxItems.")
        if least == 0 and (most == 0 or schema.get("items") is False):
            return self._grammar.sequence([])
        item = self.value(schema.get("items", True))
        parts = [item]
        if most != 1:
            later = self._grammar.sequence(["," if self._quoted else COMMA, item])
            parts.append(lark.repeated(later, max(least - 1, 0), None if most is None else int(most) - 1))
        items = self._grammar.sequence(parts)
        return items if least else lark.optional(items)


def is_bare_key(key: str, barred: str) -> bool:
    """Whether the key can be written without quotes, in a format that ends a key at any character of `barred`."""
    return bool(key) and key == key.strip() and set(key).isdisjoint(barred)


def unwritable_key(key: str) -> GrammarError:
    return GrammarError(f"this model's format cannot write the key {key!r}.")


def any_of(rules: list[Nonterminal]) -> Nonterminal:
    if not rules:
        raise GrammarError("a property allows no value.")
    return lark.either(rules)


def _check_shape(schema: Schema) -> None:
    """llguidance names the fault in a schema that is not valid."""
    kinds = schema.get("type", [])
    required = schema.get("required", [])
    is_valid = (
        all(kind in schemas.TYPES for kind in (kinds if isinstance(kinds, list) else [kinds]))
        and isinstance(schema.get("enum", []), list)
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("items", {}), dict | bool)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
    )
    if not is_valid:
        raise NotWalked("its type, enum, properties, items or required is not valid.")


def _single_quoted(schema: Schema) -> Terminal:
    """The inside of a Python string. One that has to fit a pattern has no escapes, since those would count as text."""
    if schema.keys().isdisjoint(("pattern", "format", "enum", "const")):
        return lark.pattern(_PYTHON_CHARACTER + lark.counts(schema.get("minLength", 0), schema.get("maxLength")))
    return lark.intersection([lark.pattern(r"[^'\\\n\r]*"), *text_limits(schema)])


def _rebase(schema: Schema) -> Schema:
    """Changes a reference so that it holds once the whole schema lies at #/$defs/root."""
    moved = {key: value for key, value in schema.items() if key != "$id"}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
