"""Inputs within the limits of a body, on which work that grows with the square of their size would count as a hang."""

import pytest

from banyan.api.anthropic.request import MessagesBody
from banyan.api.openai.responses.tools import ResponsesTool, ResponsesToolset
from banyan.chat.conversation import Conversation, Message, ToolCall, ToolResult
from banyan.grammar.compiler import GrammarError
from banyan.grammar.lark_regex import lark_to_regex
from chat.support import TOOLS, model, say


def doubling(last, separator):
    """A grammar that uses the body `last` 65,536 times."""
    rules = [f"r{level}: r{level + 1}{separator}r{level + 1}" for level in range(16)]
    return "\n".join(["start: r0", *rules, f"r16: {last}"])


COSTLY_GRAMMARS = {
    "spaces in a count": 'start: "a"{' + " " * 99_000,
    "empty strings": doubling('""' * 10_000, " "),
    "options that are cut": doubling("|".join(['"a" start "b"'] * 2000), "|"),
}


@pytest.mark.parametrize("name", COSTLY_GRAMMARS)
def test_lark_grammar(name, trials):
    with trials.of(name, GrammarError):
        lark_to_regex(COSTLY_GRAMMARS[name])
    assert trials.refused, trials.faults


def test_many_items_that_add_tools_and_many_demands(trials):
    names = [f"t{number}" for number in range(20_000)]
    items = [({"type": "additional_tools", "id": name, "tools": [{"name": name}]}, "input") for name in names]
    with trials.of("tools"):
        toolset = ResponsesToolset([], items)
        for name in names:
            toolset.demand(name)
        assert [tool.name for tool in toolset.listed()] == names
    assert trials.taken, trials.faults


def test_tools_with_one_grammar_share_its_pattern():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "(" start start ")" | "a"'}
    specs = [ResponsesTool(type="custom", name=name, format=grammar) for name in "ab"]
    first, second = (tool.parameters["properties"]["input"] for tool in ResponsesToolset(specs, []).callable())
    assert first["pattern"] is second["pattern"]


def test_long_tool_that_is_loaded_again_and_again():
    tool = {"name": "a", "description": "d" * 100_000, "input_schema": {}}
    loads = [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}}] * 100
    body = MessagesBody.parse({"tools": [tool], "messages": [{"role": "user", "content": loads}]})
    [message] = body.conversation().messages
    assert sum(len(block.text) for block in message.blocks) < 110_000


def test_many_system_messages_after_a_result(trials):
    loop = [
        say("user", "a"),
        Message("assistant", [ToolCall("c", "note", "{}")]),
        Message("tool", [ToolResult("c", "")]),
    ]
    notes = [say("system", "~" * 1000)] * 19_000
    with trials.of("notes"):
        assert model("qwen3_8").prepare(Conversation(loop + notes, TOOLS)).text.count("~") == 19_000_000
    assert trials.taken, trials.faults
