"""The grammar of one tool's arguments, in each notation. Whatever it allows parses to JSON that fits the schema."""

from typing import Any

from banyan.chat import schemas
from banyan.chat.arguments import PYTHON_KEY
from banyan.chat.element_grammar import ElementGrammar
from banyan.chat.formats import Pairs
from banyan.chat.markup import Markup
from banyan.chat.text_grammar import closed_text, spelled, text_limits
from banyan.chat.value_grammar import (
    COMMA,
    WALKED_KEYWORDS,
    Notation,
    NotWalked,
    ValueGrammar,
    any_of,
    is_bare_key,
    unwritable_key,
)
from banyan.grammar import lark
from banyan.grammar.compiler import GrammarError
from banyan.grammar.keywords import Schema
from banyan.grammar.lark import Nonterminal, Part

_TAGGED_KEY = r'[^\s<>"](?:[^\n<>"]*[^\s<>"])?'
_PYTHON_WORDS: dict[Part, str] = {"true": "True", "false": "False", "null": "None"}
# Raw text that starts so would be read as a list or an object, where the schema allows one.
_CONTAINER_STARTS = {"array": r"""[\[(][\s\]"'\[{(\d.+\-tfnTFN)]""", "object": r"""\{[\s}"']"""}


def arguments_grammar(grammar: lark.Grammar, markup: Markup, pairs: Pairs | None, parameters: Schema) -> Nonterminal:
    if pairs is None:
        return ValueGrammar(grammar, markup, parameters, "json").value(parameters)
    if pairs.values == "elements":
        return ElementGrammar(grammar, markup, pairs, parameters).arguments()
    return _PairsGrammar(grammar, markup, pairs, parameters).arguments()


def _notation(pairs: Pairs) -> Notation:
    if pairs.values == "quoted":
        return pairs
    return "python" if pairs.values == "python" or pairs.python_containers else "json"


class _PairsGrammar:
    def __init__(self, grammar: lark.Grammar, markup: Markup, pairs: Pairs, parameters: Schema) -> None:
        self._grammar = grammar
        self._markup = markup
        self._pairs = pairs
        self._parameters = parameters
        self._values = ValueGrammar(grammar, markup, parameters, _notation(pairs))

    def arguments(self) -> Nonterminal:
        options = self._values.options(self._parameters)
        if not options or any("enum" in option or "const" in option for option in options):
            raise GrammarError("in this model's format, the parameters must be an object schema.")
        return any_of([self._members(option) for option in options])

    def _members(self, schema: Schema) -> Nonterminal:
        pairs = self._pairs
        if pairs.values == "quoted":
            return self._values.members(schema, self._values.member, pairs.separator)
        if pairs.values == "python":
            return self._values.members(schema, self._keyword_argument, COMMA)
        members = self._values.members(schema, self._tagged, self._grammar.sequence(self._spelled(pairs.separator)))
        if schema.get("required") or not pairs.value_end.endswith("\n"):
            return members
        return lark.either([members, self._grammar.sequence(["\n"])])  # a template may leave an empty line

    def _spelled(self, literal: str) -> list[Part]:
        return spelled(literal, self._markup)

    def _keyword_argument(self, key: str | list[str], schema: Any) -> Nonterminal:
        if isinstance(key, str) and not PYTHON_KEY.fullmatch(key):
            raise unwritable_key(key)
        head = [self._values.bare_key(key, PYTHON_KEY.pattern), self._pairs.key_end]
        if self._pairs.escapes or "string" not in schemas.types(schema, self._parameters):
            return self._grammar.sequence([*head, self._values.value(schema)])
        ways: list[list[Part]] = []
        for option in self._values.options(schema):
            for kind in sorted(schemas.own_types(option)):
                ways += self._unescaped_strings(option) if kind == "string" else self._values.of_type(option, kind)
        return self._grammar.sequence([*head, any_of([self._grammar.sequence(parts) for parts in ways])])

    def _unescaped_strings(self, schema: Schema) -> list[list[Part]]:
        """A quote within such a string is never followed by what could follow its closing quote."""
        ways: list[list[Part]] = []
        for quote in "'\"":
            is_counted = "minLength" in schema or "maxLength" in schema
            limit = lark.pattern(f"[^{quote}]*") if is_counted else lark.unlike(f"(?s:.*){quote}[,)](?s:.*)")
            limits = text_limits(schema) or [lark.ANY_TEXT]
            ways.append([quote, lark.intersection([*limits, limit]), quote])
        return ways

    def _tagged(self, key: str | list[str], schema: Any) -> Nonterminal:
        pairs = self._pairs
        if isinstance(key, str) and not is_bare_key(key, barred='<>"\n'):
            raise unwritable_key(key)
        head = [*self._spelled(pairs.key_start), self._values.bare_key(key, _TAGGED_KEY)]
        texts, others = self._tagged_values(schema)
        rules = []
        for key_end, ways in (pairs.key_end, texts), (pairs.json_key_end or pairs.key_end, others):
            if ways:
                value = lark.either([self._grammar.sequence(parts) for parts in ways])
                rules.append(self._grammar.sequence([*head, *self._spelled(key_end), value]))
        return any_of(rules)

    def _tagged_values(self, schema: Any) -> tuple[list[list[Part]], list[list[Part]]]:
        """The ways to write the value and its end tag: as raw text, and as anything else."""
        pairs = self._pairs
        end = self._spelled(pairs.value_end)
        allowed = schemas.types(schema, self._parameters)
        if pairs.json_key_end == pairs.key_end:
            return [], [[self._values.value(schema), *end]]
        try:
            options = self._values.options(schema)
        except NotWalked:
            if "string" in allowed:
                raise
            return [], [[self._values.value(schema), *end]]

        # llguidance's lexer never goes back, so raw text and a container must part within two characters.
        allows_all = any(option.keys().isdisjoint(WALKED_KEYWORDS) for option in options)
        is_ambiguous = not pairs.json_key_end and not allows_all
        barred_starts = [start for kind, start in _CONTAINER_STARTS.items() if is_ambiguous and kind in allowed]
        texts: list[list[Part]] = []
        others: list[list[Part]] = []
        for option in options:
            for kind in sorted(schemas.own_types(option)):
                if kind == "string":
                    texts += self._raw_texts(option, barred_starts)
                elif pairs.json_key_end or not allows_all:
                    ways = self._values.of_type(option, kind)
                    ways += [[_PYTHON_WORDS[parts[0]]] for parts in ways if parts[0] in _PYTHON_WORDS]
                    others += [[*parts, *end] for parts in ways]
        return texts, others

    def _raw_texts(self, schema: Schema, barred_starts: list[str]) -> list[list[Part]]:
        value_end = self._pairs.value_end
        opener, closer = self._pairs.guard
        if not opener:
            return [closed_text(self._grammar, self._markup, schema, value_end, barred_starts)]
        plain = closed_text(self._grammar, self._markup, schema, value_end, [*barred_starts, lark.escape(opener)])
        guarded = closed_text(self._grammar, self._markup, schema, closer, barred_starts)
        return [plain, [*self._spelled(opener), *guarded, *self._spelled(value_end)]]
