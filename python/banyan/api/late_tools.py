"""Tools that a conversation gains on its way.

A template lists tools at the top of the prompt, where one more would change every token that is cached. So a tool that
is loaded late is described at the place where it is loaded, and the list at the top stays as it was.
"""

import json
from collections.abc import Iterable

from banyan.chat.conversation import Tool


def describe_loaded(tools: Iterable[Tool]) -> str:
    lines = []
    for tool in tools:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        lines.append(json.dumps({key: value for key, value in fields.items() if value}, ensure_ascii=False))
    if not lines:
        return "No tools were found."
    return "\n".join(["These tools are now available. Call them like any other.", *lines])
