"""The grammar of arguments that are XML elements, as chat/elements.py reads them."""

import re
from typing import Any

from banyan.chat import schemas
from banyan.chat.formats import KEY_HOLE, Pairs
from banyan.chat.markup import Markup
from banyan.chat.text_grammar import closed_text, spelled
from banyan.chat.value_grammar import ValueGrammar, any_of, unwritable_key
from banyan.grammar import lark
from banyan.grammar.keywords import Schema
from banyan.grammar.lark import Nonterminal, Part

_KEY = r"[\w.:-]+"


class ElementGrammar:
    def __init__(self, grammar: lark.Grammar, markup: Markup, pairs: Pairs, parameters: Schema) -> None:
        self._grammar = grammar
        self._markup = markup
        self._pairs = pairs
        self._parameters = parameters
        self._values = ValueGrammar(grammar, markup, parameters, "json")
        self._containers: dict[tuple[int, str], Nonterminal] = {}  # by the identity of a schema within the parameters

    def arguments(self) -> Nonterminal:
        return any_of([self._container(option, "object") for option in self._values.options(self._parameters)])

    def _container(self, schema: Schema, kind: str) -> Nonterminal:
        if (id(schema), kind) not in self._containers:
            rule = self._grammar.declare()  # before its body, which may refer to it
            self._containers[id(schema), kind] = rule
            if kind == "object":
                body = self._values.members(schema, self._element, "")
            else:
                item = self._element(self._pairs.item, schema.get("items", True))
                body = lark.repeated(item, schema.get("minItems", 0), schema.get("maxItems"))
            self._grammar.define(rule, body)
        return self._containers[id(schema), kind]

    def _element(self, key: str | list[str], schema: Any) -> Nonterminal:
        pairs = self._pairs
        if isinstance(key, str) and not re.fullmatch(_KEY, key):
            raise unwritable_key(key)
        name = self._values.bare_key(key, _KEY)
        start = [*spelled(pairs.key_start, self._markup), name, *spelled(pairs.key_end, self._markup)]
        end = pairs.value_end
        rest: list[Part] = []
        if isinstance(key, str):
            end = end.replace(KEY_HOLE, key)
        else:
            end, _, after_key = end.partition(KEY_HOLE)
            rest = [name, *spelled(after_key, self._markup)]

        allowed = schemas.types(schema, self._parameters)
        barred_starts = [] if allowed.isdisjoint(("array", "object")) else [r"\s*" + lark.escape(pairs.key_start)]
        ways: list[list[Part]] = []
        for option in self._values.options(schema):
            for kind in sorted(schemas.own_types(option)):
                if kind == "string":
                    ways.append(closed_text(self._grammar, self._markup, option, end, barred_starts))
                elif kind in ("array", "object") and pairs.item:
                    ways.append([self._container(option, kind), *spelled(end, self._markup)])
                else:
                    ways += [[*parts, *spelled(end, self._markup)] for parts in self._values.of_type(option, kind)]
        value_and_end = any_of([self._grammar.sequence([*parts, *rest]) for parts in ways])
        return self._grammar.sequence([*start, value_and_end])
