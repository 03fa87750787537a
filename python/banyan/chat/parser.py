"""Turns a model's output into events, a piece at a time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from banyan.chat.calls import CallReader
from banyan.chat.emitter import Emitter
from banyan.chat.events import Event
from banyan.chat.formats import CallFormat, Frame, ReasoningFormat
from banyan.chat.markup import Markup
from banyan.chat.scanner import CutOff, Reading, Scanner

# Where the prompt leaves the model: at the start of its turn, in its reasoning, just after it, or within its answer.
Place = Literal["turn", "reasoning", "answer", "text"]

_NEWLINES = re.compile(r"[\r\n]{0,256}")


@dataclass(frozen=True)
class Syntax:
    """What one reply may hold. The default is plain text."""

    markup: Markup = Markup((), {})
    calls: CallFormat | None = None
    tools: Mapping[str, Any] = field(default_factory=dict)  # each tool's parameters, by its name
    earlier_calls: int = 0
    reasoning: ReasoningFormat | None = None
    frame: Frame = Frame()
    start: Place = "turn"
    separate_reasoning: bool = True  # otherwise it stays in the text, with its markup
    constrained: bool = False  # a constraint waits for the reasoning's closer, so a call cannot end the reasoning
    structured: bool = False  # a constraint shapes the answer, so nothing within it is markup

    @classmethod
    def of(cls, calls: CallFormat | None, reasoning: ReasoningFormat | None, tokens: Mapping[str, int]) -> "Syntax":
        """`tokens` are the tokenizer's added tokens, by their text."""
        frame = next((form.frame for form in (calls, reasoning) if form and form.frame.start), Frame())
        literals = [*frame.literals, *(calls.literals if calls else ())]
        literals += [reasoning.opener, reasoning.closer] if reasoning else []
        return cls(Markup(literals, tokens), calls, reasoning=reasoning, frame=frame)


class Parser:
    """The parser of one choice. Every split of an output gives the same blocks."""

    def __init__(self, syntax: Syntax | None = None) -> None:
        self._syntax = syntax = syntax or Syntax()
        self.in_reasoning = syntax.start == "reasoning"  # whether the text fed so far ends inside reasoning
        self._scanner, self._emitter = Scanner(syntax.markup), Emitter()
        self._calls = syntax.calls and CallReader(
            syntax.calls, syntax.tools, syntax.earlier_calls, self._scanner, self._emitter
        )
        self._openers = self._calls.openers if self._calls else ()
        self._frame = syntax.frame.literals
        if syntax.start == "turn":
            self._scanner.add(syntax.markup.spell(syntax.frame.start))
        self._reading = self._reply()

    def feed(self, text: str, markers: list[int] | None = None) -> list[Event]:
        """The events that `text` settles. `markers` is Output.markers."""
        self._scanner.add(self._syntax.markup.mark(text, markers) if markers else text)
        next(self._reading)
        return self._emitter.take()

    def finish(self) -> list[Event]:
        """The remaining events, once the output has ended for any reason."""
        self._scanner.ended = True
        with suppress(CutOff):
            next(self._reading, None)
        self._emitter.finish()
        return self._emitter.take()

    def _reply(self) -> Reading[None]:
        """Ends only with the output, by CutOff."""
        syntax, scanner = self._syntax, self._scanner
        if syntax.start == "text":
            yield from self._text()
        elif syntax.reasoning and syntax.start == "reasoning":
            yield from self._reasoning(syntax.reasoning)
        may_reason = syntax.start == "turn" or bool(self._frame)
        while True:
            if may_reason and syntax.reasoning and (yield from self._is_next(syntax.reasoning.opener)):
                yield from self._reasoning(syntax.reasoning)
            elif syntax.structured and not (yield from self._markup_is_next()):
                yield from scanner.before((), self._emitter.verbatim)
            else:
                yield from self._text()
            may_reason = bool(self._frame)

    def _is_next(self, literal: str) -> Reading[int]:
        """As Scanner.ahead, for markup whose start is text if the output ends there."""
        try:
            return (yield from self._scanner.ahead(literal))
        except CutOff:
            return 0

    def _markup_is_next(self) -> Reading[bool]:
        for literal in self._openers + self._frame:
            if (yield from self._is_next(literal)):
                return True
        return False

    def _reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        syntax, scanner, emitter = self._syntax, self._scanner, self._emitter
        stops = (reasoning.closer, *(() if syntax.constrained else self._openers))
        opener = scanner.take((yield from self._is_next(reasoning.opener)))
        self.in_reasoning = True
        if not syntax.separate_reasoning:
            emitter.prose(opener)
            if (yield from scanner.before(stops, emitter.prose)) == reasoning.closer:
                emitter.prose(scanner.drop(reasoning.closer))
            self.in_reasoning = False
            return
        emitter.end()
        yield from scanner.skip_space()
        if (yield from scanner.before(stops, lambda text: emitter.prose(text, "reasoning"))) == reasoning.closer:
            scanner.drop(reasoning.closer)
        self.in_reasoning = False
        emitter.end()
        scanner.take((yield from scanner.span(_NEWLINES)))

    def _text(self) -> Reading[None]:
        """Text, and the markup or calls that end it."""
        syntax, scanner, emitter, calls = self._syntax, self._scanner, self._emitter, self._calls
        bare = ("{" if syntax.calls.envelope else "[") if syntax.calls and syntax.calls.bare else ""
        stops = (*self._openers, *self._frame, bare)
        found = yield from scanner.before(stops, emitter.prose if calls else emitter.verbatim)
        if found in self._frame:
            scanner.drop(found)
            if found in syntax.frame.others:
                emitter.end()
        elif calls and (found != bare or (yield from calls.bare_call_is_next())):
            yield from calls.group("" if found == bare else found)
            if emitter.kind is None:
                yield from scanner.skip_space()
        else:
            emitter.prose(scanner.drop(found))
