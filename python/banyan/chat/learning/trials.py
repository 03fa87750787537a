"""Trial conversations for a chat template.

Templates drop what they do not expect without a word, so each trial looks for its own text in the result.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from banyan.chat.template import Json, Template, as_parts
from banyan.protocol.messages import RequestError

QUESTION = "trial_question"
ANSWER = "trial_answer"
THOUGHT = "trial_thought"
TOOL = "trial_tool"
KEY = "trial_key"


def say(role: str, text: str | None, /, **others: Any) -> Json:
    return {"role": role, "content": text, **others}


def function(name: str = TOOL, properties: Json | None = None) -> Json:
    properties = properties or {KEY: {"type": "string", "description": "A key."}}
    return {"name": name, "description": "A trial.", "parameters": {"type": "object", "properties": properties}}


def with_reasoning(message: Json) -> Json:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


USER = say("user", QUESTION)
ASSISTANT = say("assistant", ANSWER)


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a message with calls."""

    text_arguments: bool  # JSON text, not an object
    no_content: str | None  # the content of a message that has only calls

    def call(self, call_id: str, name: str, arguments: Json | str) -> Json:
        if self.text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def exchange(self, count: int = 1, **fields: str) -> list[Json]:
        """An assistant's message with `count` calls and the given fields, and then their results."""
        calls = []
        results = []
        for number in range(count):
            call_id = f"trialid0{number}"
            calls.append(self.call(call_id, TOOL, {KEY: f"trial_value{number}"}))
            results.append(say("tool", f"trial_result{number}", tool_call_id=call_id, name=TOOL))
        return [say("assistant", self.no_content, tool_calls=calls) | fields, *results]


class Trials:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.content_parts = False  # whether content is a list of typed parts, not a string
        self.no_tools: list[Json] | None = None  # a template for tool use alone may need a list
        self.needs_reasoning = False  # whether an assistant's message must have the field for it
        self._find_plainest_input()
        if not self.shows([USER, ASSISTANT, USER], ANSWER):
            self.needs_reasoning = self.shows([USER, with_reasoning(ASSISTANT), USER], ANSWER)

    def _find_plainest_input(self) -> None:
        absences: tuple[list[Json] | None, ...] = (None, [])
        for no_tools, content_parts in product(absences, (False, True)):
            self.no_tools = no_tools
            self.content_parts = content_parts
            if self.shows([USER], QUESTION):
                return
        self.no_tools = None
        self.content_parts = False

    def render(self, messages: Sequence[Json], **variables: Any) -> str:
        """The prompt, or "" if the template refuses."""
        shaped = [as_parts(message) if self.content_parts else message for message in messages]
        if self.needs_reasoning:
            shaped = [with_reasoning(message) for message in shaped]
        variables["tools"] = variables.get("tools") or self.no_tools
        try:
            return self.template.render(shaped, {"add_generation_prompt": True} | variables)
        except RequestError:
            return ""

    def shows(self, messages: Sequence[Json], *texts: str, **variables: Any) -> bool:
        """Whether the prompt holds the texts, in this order."""
        rest = self.render(messages, **variables)
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True
