"""Finds out what a chat template can show, and in which shape, by rendering trial conversations with it.

Templates drop what they do not expect without a word, so each trial looks for its own text in the result.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from banyan.chat.template import Template
from banyan.protocol.messages import RequestError

Json = dict[str, Any]

_WORD = re.compile(r"\w+|\W")
_ARGUMENTS = {"trial_key": "trial_value"}
_FUNCTION = {
    "name": "trial_tool",
    "description": "A trial.",
    "parameters": {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A key."}}},
}


@dataclass(frozen=True)
class ToolShape:
    flat: bool  # each tool is the function itself, not {"type": "function", "function": ...}
    complete: bool  # every tool needs a description and parameters
    only_listed: bool = False  # the messages look the same whatever the tools are

    def wrap(self, function: Json) -> Json:
        if self.complete:
            blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
            function = {"name": function["name"], **blanks, **function}
        return function if self.flat else {"type": "function", "function": function}


@dataclass(frozen=True)
class CallShape:
    text_arguments: bool  # JSON text, not an object
    no_content: str | None  # the content of a message that has only calls
    parallel: bool  # one message can hold several calls
    with_text: bool  # and text
    with_text_and_reasoning: bool


@dataclass(frozen=True)
class Shapes:
    content_parts: bool  # content is a list of typed parts, not a string
    developer: bool
    system: bool  # as the first message
    later_system: bool
    repeated_roles: bool
    reasoning_key: str | None
    tools: ToolShape | None  # None if it does not list tools
    calls: CallShape | None  # None if it does not show past calls and their results


def find_shapes(template: Template) -> Shapes:
    return _Trials(template).shapes()


def _say(role: str, text: str | None, /, **others: Any) -> Json:
    return {"role": role, "content": text, **others}


class _Trials:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._content_parts = False
        self._user = _say("user", "trial_question")

    def shapes(self) -> Shapes:
        user, answer, rule = self._user, _say("assistant", "trial_answer"), _say("system", "trial_rule")
        if "trial_question" not in self._render([user]):
            self._content_parts = True
            self._content_parts = "trial_question" in self._render([user])
        tools = self._tools()
        listed = [tools.wrap(_FUNCTION)] if tools else None
        style = self._call_style(listed)
        key = self._reasoning_key(listed, style)
        if tools:
            tools = replace(tools, only_listed=self._only_lists(tools, style))
        return Shapes(
            self._content_parts,
            "developer" in self._template.source and "trial_rule" in self._render([rule | {"role": "developer"}, user]),
            "trial_rule" in self._render([rule, user]),
            self._shows([_say("system", "trial_first"), user, answer, rule, user], None, "trial_first", "trial_rule"),
            self._shows([user, _say("user", "trial_again")], None, "trial_question", "trial_again"),
            key,
            tools,
            style and self._calls(listed, style, key),
        )

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        if self._content_parts:
            messages = [as_parts(message) for message in messages]
        try:
            return self._template.render(messages, {"tools": tools, "add_generation_prompt": True})
        except RequestError:
            return ""

    def _shows(self, messages: list[Json], tools: list[Json] | None, *texts: str) -> bool:
        rendered = self._render(messages, tools)
        return all(text in rendered for text in texts)

    def _tools(self) -> ToolShape | None:
        for flat in False, True:
            shape = ToolShape(flat, complete=False)
            if self._shows([self._user], [shape.wrap(_FUNCTION)], "trial_tool", "trial_key"):
                return ToolShape(
                    flat, not self._shows([self._user], [shape.wrap({"name": "trial_tool"})], "trial_tool")
                )
        return None

    def _exchange(self, as_text: bool, content: str | None, count: int = 1, /, **others: str) -> list[Json]:
        calls, results = [], []
        for number in range(count):
            arguments = {key: f"{value}{number}" for key, value in _ARGUMENTS.items()}
            function = {"name": "trial_tool", "arguments": json.dumps(arguments) if as_text else arguments}
            calls.append({"id": f"trialid0{number}", "type": "function", "function": function})
            results.append(_say("tool", f"trial_result{number}", tool_call_id=f"trialid0{number}", name="trial_tool"))
        return [self._user, _say("assistant", content, tool_calls=calls, **others), *results]

    def _call_style(self, tools: list[Json] | None) -> tuple[bool, str | None] | None:
        for as_text, content in product((False, True), ("", None)):
            rendered = self._render(self._exchange(as_text, content), tools)
            if "trial_value0" in rendered and "trial_result0" in rendered and "{'trial_key'" not in rendered:
                return as_text, content
        return None

    def _only_lists(self, shape: ToolShape, style: tuple[bool, str | None] | None) -> bool:
        """Whether a call changes the prompt by the same words with its tool listed as with another."""
        changes = []
        for name in "trial_tool", "other_tool":
            tools = [shape.wrap(_FUNCTION | {"name": name})]
            before = Counter(_WORD.findall(self._render([self._user], tools)))
            after = Counter(_WORD.findall(self._render(self._exchange(*style) if style else [self._user], tools)))
            changes.append((after - before, before - after))
        return changes[0] == changes[1]

    def _reasoning_key(self, tools: list[Json] | None, style: tuple[bool, str | None] | None) -> str | None:
        for key in "reasoning_content", "reasoning", "thinking":
            thought = {key: "trial_thought"}
            messages = (
                self._exchange(*style, 1, **thought) if style else [self._user, _say("assistant", "A", **thought)]
            )
            if self._shows(messages, tools, "trial_thought"):
                return key
        # A template may show reasoning only if one of its arguments asks for it.
        return "reasoning_content" if "reasoning_content" in self._template.source else None

    def _calls(self, tools: list[Json] | None, style: tuple[bool, str | None], key: str | None) -> CallShape:
        spoken = ("trial_answer", "trial_value0")
        return CallShape(
            *style,
            self._shows(self._exchange(*style, 2), tools, "trial_value1", "trial_result1"),
            self._shows(self._exchange(style[0], "trial_answer"), tools, *spoken),
            not key or self._shows(self._exchange(style[0], "trial_answer", 1, **{key: "Hm."}), tools, *spoken),
        )


def as_parts(message: Json) -> Json:
    text = message["content"]
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}
