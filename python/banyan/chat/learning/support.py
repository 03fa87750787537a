"""Learns which conversations a chat template can render. chat/history.py repairs any other to fit."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from banyan.chat.learning.trials import (
    ANSWER,
    ASSISTANT,
    KEY,
    QUESTION,
    THOUGHT,
    TOOL,
    USER,
    CallStyle,
    Trials,
    function,
    say,
)
from banyan.chat.template import Json

# In the message with the calls, in a message of its own, or put into the prompt after the template has run.
TextPlacement = Literal["together", "apart", "inserted"]

_WORD = re.compile(r"\w+|\W")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_SCHEMA_WORDS = ("type", "description", "properties", "required", "nullable", "title", "items", "default", "enum")
_RULE = "trial_rule"
_AGAIN = "trial_again"
_VALUE = "trial_value0"
_RESULT = "trial_result0"


@dataclass(frozen=True)
class ToolSupport:
    flat: bool  # each tool is the function itself, not {"type": "function", "function": ...}
    complete: bool = False  # every tool needs a description and parameters
    only_listed: bool = False  # the messages look the same whatever the tools are
    whole_schemas: bool = False  # a schema is shown with all its keywords, not in a notation of the template's own
    hidden_names: frozenset[str] = frozenset()  # a parameter of such a name is taken for a keyword, and left out

    def wrap(self, function: Json) -> Json:
        if self.complete:
            blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
            function = {"name": function["name"], **blanks, **function}
        return function if self.flat else {"type": "function", "function": function}


@dataclass(frozen=True)
class CallSupport:
    style: CallStyle
    raw_arguments: bool  # arguments that are given as text are shown as they are, even if they are not JSON
    parallel: bool  # one message can hold several calls
    text: TextPlacement  # how the text that comes with calls gets before them
    text_with_reasoning: bool  # that message can hold both
    user_after_result: bool
    system_after_result: bool  # it stays in its place, and the reasoning of the calls is still shown


@dataclass(frozen=True)
class TemplateSupport:
    """The defaults ask the least of a template: a user and an assistant take turns with plain text."""

    content_parts: bool = False  # content is a list of typed parts, not a string
    needs_reasoning: bool = False  # each message of the assistant has `reasoning_content`, if only an empty one
    developer: bool = False
    system: bool = False  # as the first message
    later_roles: frozenset[str] = frozenset()  # of system and developer, those that stay in place later on
    repeated_roles: frozenset[str] = frozenset()  # those that may have two messages in a row
    blank_roles: frozenset[str] = frozenset()  # those whose message may have no text
    assistant_first: bool = False  # the assistant may speak before the user
    without_user: bool = False  # the user may never speak
    reasoning_key: str | None = None
    tools: ToolSupport | None = None  # None if it does not list tools
    calls: CallSupport | None = None  # None if it does not show past calls and their results

    def plainest(self) -> "TemplateSupport":
        """The last resort, for a conversation that the template refuses although its trials passed."""
        return TemplateSupport(self.content_parts, self.needs_reasoning, system=self.system)


def learn_support(trials: Trials, thinking: Json) -> TemplateSupport:
    """`thinking` holds the variables that turn thinking on."""
    return _SupportTrials(trials, thinking).support()


class _SupportTrials:
    def __init__(self, trials: Trials, thinking: Json) -> None:
        self._trials = trials
        self._thinking = thinking
        self._tool_support = self._find_tool_support()
        self._listed = [self._tool_support.wrap(function())] if self._tool_support else None
        self._style = self._find_call_style()
        self._reasoning_key = self._find_reasoning_key()

    def support(self) -> TemplateSupport:
        shows = self._trials.shows
        developer = "developer" in self._trials.template.source and shows([say("developer", _RULE), USER], _RULE)
        instructors = ("system", "developer") if developer else ("system",)
        return TemplateSupport(
            content_parts=self._trials.content_parts,
            needs_reasoning=self._trials.needs_reasoning,
            developer=developer,
            system=self._shows_system(),
            later_roles=frozenset(filter(self._stays_in_place, instructors)),
            repeated_roles=frozenset(filter(self._may_repeat, ("user", "assistant"))),
            blank_roles=frozenset(filter(self._may_be_blank, (*instructors, "user", "assistant", "tool"))),
            assistant_first=self._may_open([], [USER]),
            without_user=shows([say("system", _RULE)], _RULE) and self._may_open([say("system", _RULE)], []),
            reasoning_key=self._reasoning_key,
            tools=self._tools(self._tool_support) if self._tool_support else None,
            calls=self._calls(self._style) if self._style else None,
        )

    def _shows(self, messages: list[Json], *texts: str, **variables: Any) -> bool:
        """With the trial tool on offer."""
        return self._trials.shows(messages, *texts, tools=self._listed, **variables)

    def _find_tool_support(self) -> ToolSupport | None:
        for flat in False, True:
            support = ToolSupport(flat)
            listing = self._trials.render([USER], tools=[support.wrap(function())])
            if TOOL in listing and KEY in listing:
                return replace(
                    support, complete=not self._trials.shows([USER], TOOL, tools=[support.wrap({"name": TOOL})])
                )
        return None

    def _find_call_style(self) -> CallStyle | None:
        for text_arguments in False, True:
            prompts = {}
            for content in "", None:
                style = CallStyle(text_arguments, content)
                prompt = self._trials.render([USER, *style.exchange()], tools=self._listed)
                if _VALUE in prompt and _RESULT in prompt and str({KEY: _VALUE}) not in prompt:
                    prompts[style] = prompt
            if prompts:  # the longer prompt holds an empty message, or the word None
                return min(prompts, key=lambda style: len(prompts[style]))
        return None

    def _find_reasoning_key(self) -> str | None:
        for key, variables in product(_REASONING_KEYS, ({}, self._thinking)):
            replies = self._style.exchange(1, **{key: THOUGHT}) if self._style else [ASSISTANT | {key: THOUGHT}]
            if self._shows([USER, *replies], THOUGHT, **variables):
                return key
        # A template may show reasoning only if another of its variables asks for it.
        return "reasoning_content" if "reasoning_content" in self._trials.template.source else None

    def _shows_system(self) -> bool:
        rule = say("system", _RULE)
        if self._style and not self._shows([rule, USER, *self._style.exchange()], _RULE):
            return False
        return self._trials.shows([rule, USER], _RULE)

    def _stays_in_place(self, role: str) -> bool:
        messages = [say("system", "trial_first"), USER, ASSISTANT, say(role, _RULE), say("user", _AGAIN)]
        if not self._trials.shows(messages, "trial_first", ANSWER, _RULE, _AGAIN):
            return False
        after_answer = self._trials.render(messages, tools=self._listed).partition(ANSWER)[2]
        return TOOL not in after_answer.partition(_AGAIN)[0]  # some list every tool again in each system message

    def _may_repeat(self, role: str) -> bool:
        if role == "user":
            return self._trials.shows([USER, say(role, _AGAIN)], QUESTION, _AGAIN)
        return self._trials.shows([USER, ASSISTANT, say(role, _AGAIN), USER], ANSWER, _AGAIN)

    def _may_be_blank(self, role: str) -> bool:
        messages = [USER, ASSISTANT, say("user", _AGAIN)]
        if role in ("system", "developer"):
            messages.insert(0, say(role, _RULE))
        elif role == "tool" and self._style:
            messages = [USER, *self._style.exchange()]
        blanked = [message | {"content": ""} if message["role"] == role else message for message in messages]
        return bool(self._trials.render(blanked))

    def _may_open(self, before: list[Json], after: list[Json]) -> bool:
        """Whether the assistant may speak, or call, before any user has."""
        if self._style and not self._shows([*before, *self._style.exchange(), ASSISTANT, *after], _VALUE, _RESULT):
            return False
        return self._shows([*before, ASSISTANT, *after], ANSWER)

    def _tools(self, support: ToolSupport) -> ToolSupport:
        hidden_names: frozenset[str] = frozenset()
        if self._lists_parameter(support, KEY):
            hidden_names = frozenset(name for name in _SCHEMA_WORDS if not self._lists_parameter(support, name))
        return replace(
            support,
            only_listed=self._only_lists(support),
            whole_schemas=self._lists_whole_schemas(support),
            hidden_names=hidden_names,
        )

    def _lists_whole_schemas(self, support: ToolSupport) -> bool:
        def holding(name: str) -> Json:
            return {"type": "object", "properties": {name: {"type": "string"}}}

        tool = function(TOOL, {KEY: {"anyOf": [{"$ref": "#/$defs/Trial"}, holding("trial_option")]}})
        tool["parameters"]["$defs"] = {"Trial": holding("trial_defined")}
        listing = self._trials.render([USER], tools=[support.wrap(tool)])
        return "trial_defined" in listing and "trial_option" in listing

    def _lists_parameter(self, support: ToolSupport, name: str) -> bool:
        tool = function(TOOL, {name: {"type": "string", "description": "trial_meaning"}})
        return self._trials.shows([USER], "trial_meaning", tools=[support.wrap(tool)])

    def _only_lists(self, support: ToolSupport) -> bool:
        """Whether a call changes the prompt by the same words with its tool listed as with another."""
        exchange = self._style.exchange() if self._style else []
        changes = []
        for name in TOOL, "other_tool":
            tools = [support.wrap(function(name))]
            before = Counter(_WORD.findall(self._trials.render([USER], tools=tools)))
            after = Counter(_WORD.findall(self._trials.render([USER, *exchange], tools=tools)))
            changes.append((after - before, before - after))
        return changes[0] == changes[1]

    def _calls(self, style: CallStyle) -> CallSupport:
        thought = {self._reasoning_key: THOUGHT} if self._reasoning_key else {}
        loop = [USER, *style.exchange(1, **thought)]
        kept = [THOUGHT] if self._shows(loop, THOUGHT, **self._thinking) else []
        return CallSupport(
            style,
            raw_arguments=self._shows_raw_arguments(style),
            parallel=self._shows([USER, *style.exchange(2)], _VALUE, "trial_value1", _RESULT, "trial_result1"),
            text=self._text_placement(style),
            text_with_reasoning=self._shows([USER, *style.exchange(1, content=ANSWER, **thought)], ANSWER),
            user_after_result=self._shows([*loop, say("user", _AGAIN)], _RESULT, _AGAIN),
            system_after_result=self._shows([*loop, say("system", _RULE)], *kept, _RESULT, _RULE, **self._thinking),
        )

    def _text_placement(self, style: CallStyle) -> TextPlacement:
        spoken = style.exchange(1, content=ANSWER)
        earlier_rounds: tuple[list[Json], ...] = ([], style.exchange())  # a template may take care only over the first
        if all(self._shows([USER, *earlier, *spoken], ANSWER, _VALUE) for earlier in earlier_rounds):
            return "together"
        if self._shows([USER, *spoken], _VALUE, ANSWER):  # it would follow the results, and close the model's turn
            return "inserted"
        apart = [USER, ASSISTANT, *style.exchange(), say("assistant", _AGAIN)]
        return "apart" if self._shows(apart, ANSWER, _VALUE, _AGAIN) else "inserted"

    def _shows_raw_arguments(self, style: CallStyle) -> bool:
        broken = f'{{"{KEY}": "\\d'
        calling, result = style.exchange()
        calling["tool_calls"] = [style.call(result["tool_call_id"], TOOL, broken)]
        return self._shows([USER, calling, result], broken)
