"""The parser of tool calls and reasoning. It turns a model's output into events, a piece at a time.

It is a recursive-descent parser written as generators, each of which yields when it needs more text (scanner.py).
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from banyan.chat.calls import CallReader, CallRules
from banyan.chat.emitter import Emitter
from banyan.chat.events import Event
from banyan.chat.formats import CallFormat, Frame, ReasoningFormat, lead
from banyan.chat.harmony import read_header
from banyan.chat.markup import NO_MARKUP, Markup, words
from banyan.chat.reasoning_calls import CallsInReasoning
from banyan.chat.scanner import CutOff, Reading, Scanner, Sink

# Where the prompt leaves the model: at the start of its turn, in its reasoning, just after it, or within its answer.
ParserState = Literal["turn", "reasoning", "answer", "text"]

# For a model that may reason without its opener: how many characters wait for a closer before they count as text.
# The wait delays a stream's first text, so it is short unless the model was asked to think.
_WAIT_FOR_CLOSER = {True: 1024, False: 24}
_NEWLINES = re.compile(r"[\r\n]{0,256}")


@dataclass(frozen=True)
class Syntax:
    """What one reply may hold. The default is plain text."""

    markup: Markup = NO_MARKUP
    calls: CallRules | None = None
    reasoning: ReasoningFormat | None = None
    frame: Frame = Frame()
    start: ParserState = "turn"
    thinks: bool = True
    separate_reasoning: bool = True  # otherwise it stays in the text, with its markup
    structured: bool = False  # a constraint shapes the answer, so nothing within it is markup

    @classmethod
    def of(
        cls, calls: CallFormat | None, reasoning: ReasoningFormat | None, frame: Frame, tokens: Mapping[str, int]
    ) -> "Syntax":
        """`frame` serves where neither format has its own. `tokens` are the tokenizer's added tokens, by their text."""
        if calls and calls.frame.literals:
            frame = calls.frame
        elif reasoning and reasoning.frame.literals:
            frame = reasoning.frame
        literals = list(frame.literals)
        if calls:
            literals += calls.literals
        if reasoning:
            literals += [reasoning.opener, reasoning.closer]
        return cls(Markup(literals, tokens), CallRules(calls) if calls else None, reasoning, frame)


class ReplyParser:
    """The parser of one choice. Every split of an output gives the same blocks."""

    def __init__(self, syntax: Syntax | None = None) -> None:
        syntax = syntax or Syntax()
        self._syntax = syntax
        self.in_reasoning = syntax.start == "reasoning"  # whether the text fed so far ends inside reasoning
        self._scanner = Scanner(syntax.markup)
        self._emitter = Emitter()
        self._calls = CallReader(syntax.calls, self._scanner, self._emitter) if syntax.calls else None
        self._opener = self._calls.opener if self._calls else ""
        self._bare_lead = self._calls.bare_lead if self._calls else ""

        frame = syntax.frame
        self._message_starts = tuple(filter(None, (self._scanner.first_word(frame.start), *frame.header_tags[:1])))
        self._ends = frame.ends
        if syntax.reasoning and syntax.reasoning.loses_opener and syntax.separate_reasoning:
            self._ends += (syntax.reasoning.closer,)
        self._markup = tuple(filter(None, (self._opener, *self._message_starts, *self._ends)))
        self._reading = self._reply()

    def feed(self, text: str, markers: list[int] | None = None) -> list[Event]:
        """The events that `text` settles. `markers` is Output.markers."""
        self._scanner.add(self._syntax.markup.mark(text, markers) if markers else text)
        next(self._reading)
        return self._emitter.take()

    def finish(self, at_limit: bool = False) -> list[Event]:
        """The remaining events. `at_limit` says that the model did not end the output itself."""
        self._scanner.ended = True
        self._scanner.at_limit = at_limit
        with suppress(CutOff):
            next(self._reading, None)
        self._emitter.finish()
        return self._emitter.take()

    def _reply(self) -> Reading[None]:
        """Ends only with the output, by CutOff."""
        start = self._syntax.start
        reasoning = self._syntax.reasoning
        if reasoning and start == "reasoning":
            opener = yield from self._take_if_next(reasoning.opener)  # the model may repeat the prompt's
            yield from self._reasoning(reasoning, opener)
        if start != "text":
            reopens = start == "answer" and reasoning is not None and reasoning.loses_opener
            yield from self._message(may_reason=start == "turn" or reopens)
        while True:
            yield from self._text()

    def _take_if_next(self, literal: str) -> Reading[str]:
        """The literal as the model wrote it, if it comes next."""
        end = yield from self._scanner.is_next(literal)
        return self._scanner.take(end)

    def _message(self, may_reason: bool) -> Reading[None]:
        """Reads what only the start of a message can be: a header, reasoning, or a structured answer."""
        syntax = self._syntax
        if syntax.frame.header_tags:
            is_answer = yield from self._harmony_message()
        else:
            if may_reason and syntax.reasoning:
                yield from self._reasoning_if_next(syntax.reasoning)
            is_answer = not (yield from self._call_message())
            if is_answer and (yield from self._take_if_next(syntax.frame.answer)) and syntax.frame.answer[-1].isspace():
                yield from self._scanner.skip_space()
        if syntax.structured and is_answer and not (yield from self._markup_is_next()):
            yield from self._scanner.read_until((), self._emitter.verbatim)

    def _harmony_message(self) -> Reading[bool]:
        """Returns whether the message's body is still to be read, as text."""
        syntax = self._syntax
        header = yield from read_header(self._scanner, syntax.frame)
        if header is None:
            return True
        if self._calls and syntax.calls and (header.is_function or header.recipient in syntax.calls.tools):
            yield from self._calls.message(header.recipient)
            return False
        if header.is_reasoning and syntax.reasoning and not header.is_function:
            yield from self._reasoning(syntax.reasoning, header.text)
            return False
        if header.is_function or header.is_reasoning:  # a part that was not asked to be parsed
            self._emitter.verbatim(header.text)
        return True

    def _call_message(self) -> Reading[bool]:
        """Reads a message that is addressed to a tool, if one comes next."""
        calls = self._calls
        if calls is None or not self._syntax.frame.start:
            return False
        if self._opener and (yield from calls.header_is_next()):
            yield from calls.group(has_opener=True)
        elif not self._opener and (yield from calls.bare_call_is_next()):
            yield from calls.group(has_opener=False)
        else:
            return False
        return True

    def _markup_is_next(self) -> Reading[bool]:
        for literal in self._markup:
            if (yield from self._scanner.is_next(literal)):
                return True
        return False

    def _reasoning_if_next(self, reasoning: ReasoningFormat) -> Reading[None]:
        opener = yield from self._take_if_next(reasoning.opener)
        if opener:
            yield from self._reasoning(reasoning, opener)
        elif reasoning.loses_opener and not self._syntax.structured:
            wait = _WAIT_FOR_CLOSER[self._syntax.thinks]
            _, found = yield from self._scanner.find((reasoning.closer, self._opener), wait)
            if found == reasoning.closer:
                rest_of_opener = yield from self._take_if_next(" ".join(words(reasoning.opener)[1:]))
                yield from self._reasoning(reasoning, rest_of_opener)

    def _reasoning(self, reasoning: ReasoningFormat, opener: str) -> Reading[None]:
        """Reads from after the opener to the end of the closer."""
        scanner = self._scanner
        emitter = self._emitter
        self.in_reasoning = True
        if reasoning.stays_in_text:
            opener = opener or reasoning.opener
        if reasoning.stays_in_text or not self._syntax.separate_reasoning:
            emitter.prose(opener)
            closer = yield from self._reasoning_text(reasoning, emitter.prose)
            emitter.prose(closer)
            self.in_reasoning = False
            return
        emitter.end()
        yield from scanner.skip_space()
        yield from self._reasoning_text(reasoning, partial(emitter.prose, kind="reasoning"))
        self.in_reasoning = False
        emitter.end()
        newlines = yield from scanner.span(_NEWLINES)
        scanner.take(newlines)

    def _reasoning_text(self, reasoning: ReasoningFormat, sink: Sink) -> Reading[str]:
        """Passes the reasoning to `sink`, and returns its closer. Calls count only if nothing follows them but that."""
        scanner = self._scanner
        rules = self._syntax.calls
        closer = lead(reasoning.closer)
        # A grammar binds only after the closer, so under one a call cannot end the reasoning.
        if rules is None or rules.constrained or not self._opener or self._message_starts:
            is_constrained = self._syntax.structured or (rules is not None and rules.constrained)
            stops = (closer,) if is_constrained else (closer, *self._message_starts)
            found = yield from scanner.read_until(stops, sink)
            return scanner.drop(found) if found == closer else ""

        held_calls = CallsInReasoning(rules, scanner.markup, sink)
        written_closer = ""
        with suppress(CutOff):
            while (yield from scanner.read_until((closer, self._opener), held_calls.add, spelled=True)) != closer:
                scanner.drop(self._opener)
                held_calls.begin(scanner.markup.spell(self._opener))
            written_closer = scanner.drop(closer)
        calls = held_calls.take_calls()
        if calls and (yield from self._is_at_end()):
            scanner.put_back(calls)
        elif calls:
            sink(scanner.markup.plain(calls))
        return written_closer

    def _is_at_end(self) -> Reading[bool]:
        """Whether the model ends its output here, but for whitespace."""
        try:
            yield from self._scanner.next_character()
        except CutOff:
            return not self._scanner.at_limit
        return False

    def _text(self) -> Reading[None]:
        """Text, and the markup or calls that end it."""
        scanner = self._scanner
        emitter = self._emitter
        sink = emitter.prose if self._calls else emitter.verbatim
        found = yield from scanner.read_until((*self._markup, self._bare_lead), sink)
        if found in self._message_starts:
            emitter.end()
            yield from self._skip_message_start(found)
            yield from self._message(may_reason=True)
        elif self._calls and (yield from self._begins_calls(self._calls, found)):
            yield from self._calls.group(has_opener=found == self._opener)
            if emitter.kind is None:
                yield from scanner.skip_space()
        elif found in self._ends:
            scanner.drop(found)
            emitter.end()
        else:
            emitter.prose(scanner.drop(found))

    def _skip_message_start(self, found: str) -> Reading[None]:
        frame = self._syntax.frame
        if found in frame.header_tags:  # it is read with the rest of its header
            return
        if not (yield from self._scanner.accept(frame.start)):
            self._scanner.drop(found)

    def _begins_calls(self, calls: CallReader, found: str) -> Reading[bool]:
        if found == self._opener:
            return True
        return found == self._bare_lead and (yield from calls.bare_call_is_next())
