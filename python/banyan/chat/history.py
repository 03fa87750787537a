"""Repairs a conversation's history, so that a template accepts it and shows all of it.

Clients send their whole history with every request, so one refusal would end a conversation for good. Each repair
follows from what the template's trials found, and depends on no later message where it can help it, so that the
prompt of one request stays the cached prefix of the next.

If the history has:

- results in another order than their calls, they are matched by id and put in the calls' order;
- a call with no result, it gets _NO_RESULT;
- a result with no call, it becomes the user's text;
- arguments that are not a JSON object, they stay text, or become {"invalid_json": TEXT} where an object is needed;
- an image that the model cannot read, a note takes its place.

If the template:

- lists no tools, they are described in the system message (shown_tools.py mends a listing that loses fields);
- shows no past calls, or has an unknown format, calls and results are written as text;
- wants arguments as a string or content as parts, it gets that shape;
- shows one call a message, parallel calls are split, and each is followed by its result;
- hides or misplaces text that comes with a call, that text goes before the call;
- does not name `developer`, it gets `system`;
- has no place for a system message, or moves a late one, that joins the result or the user's message beside it;
- needs alternating roles, neighbours of one role are joined, and _ACKNOWLEDGEMENT parts a result from the user;
- needs a user to speak first, the user says _OPENING;
- refuses a blank message, that is left out, or becomes _NO_TEXT;
- still refuses, prompt.py hides the tags in the messages from it, and then gives it only text.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

import msgspec

from banyan.chat.call_ids import id_in_prompt
from banyan.chat.conversation import Block, Message, Reasoning, Text, ToolCall, ToolResult
from banyan.chat.formats import CallFormat
from banyan.chat.learning.support import CallSupport, TemplateSupport
from banyan.chat.learning.trials import with_reasoning
from banyan.chat.marks import PromptMarks
from banyan.chat.template import Json, as_parts
from banyan.chat.tool_text import write_calls, write_result
from banyan.frontend.json_limits import excess
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError
from banyan.text.surrogates import replace_lone_surrogates

_INSTRUCTION_ROLES = ("system", "developer")
_NO_TEXT = "(no text)"
_NO_RESULT = "(no result)"
_OPENING = "Begin."
_ACKNOWLEDGEMENT = "I have the results."


@dataclass
class _PastCall:
    id: str
    name: str
    source: str
    arguments: Json | None  # None if the source is not a JSON object
    result: str | None = None
    instructions: list[str] = field(default_factory=list)  # the system messages that are shown with the result

    def shown_result(self) -> str:
        return "\n\nSystem message:\n".join([self.result or "", *self.instructions])

    def as_object(self) -> Json:
        return {"invalid_json": self.source} if self.arguments is None else self.arguments


@dataclass
class _Turn:
    role: str
    text: str
    name: str | None = None
    reasoning: str = ""
    calls: list[_PastCall] = field(default_factory=list)
    moved: bool = False  # it had another role, and so merges with a neighbour that has its new one


def without_media(messages: list[Message], continues: bool) -> list[Message]:
    """For a model that reads only text. An image is refused only where its sender can still take it out."""
    settled = messages[:-1] if continues else messages
    for message in reversed(settled):
        if message.role == "assistant":
            break
        if message.role == "user":
            for block in message.blocks:
                if isinstance(block, Media):
                    raise block.refusal()
            break
    return [replace(message, blocks=[_without_media(block) for block in message.blocks]) for message in messages]


def _without_media(block: Block) -> Block:
    def notice(media: Media) -> str:
        return f"\n[This {media.kind} is left out, because the model reads only text.]\n"

    if isinstance(block, Media):
        return Text(notice(block))
    if isinstance(block, ToolResult) and block.media:
        return replace(block, text=block.text + "".join(map(notice, block.media)), media=())
    return block


class History:
    """Arranges conversations for one template. `calls` is the format in which its model writes them."""

    def __init__(self, support: TemplateSupport, calls: CallFormat) -> None:
        self._support = support
        self._format = calls

    def arrange(self, messages: list[Message], tool_listing: str, awaits_reply: bool, marks: PromptMarks) -> list[Json]:
        """The messages for the template. `tool_listing` joins the system message."""
        turns = self._pair_results(messages)
        _fill_missing_results(turns, awaits_reply)
        if tool_listing:
            position = 1 if turns[0].role in _INSTRUCTION_ROLES else 0
            turns.insert(position, _Turn("system", tool_listing, moved=True))
        if self._support.calls is None:
            turns = self._write_calls_as_text(turns)
        elif not self._support.calls.parallel:
            turns = _one_call_a_turn(turns)
        turns = self._fill_blanks(turns)
        turns = self._place_instructions(turns)
        turns = self._join_neighbours(turns)
        turns = self._add_missing_turns(turns)
        arranged = [message for turn in turns for message in self._messages(turn, marks)]
        if self._support.needs_reasoning:
            arranged = [with_reasoning(message) for message in arranged]
        return [as_parts(message) for message in arranged] if self._support.content_parts else arranged

    def _pair_results(self, messages: list[Message]) -> list[_Turn]:
        """Gives each result to its call, since most templates match them by position. One with no call is text."""
        turns: list[_Turn] = []
        unanswered: dict[str, deque[_PastCall]] = {}  # by the client's id, which a later turn may use again
        count = 0
        for message in messages:
            results = [block for block in message.blocks if isinstance(block, ToolResult)]
            for result in results:
                if call := _next_unanswered(unanswered.get(result.call_id, deque())):
                    call.result = result.text
                else:
                    turns.append(_Turn("user", write_result(message.name, result.text), moved=True))

            turn = _text_and_reasoning(message)
            made: dict[str, deque[_PastCall]] = defaultdict(deque)
            for block in message.blocks:
                if isinstance(block, ToolCall):
                    source = block.arguments.strip() or "{}"
                    call_id = id_in_prompt(self._format, block.id, block.name, count)
                    turn.calls.append(_PastCall(call_id, block.name, source, _decode_arguments(block, source)))
                    for key in {block.id, ""}:  # a result with no id answers the latest calls in their order
                        made[key].append(turn.calls[-1])
                    count += 1
            if turn.calls and message.role != "assistant":
                raise RequestError(f"A {message.role} message cannot hold tool calls.", "messages")
            unanswered |= made
            if turn.text or turn.calls or not results:
                turns.append(turn)
        return turns

    def _write_calls_as_text(self, turns: list[_Turn]) -> list[_Turn]:
        written: list[_Turn] = []
        previous: list[tuple[str, Json, str | None]] = []
        for turn in turns:
            if not turn.calls:
                written.append(turn)
                previous = []
                continue
            calls = write_calls(self._format, [(call.name, call.as_object()) for call in turn.calls])
            written.append(replace(turn, text=f"{turn.text}\n{calls}" if turn.text else calls, calls=[]))
            outcomes = [(call.name, call.as_object(), call.result) for call in turn.calls]
            repeats = outcomes == previous
            for call in turn.calls:
                if call.result is not None:
                    text = write_result(call.name, call.result, repeats=repeats)
                    written.append(_Turn("user", text, moved=True))
            previous = outcomes
        return written

    def _fill_blanks(self, turns: list[_Turn]) -> list[_Turn]:
        """A blank turn that the template refuses is left out, unless that would lose the user's turn or reasoning."""
        allowed = self._support.blank_roles
        kept = []
        for turn in turns:
            for call in turn.calls:
                if call.result is not None and not call.result.strip() and "tool" not in allowed:
                    call.result = _NO_TEXT
            if turn.text.strip() or turn.calls or turn.role in allowed:
                kept.append(turn)
            elif turn.role == "user" or turn.reasoning:
                kept.append(replace(turn, text=_NO_TEXT))
        return kept

    def _place_instructions(self, turns: list[_Turn]) -> list[_Turn]:
        """Instructions that the template has no place for join the result or the user's message beside them."""
        support = self._support
        placed: list[_Turn] = []
        leading = True
        for turn in turns:
            leading = leading and turn.role in _INSTRUCTION_ROLES
            if turn.role not in _INSTRUCTION_ROLES:
                placed.append(turn)
                continue
            role = turn.role if support.developer else "system"
            stays = role in support.later_roles
            has_own_message = support.system if leading else stays
            may_follow_result = stays and support.calls is not None and support.calls.system_after_result
            if leading and placed and (turn.moved or not stays):
                placed.append(replace(turn, role=placed[-1].role, moved=True))
            elif placed and placed[-1].calls and support.calls and not may_follow_result:
                # A user's turn here would end the loop of tool calls, and templates drop an ended loop's reasoning.
                placed[-1].calls[-1].instructions.append(turn.text)
            elif has_own_message:
                placed.append(replace(turn, role=role))
            else:
                placed.append(replace(turn, role="user", moved=True))
        return placed

    def _join_neighbours(self, turns: list[_Turn]) -> list[_Turn]:
        may_repeat = self._support.repeated_roles | self._support.later_roles
        runs: list[list[_Turn]] = []
        for turn in turns:
            last = runs[-1][-1] if runs else None
            if last is None or last.role != turn.role or last.calls:
                runs.append([turn])
            elif turn.moved or last.moved or turn.role not in may_repeat:
                runs[-1].append(turn)
            else:
                runs.append([turn])
        return [run[0] if len(run) == 1 else _joined(run) for run in runs]

    def _add_missing_turns(self, turns: list[_Turn]) -> list[_Turn]:
        support = self._support
        start = next((index for index, turn in enumerate(turns) if turn.role not in _INSTRUCTION_ROLES), len(turns))
        lacks_user = not any(turn.role == "user" for turn in turns)
        starts_with_reply = start < len(turns) and turns[start].role == "assistant"
        if (
            not turns
            or (lacks_user and not support.without_user)
            or (starts_with_reply and not support.assistant_first)
        ):
            turns = [*turns[:start], _Turn("user", _OPENING), *turns[start:]]
        if support.calls is None or support.calls.user_after_result:
            return turns
        completed: list[_Turn] = []
        for turn in turns:
            if turn.role == "user" and completed and completed[-1].calls:
                completed.append(_Turn("assistant", _ACKNOWLEDGEMENT))
            completed.append(turn)
        return completed

    def _messages(self, turn: _Turn, marks: PromptMarks) -> list[Json]:
        message: Json = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.reasoning and self._support.reasoning_key:
            message[self._support.reasoning_key] = turn.reasoning
        if not turn.calls or self._support.calls is None:
            return [message]
        results = [
            {"role": "tool", "content": call.shown_result(), "name": call.name, "tool_call_id": call.id}
            for call in turn.calls
            if call.result is not None
        ]
        return [*self._calling_messages(turn, message, self._support.calls, marks), *results]

    def _calling_messages(self, turn: _Turn, message: Json, support: CallSupport, marks: PromptMarks) -> list[Json]:
        calls = [support.style.call(call.id, call.name, _shown_arguments(call, support)) for call in turn.calls]
        calling = message | {"content": support.style.no_content, "tool_calls": calls}
        reasoning_key = self._support.reasoning_key
        if not turn.text:
            return [calling]
        if support.text == "apart":
            return [{"role": "assistant", "content": turn.text}, calling]
        if support.text == "inserted":
            first = calls[0]["function"]
            first["name"] = marks.text_before(self._format.first_markup, turn.text) + first["name"]
            return [calling]
        if turn.reasoning and reasoning_key and not support.text_with_reasoning:
            return [calling | {reasoning_key: f"{turn.reasoning}\n\n{turn.text}"}]
        return [calling | {"content": turn.text}]


def _text_and_reasoning(message: Message) -> _Turn:
    text = "".join(block.text for block in message.blocks if isinstance(block, Text))
    reasoning = "".join(block.text for block in message.blocks if isinstance(block, Reasoning))
    if message.role == "tool":
        return _Turn("user", text, moved=True)
    return _Turn(message.role, text, message.name, reasoning)


def _next_unanswered(waiting: deque[_PastCall]) -> _PastCall | None:
    while waiting:
        call = waiting.popleft()
        if call.result is None:
            return call
    return None


def _decode_arguments(call: ToolCall, source: str) -> Json | None:
    if too_much := excess(source):  # escapes can hide them from the body's own check
        raise RequestError(f"The arguments of the past call {call.id!r} to {call.name!r} have {too_much}.", "messages")
    try:
        return msgspec.json.decode(replace_lone_surrogates(source.encode()), type=Json)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _shown_arguments(call: _PastCall, support: CallSupport) -> Json | str:
    if call.arguments is None:
        return call.source if support.raw_arguments else call.as_object()
    return call.source if support.style.text_arguments else call.arguments


def _fill_missing_results(turns: list[_Turn], awaits_reply: bool) -> None:
    """Without a result of its own, a call would take the next call's."""
    for turn in turns:
        is_open = turn is turns[-1] and not awaits_reply and all(call.result is None for call in turn.calls)
        for call in turn.calls:
            if call.result is None and not is_open:
                call.result = _NO_RESULT


def _one_call_a_turn(turns: list[_Turn]) -> list[_Turn]:
    split = []
    for turn in turns:
        split.append(replace(turn, calls=turn.calls[:1]))
        split += [_Turn("assistant", "", calls=[call]) for call in turn.calls[1:]]
    return split


def _joined(run: list[_Turn]) -> _Turn:
    text = "\n\n".join(turn.text for turn in run if turn.text)
    reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning)
    return replace(run[-1], text=text, reasoning=reasoning)
