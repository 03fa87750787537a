"""`stop_regex`. RE2 searches in linear time, so no pattern can keep the one detokenizer from the other requests."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import re2

WINDOW_BYTES = 1024  # how far before the newest token a match may begin
MAX_INSTRUCTIONS = 1024  # of a request's patterns together
# A linear search can still be slow, so each choice has a budget of CPU time: FIRST_SECONDS, and TOKEN_SECONDS a token.
FIRST_SECONDS = 0.005
TOKEN_SECONDS = 0.000_05

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.never_capture = True
_OPTIONS.max_mem = 1 << 19


class StopPatterns(NamedTuple):
    together: Any
    each: list[Any]
    size: int  # in RE2's instructions


class Match(NamedTuple):
    kept: str  # the newest text, up to the match's end
    pattern: str


class TooSlow(Exception):
    """A choice's searches have used up their budget of CPU time."""


@lru_cache(maxsize=128)
def compile_stops(patterns: tuple[str, ...]) -> StopPatterns:
    """Raises a ValueError whose message follows the field's name."""
    each = []
    for pattern in patterns:
        each.append(_compile(pattern))
        if each[-1].search(b""):
            raise ValueError(f"has {pattern[:80]!r}, which matches an empty text.")
        if sum(compiled.programsize for compiled in each) > MAX_INSTRUCTIONS:
            raise ValueError(f"compiles to more than {MAX_INSTRUCTIONS:,} instructions. Use smaller counts or classes.")
    together = _compile("|".join(f"(?:{_with_quote_closed(pattern)})" for pattern in patterns))
    return StopPatterns(together, each, together.programsize)


def _with_quote_closed(pattern: str) -> str:
    r"""A \Q with no \E would also quote what is written after its pattern. RE2 takes an \E only after such a \Q."""
    closed = pattern + r"\E"
    try:
        _compile(closed)
    except ValueError:
        return pattern
    return closed


def _compile(pattern: str) -> Any:
    try:
        return re2.compile(pattern.encode(), _OPTIONS)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")[:160]
        raise ValueError(f"has {pattern[:80]!r}, which RE2 cannot compile: {cause}") from None


class StopSearch:
    """Searches one choice's text as it grows."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = compile_stops(tuple(patterns))
        self._window = b""
        self._start = 0  # where in the window a match may begin
        self._seconds_left = FIRST_SECONDS

    def feed(self, text: str) -> Match | None:
        """Takes a token's text. After a match, the search goes on from that match's end."""
        self._slide()
        seen = len(self._window)
        self._window += text.encode()
        began = time.thread_time()
        found = self._patterns.together.search(self._window, self._start)
        self._seconds_left += TOKEN_SECONDS - (time.thread_time() - began)
        if found is None:
            if self._seconds_left < 0:
                raise TooSlow
            return None
        matching = next(each for each in self._patterns.each if each.match(self._window, found.start()))
        self._start = found.end()
        return Match(self._window[seen : found.end()].decode(errors="ignore"), matching.pattern.decode())

    def _slide(self) -> None:
        """One byte is kept before the window, so that `^` and `\\b` know what precedes it."""
        dropped = len(self._window) - WINDOW_BYTES - 1
        if dropped > 0:
            self._window = self._window[dropped:]
            self._start = max(1, self._start - dropped)
