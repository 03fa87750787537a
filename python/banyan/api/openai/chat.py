"""/v1/chat/completions."""

from dataclasses import dataclass, field

from pydantic import Field

from banyan.api.body import Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.common import ChoicesAnswer, ChoicesBody
from banyan.api.openai.conversation import MAX_MESSAGES, ChatMessage, ConversationFields
from banyan.api.service import Service
from banyan.api.text_files import load_uploads
from banyan.chat.conversation import Reasoning, Text, ToolCall
from banyan.chat.events import Delta, End, Event, Start
from banyan.chat.reply import Choice, Reply, Update
from banyan.protocol.messages import RequestError


class ChatBody(ChoicesBody, ConversationFields):
    REFUSED = {
        **ChoicesBody.REFUSED,
        **ConversationFields.REFUSED,
        "audio": "The output is text.",
        "web_search_options": "Offer a search function in `tools`.",
        "echo": "Use /v1/completions.",
        "add_special_tokens": "The chat template writes them.",
        "task": "Use `chat_template_kwargs`.",
    }

    messages: Items[ChatMessage] = Field(max_length=MAX_MESSAGES)
    input_ids: Items[int] | None = None  # the prompt, in place of what the template would make of `messages`
    modalities: Items[str] = []
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    stream_reasoning: bool = True


@dataclass(slots=True)
class _StreamState:
    """What one choice's stream has told the client."""

    opened: bool = False
    has_text: bool = False
    calls: int = 0
    held_reasoning: list[str] = field(default_factory=list)


class ChatAnswer(ChoicesAnswer):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, reply: Reply) -> None:
        super().__init__(service, body, reply, body.top_logprobs)
        self._has_logprobs = body.logprobs
        self._includes_reasoning = body.include_reasoning
        self._streams_reasoning = body.stream_reasoning
        self._states = [_StreamState() for _ in reply.choices]

    def whole(self) -> Json:
        whole = super().whole()
        first = self.reply.choices[0]
        if self._returns_prompt_ids:
            whole["prompt_token_ids"] = self._prompt_ids(first)
        if self._prompt_top is not None:
            whole["prompt_logprobs"] = self._logprob_formatter.prompt(self, first, self._prompt_top)
        return whole

    def content(self, choice: Choice) -> Json:
        blocks = choice.blocks()
        calls = [_call(block.id, block.name, block.arguments) for block in blocks if isinstance(block, ToolCall)]
        text = "".join(block.text for block in blocks if isinstance(block, Text))
        message: Json = {"role": "assistant", "content": None if calls and not text else text, "refusal": None}
        reasoning = "".join(block.text for block in blocks if isinstance(block, Reasoning))
        if reasoning and self._includes_reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprob_formatter.chat(self, choice.logprobs) if self._has_logprobs else None
        content = {"message": message, "logprobs": logprobs}
        return content | {"response_token_ids": choice.token_ids} if self._returns_ids else content

    def encode(self, update: Update) -> list[Json]:
        choice = update.choice
        output = update.output
        state = self._states[choice.index]
        deltas = self._deltas(state, update.events)
        if not deltas and (output.logprobs or self._returns_ids):
            deltas = [{}]
        entries: list[Json] = [
            {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if output.logprobs:
            entries[0]["logprobs"] = self._logprob_formatter.chat(self, output.logprobs)
        if self._returns_ids:
            entries[0]["token_ids"] = output.token_ids
        if output.finish is not None:
            last = {} if state.has_text or state.calls else {"content": ""}
            entries.append({"index": choice.index, "delta": last, "logprobs": None, **self._ending(choice)})
        chunks = [self._chunk(entry) for entry in entries]
        if not state.opened:
            state.opened = True
            chunks.insert(0, self._first_chunk(choice, state))
        return chunks

    def _first_chunk(self, choice: Choice, state: _StreamState) -> Json:
        delta = {"role": "assistant", "content": "" if state.has_text else None}
        entry: Json = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        chunk = self._chunk(entry)
        if self._returns_prompt_ids:  # SGLang's clients read them from the choice, and vLLM's from the chunk
            entry["prompt_token_ids"] = self._prompt_ids(choice)
            chunk["prompt_token_ids"] = self._prompt_ids(choice)
        return chunk

    def _deltas(self, state: _StreamState, events: list[Event]) -> list[Json]:
        """A delta for each block that the events touch, so blocks keep their order and a call has one entry."""
        deltas: list[Json] = []
        pieces: list[str] = []
        start: Start | None = None
        for position, event in enumerate(events, 1):
            if isinstance(event, Delta):
                pieces.append(event.text)
            elif isinstance(event, Start):
                start = event
            ends_block = isinstance(event, End)
            if not ends_block and position < len(events):
                continue
            text = "".join(pieces)
            if event.kind == "text":
                delta = {"content": text} if text else None
                state.has_text |= bool(text)
            elif event.kind == "reasoning":
                delta = self._reasoning_delta(state, text, ends_block)
            else:
                delta = _call_delta(state, start, text)
            if delta:
                deltas.append(delta)
            pieces = []
            start = None
        return deltas

    def _reasoning_delta(self, state: _StreamState, text: str, ends_block: bool) -> Json | None:
        if not self._streams_reasoning:
            state.held_reasoning.append(text)
            if not ends_block:
                return None
            text = "".join(state.held_reasoning)
            state.held_reasoning = []
        if not (text and self._includes_reasoning):
            return None
        return {"reasoning_content": text, "reasoning": text}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(state: _StreamState, start: Start | None, arguments: str) -> Json | None:
    """A call's first delta has its id and name, and the later ones only more of its arguments."""
    if start is not None:
        state.calls += 1
        fields = _call(start.id, start.name, arguments)
    elif arguments:
        fields = {"function": {"arguments": arguments}}
    else:
        return None
    return {"tool_calls": [{"index": state.calls - 1, **fields}]}


async def chat_completions(service: Service, body: ChatBody) -> ChatAnswer:
    """Answers a conversation."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if set(body.modalities) - {"text"}:
        raise RequestError("`modalities` may hold only `text`. No other output is supported.", "modalities")
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    options = body.options(
        service,
        max_tokens=getattr(body, limit_field),
        logprobs=body.wanted_logprobs(service, body.top_logprobs if body.logprobs else None),
        truncation=body.truncation(),
        names={"max_tokens": limit_field} | body.logprob_names("top_logprobs"),
    )
    if body.input_ids is not None and not body.messages:  # a conversation needs a message, though it is not rendered
        body.messages = [ChatMessage(role="user", content="")]
    await load_uploads(service, await service.lane.run_or_inline(body.files))
    conversation = await service.lane.run_or_inline(lambda: body.conversation(body.output_format()))
    reply = await service.chat(conversation, options, body.input_ids)
    return ChatAnswer(service, body, reply)


ENDPOINT = Endpoint(("/v1/chat/completions",), ChatBody, chat_completions)
