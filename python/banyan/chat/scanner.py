"""Reads text that arrives in pieces as if it were whole.

Each read is a generator that yields until enough text has come to settle its result, so no result depends on how the
text was split. Consumed text is dropped and lookahead is bounded, which keeps the time linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from banyan.chat.formats import HOLE
from banyan.chat.markup import Markup

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields to wait for more text, and returns its result
Sink = Callable[[str], object]  # takes text as it is read

_MAX_RUN = 256
SPACE = re.compile(rf"[ \t\r\n]{{0,{_MAX_RUN}}}")
NAME = re.compile(rf"[\w.:/-]{{0,{_MAX_RUN}}}")


class CutOff(Exception):
    """The output ended where more was needed."""


class Malformed(Exception):
    """The output does not follow its format."""


class Scanner:
    """An offset counts from the first character that has not been consumed."""

    def __init__(self, markup: Markup) -> None:
        self.ended = False
        self.at_limit = False  # the output ended because it ran out of tokens, or was stopped from outside
        self.record: list[str] | None = None  # while it is a list, it collects all that is consumed, as it is spelled
        self.markup = markup
        self._text = ""
        self._position = 0

    def add(self, spelled: str) -> None:
        self._text = self._text[self._position :] + spelled
        self._position = 0

    def put_back(self, spelled: str) -> None:
        if self._text.endswith(spelled, 0, self._position):
            self._position -= len(spelled)
        else:
            self._text = spelled + self._text[self._position :]
            self._position = 0

    def take(self, count: int) -> str:
        return self.markup.plain(self.take_spelled(count))

    def take_spelled(self, count: int) -> str:
        start = self._position
        self._position += count
        spelled = self._text[start : self._position]
        if self.record is not None:
            self.record.append(spelled)
        return spelled

    def read_until(self, literals: tuple[str, ...], sink: Sink, spelled: bool = False) -> Reading[str]:
        """Passes text to `sink` up to the first of `literals`, and returns that one, unconsumed."""
        stops = self.markup.stops(literals)
        take = self.take_spelled if spelled else self.take
        while True:
            search = stops.in_finished if self.ended else stops.in_unfinished
            found = search(self._text, self._position)
            end = found.start() if found else len(self._text)
            if end > self._position:
                sink(take(end - self._position))
            if found and found.lastgroup != "partial":
                return stops.literals[found[0]]
            if self.ended:
                raise CutOff
            yield

    def find(self, tags: tuple[str, ...], within: int) -> Reading[tuple[int, str]]:
        """The offset of the first of `tags` in the next characters, and that tag, or else "". Nothing is consumed."""
        stops = self.markup.stops(tags)
        while True:
            if found := stops.in_finished(self._text, self._position, self._position + within):
                return found.start() - self._position, stops.literals[found[0]]
            if self.ended or len(self._text) >= self._position + within:
                return 0, ""
            yield

    def first_word(self, literal: str) -> str:
        return "".join(map(self.markup.plain, self.markup.words(literal)[:1]))

    def drop(self, literal: str) -> str:
        """Consumes a literal that is known to come next."""
        if len(literal) == 1:  # no marker is so short
            return self.take(1)
        return self.take(len(self.markup.spell(literal)))

    def span(self, pattern: re.Pattern[str], at: int = 0) -> Reading[int]:
        """The offset after a run of `pattern` at offset `at`. Nothing is consumed, and a character follows the run."""
        while True:
            run = pattern.match(self._text, self._position + at)
            if run and run.end() < len(self._text):
                return run.end() - self._position
            yield from self._more()

    def peek(self, start: int, end: int) -> str:
        return self._text[self._position + start : self._position + end]

    def next_character(self, at: int = 0) -> Reading[str]:
        """The first character from offset `at` that is not whitespace, unconsumed."""
        at = yield from self.span(SPACE, at)
        return self.peek(at, at + 1)

    def skip_space(self) -> Reading[str]:
        """Consumes whitespace, and returns the character after it, unconsumed."""
        while count := (yield from self.span(SPACE)):
            self.take(count)
        return self.peek(0, 1)

    def is_exactly_at(self, spelled: str, at: int = 0) -> Reading[bool]:
        """Whether the text stands at offset `at`, with no freedom of spacing. Nothing is consumed."""
        while (seen := self.peek(at, at + len(spelled))) != spelled:
            if not spelled.startswith(seen):
                return False
            yield from self._more()
        return True

    def lookahead(self, literal: str, at: int = 0) -> Reading[int]:
        """The offset after `literal`, however it is spaced, if it comes at offset `at`; otherwise 0."""
        for word in self.markup.words(literal):
            at = yield from self.span(SPACE, at)
            if HOLE.match(word):
                at = yield from self.span(NAME, at)
            elif (yield from self.is_exactly_at(word, at)):
                at += len(word)
            else:
                return 0
        return at

    def is_next(self, literal: str, at: int = 0) -> Reading[int]:
        """As `lookahead`, but it gives 0 and not CutOff if the output ends within the literal."""
        try:
            return (yield from self.lookahead(literal, at))
        except CutOff:
            return 0

    def accept(self, literal: str) -> Reading[bool]:
        """Consumes `literal` if it comes next."""
        end = yield from self.lookahead(literal)
        self.take(end)
        return end > 0

    def expect(self, literal: str) -> Reading[None]:
        if literal.strip() and not (yield from self.accept(literal)):
            raise Malformed

    def _more(self) -> Reading[None]:
        if self.ended:
            raise CutOff
        yield


def ignore(text: str) -> None:
    """The sink for markup."""
