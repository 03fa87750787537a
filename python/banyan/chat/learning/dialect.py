"""Puts together what a template shows of how its model converses, and checks its call format by reading it back."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from banyan.chat.arguments import decode
from banyan.chat.calls import CallRules
from banyan.chat.conversation import ToolCall
from banyan.chat.events import End, collect
from banyan.chat.formats import CallFormat, Frame, ReasoningFormat
from banyan.chat.learning.call_format import FIRST_KEY, OTHER_TOOL, SECOND_KEY, CallWriter, TrialCall, derive_format
from banyan.chat.learning.effort import Efforts, learn_efforts
from banyan.chat.learning.replies import Replies
from banyan.chat.learning.support import TemplateSupport, learn_support
from banyan.chat.learning.trials import TOOL, CallStyle, Trials, function, say
from banyan.chat.named_formats import CALL_FORMATS, mentioned
from banyan.chat.parser import ReplyParser, Syntax
from banyan.chat.schemas import type_of
from banyan.chat.template import Json, Template

# What the start-up check found: the format reads back any arguments, or only strings, or the template wrote no call.
Check = Literal["passed", "strings only", "not run"]

_STRINGS: list[TrialCall] = [(TOOL, {FIRST_KEY: "Two words, and 雪.", SECOND_KEY: "007"}), (OTHER_TOOL, {})]
_EVERY_TYPE: list[TrialCall] = [
    (TOOL, {"count": -7, "flag": True, "list": [1.5, "a", {"b": False}], "map": {"c": ["d"]}, "text": "e"}),
    *_STRINGS[::-1],
]

_USUAL_STYLES = (
    CallStyle(text_arguments=False, no_content=""),
    CallStyle(text_arguments=False, no_content=None),
    CallStyle(text_arguments=True, no_content=None),
)


@dataclass(frozen=True)
class Dialect:
    trials: Trials
    support: TemplateSupport
    efforts: Efforts
    frame: Frame
    reasoning: ReasoningFormat | None
    calls: CallFormat | None = None
    call_check: Check = "not run"
    call_names: tuple[str, ...] = ()  # the values of --tool-call-parser that mean the same format


def learn_dialect(template: Template, eos_tokens: Collection[str] = ()) -> Dialect:
    trials = Trials(template)
    efforts = learn_efforts(trials)
    thinking = efforts.variables(True, None, {})
    support = learn_support(trials, thinking)
    replies = Replies(trials, support, thinking, eos_tokens)
    found = _CallTrials(replies, support).find()
    dialect = Dialect(trials, support, efforts, replies.frame, replies.reasoning)
    if found is not None:
        calls, check, names = found
        return replace(dialect, calls=calls, call_check=check, call_names=names)
    # A template that writes calls which nothing reads back has an unknown format, whatever tags it mentions.
    if support.calls is None and (row := mentioned(CALL_FORMATS, template.source)):
        return replace(dialect, calls=row.format, call_names=row.names)
    return dialect


class _CallTrials:
    def __init__(self, replies: Replies, support: TemplateSupport) -> None:
        self._replies = replies
        self._support = support
        self._written: dict[str, str] = {}

    def find(self) -> tuple[CallFormat, Check, tuple[str, ...]] | None:
        candidates = list(self._candidates())
        checks: tuple[tuple[Check, list[TrialCall]], ...] = (("passed", _EVERY_TYPE), ("strings only", _STRINGS))
        for check, calls in checks:
            for candidate, write in candidates:
                if self._reads_back(candidate, write, calls):
                    return self._named(candidate, write, check, calls)
        return None

    def _candidates(self) -> Iterator[tuple[CallFormat, CallWriter]]:
        """A template that shows no results may still write calls, and one that writes only an id has the name in it."""
        support = self._support.calls
        styles = (support.style,) if support else _USUAL_STYLES
        for style in styles:
            for numbered in False, True:
                write = partial(self._write, style, numbered)
                for parallel in True, False:
                    with suppress(LookupError):
                        yield derive_format(write, self._replies.frame, parallel), write
                yield from ((row.format, write) for row in CALL_FORMATS if row.overrides_template)

    def _write(self, style: CallStyle, numbered: bool, calls: list[TrialCall]) -> str:
        key = repr((style, numbered, calls))
        if key not in self._written:
            made = []
            for number, (name, arguments) in enumerate(calls):
                call_id = f"functions.{name}:{number}" if numbered else f"trialid{number:02}"
                made.append(style.call(call_id, name, arguments))
            support = self._support.tools
            tools = [support.wrap(function(name)) for name in (TOOL, OTHER_TOOL)] if support else None
            self._written[key] = self._replies.written(say("assistant", style.no_content, tool_calls=made), tools=tools)
        return self._written[key]

    def _reads_back(self, calls_format: CallFormat, write: CallWriter, calls: list[TrialCall]) -> bool:
        parallel = calls_format.separator is not None and (self._support.calls is None or self._support.calls.parallel)
        replies = [[call] for call in calls]
        if parallel:
            replies.append(calls[:2])
        return all(_read(calls_format, write(reply), reply) == reply for reply in replies)

    def _named(
        self, found: CallFormat, write: CallWriter, check: Check, calls: list[TrialCall]
    ) -> tuple[CallFormat, Check, tuple[str, ...]]:
        """Adds the format's names for --tool-call-parser, if a named format reads the same calls."""
        for row in CALL_FORMATS:
            if _is_alike(row.format, found) and self._reads_back(row.format, write, calls):
                return (row.format if row.overrides_template else found), check, row.names
        return found, check, ()


def _is_alike(named: CallFormat, learned: CallFormat) -> bool:
    def outline(calls: CallFormat) -> list[str]:
        head = ("" if calls.bare else calls.opener) + calls.brackets[0] + calls.call_start
        return [head.replace(" ", "").strip(), *(part.replace(" ", "") for part in (calls.name_end, calls.call_end))]

    return bool(named.frame.header_tags) or outline(named) == outline(learned)


def _read(calls_format: CallFormat, text: str, expected: list[TrialCall]) -> list[TrialCall] | None:
    """The calls in the text, or None if it holds anything else."""
    tools: dict[str, Json] = {}
    for name, arguments in expected:
        properties = tools.setdefault(name, {"properties": {}})["properties"]
        properties |= {key: {"type": type_of(value)} for key, value in arguments.items()}
    syntax = Syntax.of(calls_format, None, Frame(), {})
    parser = ReplyParser(replace(syntax, calls=CallRules(calls_format, tools)))
    events = parser.feed(text) + parser.finish()
    blocks = collect(events)
    calls = [block for block in blocks if isinstance(block, ToolCall)]
    if len(calls) < len(blocks) or not all(event.complete for event in events if isinstance(event, End)):
        return None
    return [(call.name, decode(call.arguments)) for call in calls]
