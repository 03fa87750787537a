import pytest

from banyan.api.openai.chat import ChatBody
from banyan.chat.conversation import Message, Reasoning, Text, ToolCall, ToolResult
from banyan.protocol.messages import RequestError

HELLO = [{"role": "user", "content": "Hello"}]


def decode(messages=HELLO, **fields):
    return ChatBody.parse({"messages": messages, **fields}).conversation()


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking_token_budget": 0}, 0),
        ({"custom_params": {"thinking_budget": 7}}, 7),
        ({"thinking_token_budget": -1}, None),
    ],
)
def test_thinking_budget_in_either_spelling(fields, budget):
    assert decode(**fields).reasoning_budget == budget


@pytest.mark.parametrize("budget", [-2, "7", 2**40])
def test_bad_thinking_budget_is_named(budget):
    with pytest.raises(RequestError, match="custom_params.thinking_budget"):
        decode(custom_params={"thinking_budget": budget})


@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "low"}, None, "low"),
        ({"reasoning": {"effort": "high"}}, None, "high"),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"thinking": {"type": "enabled"}}, True, None),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"enable_thinking": False}, False, None),
    ],
)
def test_each_spelling_of_thinking_and_effort_counts(fields, thinking, effort):
    conversation = decode(**fields)
    assert (conversation.thinking, conversation.reasoning_effort) == (thinking, effort)


def test_reasoning_and_older_function_calls_in_the_history_are_kept_in_order():
    call = {"name": "add", "arguments": {"a": 1}}
    messages = [
        {"role": "assistant", "reasoning": "hm", "content": "On it.", "function_call": call},
        {"role": "function", "name": "add", "content": "1"},
    ]
    assert decode(messages).messages == [
        Message("assistant", [Reasoning("hm"), Text("On it."), ToolCall("", "add", '{"a": 1}')]),
        Message("tool", [ToolResult("", "1")], "add"),
    ]
