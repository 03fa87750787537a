"""Describes how a model writes tool calls and reasoning. The parser, the grammar and the prompt all read this data.

Literals are spelled as the model's template spells them. Grammars write them so; the parser also takes other spacing.
"""

import re
from dataclasses import dataclass
from typing import Literal

# A literal may have holes, for the parts of it that differ from call to call.
NAME_HOLE = "\ue010"  # the tool's name, where it is written a second time
ID_HOLE = "\ue011"  # the call's id
NUMBER_HOLE = "\ue012"  # the call's number
TYPE_HOLE = "\ue013"  # the name of a value's type
KEY_HOLE = "\ue014"  # an argument's key, in its end tag
HOLE = re.compile("([\ue010-\ue014])")


def lead(literal: str) -> str:
    """The fixed start of a literal, by which it is found in text."""
    return HOLE.split(literal)[0].strip()


@dataclass(frozen=True)
class Pairs:
    """Arguments as keys and values: key_start KEY key_end VALUE value_end, with `separator` between pairs.

    `tagged` values are raw text, typed by the tool's schema. `python` values are Python literals. `quoted` values are
    JSON with bare keys and with strings between two `quote`s. `elements` are like `tagged` values whose end tags
    repeat their keys.
    """

    values: Literal["tagged", "elements", "python", "quoted"]
    key_end: str
    key_start: str = ""
    value_end: str = ""
    separator: str = ""
    quote: str = ""
    json_key_end: str = ""  # stands for `key_end` before a tagged value that is JSON, if the format says which are
    python_containers: bool = False  # tagged lists and objects are written as Python writes them
    guard: tuple[str, str] = ("", "")  # may stand around a tagged string, as XML's CDATA does
    item: str = ""  # the key of a list's items, if lists and objects are `elements` too, and not JSON
    escapes: bool = True  # otherwise a `python` argument's string stands between its quotes as it is


@dataclass(frozen=True)
class Envelope:
    """The keys of a JSON object that holds a whole call."""

    name: str = "name"
    arguments: str = "arguments"
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Frame:
    """The markup around the parts of a reply."""

    start: str = ""  # begins each message, for a model that writes several in one turn
    answer: str = ""  # begins the answer
    ends: tuple[str, ...] = ()  # each ends a message or the answer
    # A header of the harmony format runs from the first of these tags to the last, and says what its message is.
    header_tags: tuple[str, ...] = ()
    first_start: str = ""  # begins the first message, unless the prompt does
    call_end: str = ""  # the one of `ends` that only a call has

    @property
    def literals(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.answer, *self.ends, *self.header_tags)))


@dataclass(frozen=True)
class CallFormat:
    """A group of calls is `header` `opener` CALL... `closer`. A call is call_start NAME name_end ARGUMENTS call_end."""

    opener: str
    closer: str = ""
    call_start: str = ""
    name_end: str = ""
    call_end: str = ""
    pairs: Pairs | None = None  # None for JSON arguments
    envelope: Envelope | None = None  # if a call is one JSON object, whose members are then read in any order
    header: str = ""  # begins a message that is a call
    separator: str | None = ""  # between calls; None if a reply holds only one
    grouped: bool = False  # whether parallel calls share a group
    brackets: tuple[str, str] = ("", "")  # around a group's calls, if they are a list
    bare: bool = False  # whether the opener and closer are usually left out
    leading_space: bool = False  # whether whitespace comes before the first call even where no text does
    annotated: bool = False  # whether text between the name and the last word of name_end is ignored
    other_heads: tuple[str, ...] = ()  # other ways to write all that precedes the arguments
    ids: Literal["openai", "mistral", "numbered"] = "openai"  # a numbered call has ":" and its number after the name
    frame: Frame = Frame()

    @property
    def literals(self) -> tuple[str, ...]:
        own = (self.header, self.opener, self.closer, self.call_start, self.name_end, self.call_end, *self.other_heads)
        pairs = self.pairs
        if pairs is None:
            return own
        keys = (pairs.key_start, pairs.key_end, pairs.json_key_end)
        return (*own, *keys, pairs.value_end, pairs.separator, pairs.quote, *pairs.guard)

    @property
    def bracketed(self) -> bool:
        return bool(self.brackets[0])

    @property
    def first_markup(self) -> str:
        """The literal with which calls begin."""
        return lead(self.brackets[0] + self.call_start if self.bare else self.opener)

    @property
    def arguments_end(self) -> str:
        """The literal that follows the last argument."""
        return self.call_end or self.closer


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    implied: bool = False  # the output starts inside the reasoning, even if the prompt does not open it
    loses_opener: bool = False  # the model sometimes reasons without the opener, and then writes the closer
    frame: Frame = Frame()
    stays_in_text: bool = False  # it is never separated, and begins with the opener even if the prompt held that
