"""The grammar of a whole reply: reasoning, then prose, tool calls or a structured answer.

A call's name comes before its arguments, even where the template sorts them the other way.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from banyan.chat.argument_grammar import arguments_grammar
from banyan.chat.formats import NAME_HOLE, NUMBER_HOLE, CallFormat, Frame, ReasoningFormat, lead
from banyan.chat.markup import Markup, words
from banyan.chat.parser import ParserState
from banyan.chat.text_grammar import spelled
from banyan.grammar import lark
from banyan.grammar.compiler import GrammarError, combine
from banyan.grammar.lark import Nonterminal, Part

_SPACE = "[ \\t\\r\\n]*"


@dataclass(frozen=True)
class ReplyRules:
    calls: CallFormat | None = None
    tools: Mapping[str, dict[str, Any]] | None = None  # the schema of each tool that may be called
    offered: tuple[str, ...] = ()  # every tool that the model is told of
    required: bool = False
    parallel: bool = True
    answer: str | None = None  # the grammar of the answer; None is prose
    reasoning: ReasoningFormat | None = None
    frame: Frame = Frame()
    start: ParserState | Literal["closed"] = "answer"  # "closed": once the scheduler has seen the reasoning's closer


def reply_grammar(rules: ReplyRules, markup: Markup) -> str:
    return _ReplyGrammar(rules, markup).build()


class _ReplyGrammar:
    def __init__(self, rules: ReplyRules, markup: Markup) -> None:
        self._rules = rules
        self._markup = markup
        self._grammar = lark.Grammar()

    def build(self) -> str:
        rules = self._rules
        grammar = self._grammar
        openings = self._openings()
        if rules.answer is not None and not rules.tools and openings == [[]] and not rules.frame.answer:
            return rules.answer
        options = []
        for opening in openings:
            if not rules.required:
                answer_start = self._spelled("" if rules.start == "text" else rules.frame.answer)
                answer = self._prose() if rules.answer is None else Nonterminal("@answer")
                options.append(grammar.sequence([*opening, *answer_start, answer]))
            if rules.calls and rules.tools:
                has_prose = not rules.required and rules.answer is None and not rules.frame.answer
                options.append(self._calls(rules.calls, rules.tools, [*opening, self._prose() if has_prose else ""]))
        source = grammar.source(lark.either(options))
        if rules.answer is None or rules.required:
            return source
        return combine(source, answer=rules.answer)

    def _spelled(self, literal: str) -> list[Part]:
        return spelled(literal, self._markup)

    def _openings(self) -> list[list[Part]]:
        """Each way in which the output can come to its answer."""
        reasoning = self._rules.reasoning
        frame = self._rules.frame
        start = self._rules.start
        first = self._spelled(frame.first_start) if start == "turn" else []
        if reasoning is None or start in ("answer", "text"):
            return [first]
        gap: list[Part] = self._spelled(frame.start) if frame.start else [lark.pattern("\\n{0,2}")]
        rest = [lark.text_without([lark.escape(reasoning.closer)]), *self._spelled(reasoning.closer), *gap]
        if start == "turn":
            line_end = "" if frame.start else lark.pattern("\\n?")
            return [first, [*first, line_end, *self._spelled(reasoning.opener), *rest]]
        return [rest if start == "reasoning" else gap]

    def _prose(self) -> Part:
        """Text in which the parser finds no markup."""
        rules = self._rules
        calls = self._rules.calls
        literals = [*words(rules.frame.start)[:1], *rules.frame.ends, *rules.frame.header_tags[:1]]
        if calls:
            literals.append(lead(calls.opener))
        if rules.reasoning and rules.start == "turn":
            literals.append(rules.reasoning.opener.strip())
        barred = [lark.escape(literal) for literal in literals if literal]
        if calls and calls.bare and not rules.frame.start:
            barred.append(_bare_call_start(calls, rules.offered))
        return lark.text_without(barred)

    def _calls(self, calls: CallFormat, tools: Mapping[str, dict[str, Any]], before: list[Part]) -> Nonterminal:
        grammar = self._grammar
        # Beside a structured answer, only its opener can show that a call is one.
        bare = calls.bare and (self._rules.answer is None or self._rules.required)
        opening = calls.header + ("" if bare else calls.opener) + calls.brackets[0]
        closing = self._spelled(calls.brackets[1] + ("" if bare else calls.closer))
        ends = {name: self._arguments(calls, name, schema) for name, schema in tools.items()}
        number = ":" + NUMBER_HOLE if calls.ids == "numbered" else ""

        def call(before: list[Part], opening: str) -> Nonterminal:
            heads = [opening + calls.call_start + NAME_HOLE + number + calls.name_end, *calls.other_heads]
            options = [
                grammar.sequence([*before, *spelled(head, self._markup, name), end])
                for name, end in ends.items()
                for head in heads
            ]
            return grammar.sequence([lark.either(options)])

        def opened_call(before: list[Part]) -> list[Part]:
            """Prose ends at the opener. Without one, it ends only at a call's head, so each head must carry it."""
            if bare or calls.other_heads or NAME_HOLE in opening:
                return [call(before, opening)]
            return [*before, *self._spelled(opening), call([], "")]

        first = opened_call([*before, lark.pattern("[ \\n]{0,2}") if calls.leading_space else ""])
        separator = self._spelled(calls.separator or "")
        # Some templates write their line end after each call, and not between two.
        last = lark.optional(grammar.sequence(separator)) if (calls.separator or "").isspace() else ""
        if calls.separator is None or not self._rules.parallel:
            return grammar.sequence([*first, *closing, last])
        if calls.grouped:
            return grammar.sequence([*first, lark.repeated(call(separator, "")), *closing])
        group = grammar.sequence([*opened_call(separator), *closing])
        return grammar.sequence([*first, *closing, lark.repeated(group), last])

    def _arguments(self, calls: CallFormat, name: str, schema: dict[str, Any]) -> Nonterminal:
        """The arguments and the rest of the call."""
        if schema.get("type", "object") != "object":
            raise GrammarError("the parameters must be an object schema.")
        try:
            arguments = arguments_grammar(self._grammar, self._markup, calls.pairs, schema | {"type": "object"})
        except (TypeError, ValueError, AttributeError, KeyError, OverflowError, RecursionError) as error:
            raise GrammarError(f"it is not a valid JSON schema ({error}).") from error
        return self._grammar.sequence([arguments, *spelled(calls.call_end, self._markup, name)])


def _bare_call_start(calls: CallFormat, names: tuple[str, ...]) -> str:
    """A regex for what the parser takes as the start of a call that has no opener."""
    name = "(?:" + "|".join(map(lark.escape, names)) + ")"
    if calls.envelope:
        arguments_key = f'"(?:{calls.envelope.arguments}|arguments|parameters)"'
        return _SPACE.join([f'"{calls.envelope.name}"', ":", '"', name, '"', ",", arguments_key])
    before = map(lark.escape, words(calls.brackets[0] + lead(calls.call_start)))
    after = map(lark.escape, words(lead(calls.name_end)))
    return _SPACE.join([*before, name, *after])
