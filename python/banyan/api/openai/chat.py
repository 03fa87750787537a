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
from banyan.chat.events import Delta, Event, Start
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
class _Progress:
    """What one choice's stream has told the client."""

    opened: bool = False
    has_text: bool = False
    calls: int = 0
    held_reasoning: list[str] = field(default_factory=list)


class ChatAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, reply: Reply) -> None:
        super().__init__(service, body, reply, body.top_logprobs)
        self._has_logprobs = body.logprobs
        self._includes_reasoning, self._streams_reasoning = body.include_reasoning, body.stream_reasoning
        self._progress = [_Progress() for _ in reply.choices]

    def whole(self) -> Json:
        whole, first = super().whole(), self.reply.choices[0]
        if self._returns_prompt_ids:
            whole["prompt_token_ids"] = self._prompt_ids(first)
        if self._prompt_top is not None:
            whole["prompt_logprobs"] = self._wording.prompt(self, first, self._prompt_top)
        return whole

    def content(self, choice: Choice) -> Json:
        blocks = choice.blocks()
        calls = [_call(block.id, block.name, block.arguments) for block in blocks if isinstance(block, ToolCall)]
        text = "".join(block.text for block in blocks if isinstance(block, Text))
        message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        reasoning = "".join(block.text for block in blocks if isinstance(block, Reasoning))
        if reasoning and self._includes_reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._wording.chat(self, choice.logprobs) if self._has_logprobs else None
        content = {"message": message, "logprobs": logprobs}
        return content | {"response_token_ids": choice.token_ids} if self._returns_ids else content

    def encode(self, update: Update) -> list[Json]:
        choice, output = update.choice, update.output
        progress = self._progress[choice.index]
        deltas = self._deltas(progress, update.events)
        if not deltas and (output.logprobs or self._returns_ids):
            deltas = [{}]
        entries: list[Json] = [
            {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if output.logprobs:
            entries[0]["logprobs"] = self._wording.chat(self, output.logprobs)
        if self._returns_ids:
            entries[0]["token_ids"] = output.token_ids
        if output.finish is not None:
            last = {} if progress.has_text or progress.calls else {"content": ""}
            entries.append({"index": choice.index, "delta": last, "logprobs": None, **self._ending(choice)})
        chunks = [self._chunk(entry) for entry in entries]
        if not progress.opened:
            progress.opened = True
            chunks.insert(0, self._first_chunk(choice, progress))
        return chunks

    def _first_chunk(self, choice: Choice, progress: _Progress) -> Json:
        delta = {"role": "assistant", "content": "" if progress.has_text else None}
        entry: Json = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        chunk = self._chunk(entry)
        if self._returns_prompt_ids:  # SGLang's clients read them from the choice, and vLLM's from the chunk
            entry["prompt_token_ids"] = self._prompt_ids(choice)
            chunk["prompt_token_ids"] = self._prompt_ids(choice)
        return chunk

    def _deltas(self, progress: _Progress, events: list[Event]) -> list[Json]:
        """A delta for each block that the events touch, so blocks keep their order and a call has one entry."""
        deltas: list[Json] = []
        pieces: list[str] = []
        start: Start | None = None
        for position, event in enumerate(events, 1):
            if isinstance(event, Delta):
                pieces.append(event.text)
                if position < len(events):
                    continue
            elif isinstance(event, Start):
                start = event
                if position < len(events):
                    continue
            text = "".join(pieces)
            if event.kind == "text":
                delta = {"content": text} if text else None
                progress.has_text |= bool(text)
            elif event.kind == "reasoning":
                delta = self._reasoning_delta(progress, text, ends=not isinstance(event, Start | Delta))
            else:
                delta = _call_delta(progress, start, text)
            if delta:
                deltas.append(delta)
            pieces, start = [], None
        return deltas

    def _reasoning_delta(self, progress: _Progress, text: str, ends: bool) -> Json | None:
        if not self._streams_reasoning:
            progress.held_reasoning.append(text)
            if not ends:
                return None
            text, progress.held_reasoning = "".join(progress.held_reasoning), []
        return {"reasoning_content": text, "reasoning": text} if text and self._includes_reasoning else None


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(progress: _Progress, start: Start | None, arguments: str) -> Json | None:
    if start is not None:
        progress.calls += 1
        return {"tool_calls": [{"index": progress.calls - 1, **_call(start.id, start.name, arguments)}]}
    return {"tool_calls": [{"index": progress.calls - 1, "function": {"arguments": arguments}}]} if arguments else None


async def chat_completions(service: Service, body: ChatBody) -> ChatAnswer:
    """Answers a conversation."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if set(body.modalities) - {"text"}:
        raise RequestError("`modalities` may hold only `text`. No other output is supported.", "modalities")
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    options = body.options(
        service,
        max_tokens=getattr(body, limit),
        logprobs=body.wanted_logprobs(service, body.top_logprobs if body.logprobs else None),
        truncation=body.truncation(),
        names={"max_tokens": limit} | body.logprob_names("top_logprobs"),
    )
    if body.input_ids is not None and not body.messages:  # the ids stand for them
        body.messages = [ChatMessage(role="user", content="")]
    await load_uploads(service, await service.lane.decode(body.files))
    conversation = await service.lane.decode(lambda: body.conversation(body.output_format()))
    return ChatAnswer(service, body, await service.chat(conversation, options, body.input_ids))


ENDPOINT = Endpoint(("/v1/chat/completions",), ChatBody, chat_completions)
