"""Stored items as the messages of a Conversation."""

import json

from banyan.api.body import Json
from banyan.api.late_tools import describe_loaded
from banyan.api.openai.responses.parts import blocks_of, unpack_reasoning
from banyan.api.openai.responses.tools import INPUT, SEARCH, ResponsesToolset, full_name, offers_in
from banyan.chat.conversation import Block, Message, Reasoning, Text, ToolCall, ToolResult
from banyan.media.parts import Media

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def to_messages(items: list[tuple[Json, str]], toolset: ResponsesToolset) -> list[Message]:
    """Each item comes with its path in the body. The items of one turn of the model's become one message."""
    answered = {item.get("call_id") for item, _ in items if item["type"] in _RESULTS}
    messages: list[Message] = []
    previous_type = None
    for item, where in items:
        follows_message = previous_type == item["type"] == "message"
        previous_type = item["type"]
        if item["type"] in _CALLS and item["status"] == "incomplete" and item["call_id"] not in answered:
            continue  # it was cut off or malformed, so it was never a call
        if item["type"] == "configuration_update" or item["id"] in toolset.opening_items:
            continue
        is_new = item is items[-1][0] and where.startswith("input")
        message = _message(item, where, is_new)
        same_turn = messages and messages[-1].role == message.role == "assistant"
        if same_turn and not follows_message:
            messages[-1].blocks.extend(message.blocks)
        elif message.blocks or item["type"] == "message":
            messages.append(message)
    return messages


def _message(item: Json, where: str, is_new: bool) -> Message:
    kind = item["type"]
    if kind in _CALLS:
        return Message("assistant", [_call(item)])
    if kind in _RESULTS:
        return Message("tool", [_result(item, where)])
    if kind == "reasoning":
        return Message("assistant", _reasoning(item))
    if kind == "additional_tools":
        return Message("developer", [Text(_loaded(item, where))])
    blocks = blocks_of(item["content"], f"{where}.content", is_new)
    if kind == "agent_message":
        return Message("user", [Text(f"Message from {item['author']} to {item['recipient']}:\n"), *blocks])
    return Message(item["role"], blocks)


def _call(item: Json) -> ToolCall:
    name = SEARCH if item["type"] == "tool_search_call" else full_name(item.get("namespace"), item["name"])
    arguments = item.get("arguments") or ""
    if item["type"] == "custom_tool_call":
        arguments = {INPUT: item["input"]}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(item["call_id"] or "", name, arguments)


def _result(item: Json, where: str) -> ToolResult:
    call_id = item.get("call_id") or ""
    if item["type"] == "tool_search_output":
        return ToolResult(call_id, _loaded(item, where))
    if isinstance(item["output"], str):
        return ToolResult(call_id, item["output"])
    blocks = blocks_of(item["output"], f"{where}.output")
    text = "\n".join(block.text for block in blocks if isinstance(block, Text))
    return ToolResult(call_id, text, tuple(block for block in blocks if isinstance(block, Media)))


def _loaded(item: Json, where: str) -> str:
    return describe_loaded(offer.shown for offer in offers_in(item, where))


def _reasoning(item: Json) -> list[Block]:
    """Clients keep different fields of the item. The first that has the text counts."""
    content = "".join(part["text"] for part in item["content"])
    summary = "".join(part["text"] for part in item["summary"])
    text = content or unpack_reasoning(item.get("encrypted_content") or "") or summary
    return [Reasoning(text)] if text else []
