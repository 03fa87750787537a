"""The grammar of a whole reply: reasoning, then prose, tool calls or a structured answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from banyan.chat.argument_grammar import PairsGrammar, spelled
from banyan.chat.formats import CallFormat, Frame, ReasoningFormat
from banyan.chat.markup import Markup
from banyan.chat.parser import Place
from banyan.grammar import lark
from banyan.grammar.compiler import GrammarError, combine, for_llguidance
from banyan.grammar.lark import Part, Rule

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
    start: Place | Literal["closed"] = "answer"  # "closed": once the scheduler has seen the reasoning's closer


def reply_grammar(rules: ReplyRules, markup: Markup) -> str:
    return _Builder(rules, markup).build()


class _Builder:
    def __init__(self, rules: ReplyRules, markup: Markup) -> None:
        self._rules, self._markup, self._grammar = rules, markup, lark.Grammar()

    def build(self) -> str:
        rules, grammar = self._rules, self._grammar
        openings = self._openings()
        if rules.answer is not None and not rules.tools and openings == [[]] and not rules.frame.answer:
            return rules.answer
        options = []
        for opening in openings:
            answer = opening + self._spelled("" if rules.start == "text" else rules.frame.answer)
            if not rules.required:
                options.append(grammar.sequence([*answer, self._prose() if rules.answer is None else Rule("@answer")]))
            if rules.calls and rules.tools:
                has_prose = not rules.required and rules.answer is None and not rules.frame.answer
                options.append(self._calls(rules.calls, rules.tools, [*opening, self._prose() if has_prose else ""]))
        source = grammar.source(lark.either(options))
        return source if rules.answer is None or rules.required else combine(source, answer=rules.answer)

    def _spelled(self, literal: str) -> list[Part]:
        return spelled(literal, self._markup)

    def _openings(self) -> list[list[Part]]:
        """Each way in which the output can come to its answer."""
        reasoning, frame, start = self._rules.reasoning, self._rules.frame, self._rules.start
        if reasoning is None or start in ("answer", "text"):
            return [[]]
        gap: list[Part] = self._spelled(frame.start) if frame.start else [lark.pattern("\\n{0,2}")]
        rest = [lark.text_without([lark.escape(reasoning.closer)]), *self._spelled(reasoning.closer), *gap]
        if start == "turn":
            lead = "" if frame.start else lark.pattern("\\n?")
            return [[], [lead, *self._spelled(reasoning.opener), *rest]]
        return [rest if start == "reasoning" else gap]

    def _prose(self) -> Part:
        """Text in which the parser finds no markup."""
        rules, calls = self._rules, self._rules.calls
        literals = list(rules.frame.literals)
        literals += [calls.opener.strip(), *calls.other_openers] if calls else []
        literals += [rules.reasoning.opener.strip()] if rules.reasoning and rules.start == "turn" else []
        barred = [lark.escape(literal) for literal in literals if literal]
        if calls and calls.bare:
            name = "(?:" + "|".join(map(lark.escape, rules.offered)) + ")"
            if calls.envelope:
                head = ['"name"', ":", '"', name, '"', ",", '"(?:arguments|parameters)"']
                barred.append(_SPACE.join(head))
            else:
                barred.append(_SPACE.join([r"\[", name, r"\("]))
        return lark.text_without(barred)

    def _calls(self, calls: CallFormat, tools: Mapping[str, dict[str, Any]], before: list[Part]) -> Rule:
        grammar = self._grammar
        # Beside a structured answer, only its opener can show that a call is one.
        bare = calls.bare and (self._rules.answer is None or self._rules.required)
        opener = self._spelled(("" if bare else calls.opener) + "[" * calls.bracketed)
        closer = self._spelled("]" * calls.bracketed + ("" if bare else calls.closer))
        ends = {name: self._arguments(calls, name, schema) for name, schema in tools.items()}

        def call(prefix: list[Part]) -> Rule:
            options = (grammar.sequence([*prefix, *self._head(calls, name), end]) for name, end in ends.items())
            return grammar.sequence([lark.either(options)])

        # Prose ends at the opener. Without one, it ends only at a call's head, so each head must carry it.
        first = [call(before + opener)] if bare else [*before, *opener, call([])]
        if calls.separator is None or not self._rules.parallel:
            return grammar.sequence([*first, *closer])
        if calls.grouped:
            return grammar.sequence([*first, lark.repeated(grammar.sequence([calls.separator, call([])])), *closer])
        group = grammar.sequence([calls.separator, *opener, call([]), *closer])
        return grammar.sequence([*first, *closer, lark.repeated(group)])

    def _head(self, calls: CallFormat, name: str) -> list[Part]:
        if calls.envelope:
            return [f'{{"name": "{name}", "{calls.envelope}": ']
        number = lark.pattern(r":\d{1,6}") if calls.ids == "numbered" else ""
        return [*self._spelled(calls.call_start), name, number, *self._spelled(calls.name_end)]

    def _arguments(self, calls: CallFormat, name: str, schema: dict[str, Any]) -> Rule:
        """The arguments and the rest of the call."""
        if schema.get("type", "object") != "object":
            raise GrammarError("the parameters must be an object schema.")
        schema = schema | {"type": "object"}
        if calls.pairs is None:
            arguments = self._grammar.json(for_llguidance(schema, None))
        else:
            end = calls.call_end or calls.closer
            try:
                arguments = PairsGrammar(self._grammar, self._markup, calls.pairs, end, schema).arguments()
            except (TypeError, ValueError, AttributeError, RecursionError) as error:
                raise GrammarError(f"it is not a valid JSON schema ({error}).") from error
        return self._grammar.sequence([arguments, *self._spelled("}" if calls.envelope else calls.call_end)])
