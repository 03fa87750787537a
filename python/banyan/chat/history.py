"""Arranges a conversation's messages so that a template shows all of them."""

from collections import deque
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import msgspec

from banyan.chat.call_ids import id_in_prompt
from banyan.chat.conversation import Message, Reasoning, Text, ToolCall, ToolResult
from banyan.chat.formats import CallFormat
from banyan.chat.shapes import CallShape, Json, Shapes, as_parts
from banyan.chat.tool_text import write_calls, write_result
from banyan.frontend.json_limits import excess
from banyan.protocol.messages import RequestError


@dataclass(frozen=True)
class _Call:
    id: str
    name: str
    arguments: dict[str, Any]
    source: str


@dataclass
class _Turn:
    role: str
    text: str
    name: str | None = None
    reasoning: str = ""
    calls: list[_Call] = field(default_factory=list)
    call_id: str = ""  # of a result
    moved: bool = False  # from another role, so it joins a neighbour of its new one


def arrange(messages: list[Message], shapes: Shapes, calls: CallFormat, tool_guide: str = "") -> list[Json]:
    """The messages for a template. `tool_guide` joins the system message."""
    turns = _turns(messages, calls)
    if tool_guide:
        turns.insert(turns[0].role in ("system", "developer"), _Turn("system", tool_guide, moved=True))
    if shapes.calls is None:
        _write_as_text(turns, calls)
    elif not shapes.calls.parallel:
        turns = _one_call_a_turn(turns)
    arranged = [message for turn in _fit_roles(turns, shapes) for message in _messages(turn, shapes)]
    return [as_parts(message) for message in arranged] if shapes.content_parts else arranged


def _turns(messages: list[Message], calls: CallFormat) -> list[_Turn]:
    """A turn for each message, and one for each result."""
    turns: list[_Turn] = []
    made: dict[str, _Call] = {}
    count = 0
    for message in messages:
        turn, results = _Turn(message.role, "", message.name), []
        texts, thoughts = [], []
        for block in message.blocks:
            match block:
                case Text():
                    texts.append(block.text)
                case Reasoning():
                    thoughts.append(block.text)
                case ToolCall():
                    call_id = id_in_prompt(calls, block.id, block.name, count)
                    made[block.id] = _Call(call_id, block.name, _arguments(block), block.arguments.strip() or "{}")
                    turn.calls.append(made[block.id])
                    count += 1
                case ToolResult():
                    call = made.get(block.call_id)
                    call_id = call.id if call else id_in_prompt(calls, block.call_id, message.name or "", count)
                    results.append(_Turn("tool", block.text, call.name if call else message.name, call_id=call_id))
        if turn.calls and message.role != "assistant":
            raise RequestError(f"A {message.role} message cannot hold tool calls.", "messages")
        turn.text, turn.reasoning = "".join(texts), "".join(thoughts)
        turns += results + ([turn] if turn.text or turn.calls or not results else [])
    return turns


def _arguments(call: ToolCall) -> dict[str, Any]:
    subject = f"The arguments of the past call {call.id!r} to {call.name!r}"
    if too_much := excess(call.arguments):  # escapes can hide them from the body's own check
        raise RequestError(f"{subject} have {too_much}.", "messages")
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{subject} must be a JSON object: {error}.", "messages") from error


def _write_as_text(turns: list[_Turn], calls: CallFormat) -> None:
    for turn, following in zip_longest(turns, turns[1:]):
        if turn.calls:
            written = write_calls(calls, [(call.name, call.arguments) for call in turn.calls])
            turn.text, turn.calls = f"{turn.text}\n{written}" if turn.text else written, []
        elif turn.role == "tool":
            turn.text = write_result(turn.name, turn.text, following is None or following.role != "tool")
            turn.role, turn.name, turn.moved = "user", None, True


def _one_call_a_turn(turns: list[_Turn]) -> list[_Turn]:
    """Each call is followed by its own result."""
    pending, split = deque(turns), []
    while pending:
        turn = pending.popleft()
        if len(turn.calls) < 2:
            split.append(turn)
            continue
        results: dict[str, list[_Turn]] = {}
        while pending and pending[0].role == "tool":
            results.setdefault(pending[0].call_id, []).append(pending.popleft())
        first, *others = turn.calls
        turn.calls = [first]
        for single in [turn, *(_Turn("assistant", "", calls=[call]) for call in others)]:
            split += [single, *results.pop(single.calls[0].id, ())]
        split += [result for unclaimed in results.values() for result in unclaimed]
    return split


def _fit_roles(turns: list[_Turn], shapes: Shapes) -> list[_Turn]:
    """Instructions that the template has no place for become part of a user's message."""
    runs: list[list[_Turn]] = []
    for turn in turns:
        if turn.role in ("system", "developer"):
            leads = not runs or (len(runs) == 1 and runs[0][0].role in ("system", "developer"))
            if runs and leads and (turn.moved or not shapes.later_system):
                turn.role, turn.moved = runs[0][0].role, True
            elif not (shapes.system if leads else shapes.later_system):
                turn.role, turn.moved = "user", True
            elif not shapes.developer:
                turn.role = "system"
        last = runs[-1][-1] if runs else None
        joinable = last and last.role == turn.role != "tool" and not last.calls
        if last and joinable and (turn.moved or last.moved or not shapes.repeated_roles):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    for run in runs:
        if len(run) > 1:
            run[-1].text = "\n\n".join(turn.text for turn in run if turn.text)
    return [run[-1] for run in runs]


def _messages(turn: _Turn, shapes: Shapes) -> list[Json]:
    message: Json = {"role": turn.role, "content": turn.text}
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    if turn.reasoning and shapes.reasoning_key:
        message[shapes.reasoning_key] = turn.reasoning
    if not (turn.calls and (shape := shapes.calls)):
        return [message]
    calling = message | {"content": shape.no_content, "tool_calls": [_call(call, shape) for call in turn.calls]}
    if not turn.text:
        return [calling]
    if not shape.with_text:
        return [{"role": "assistant", "content": turn.text}, calling]
    if turn.reasoning and shapes.reasoning_key and not shape.with_text_and_reasoning:
        return [calling | {shapes.reasoning_key: f"{turn.reasoning}\n\n{turn.text}"}]
    return [calling | {"content": turn.text}]


def _call(call: _Call, shape: CallShape) -> Json:
    function = {"name": call.name, "arguments": call.source if shape.text_arguments else call.arguments}
    return {"id": call.id, "type": "function", "function": function}
