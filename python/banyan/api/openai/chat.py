"""/v1/chat/completions."""

from dataclasses import dataclass, field

from pydantic import Field

from banyan.api.body import Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.common import ChoicesAnswer, GenerationBody, ending
from banyan.api.openai.conversation import MAX_MESSAGES, ChatMessage, ConversationFields
from banyan.api.service import Service
from banyan.api.text_files import load_uploads
from banyan.chat.conversation import Reasoning, Text, ToolCall
from banyan.chat.events import Delta, Event, Start
from banyan.chat.reply import Choice, Reply, Update
from banyan.protocol.messages import Logprobs, RequestError, TokenLogprob
from banyan.text.vocabulary import Vocabulary


class ChatBody(GenerationBody, ConversationFields):
    REFUSED = {
        **GenerationBody.REFUSED,
        **ConversationFields.REFUSED,
        "audio": "The output is text.",
        "web_search_options": "Offer a search function in `tools`.",
        "echo": "Use /v1/completions.",
    }

    messages: Items[ChatMessage] = Field(max_length=MAX_MESSAGES)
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
        super().__init__(service, body, reply)
        self._vocabulary = service.vocabulary
        self._has_logprobs = body.logprobs
        self._includes_reasoning, self._streams_reasoning = body.include_reasoning, body.stream_reasoning
        self._progress = [_Progress() for _ in reply.choices]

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
        content = {"message": message, "logprobs": self._logprobs(choice.logprobs) if self._has_logprobs else None}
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
            entries[0]["logprobs"] = self._logprobs(output.logprobs)
        if self._returns_ids:
            entries[0]["token_ids"] = output.token_ids
        if not progress.opened:
            progress.opened = True
            entries.insert(0, self._role(choice, progress))
        if output.finish is not None:
            last = {} if progress.has_text or progress.calls else {"content": ""}
            entries.append({"index": choice.index, "delta": last, "logprobs": None, **ending(choice)})
        return [self._chunk(entry) for entry in entries]

    def _role(self, choice: Choice, progress: _Progress) -> Json:
        delta = {"role": "assistant", "content": "" if progress.has_text else None}
        entry: Json = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return entry | {"prompt_token_ids": choice.request.token_ids} if self._returns_ids else entry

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

    def _logprobs(self, records: list[TokenLogprob]) -> Json:
        vocabulary = self._vocabulary
        content = [
            _token(vocabulary, record.token_id, record.logprob)
            | {"top_logprobs": [_token(vocabulary, *other) for other in record.top]}
            for record in records
        ]
        return {"content": content, "refusal": None}


def _token(vocabulary: Vocabulary, token_id: int, logprob: float) -> Json:
    return {"token": vocabulary.text(token_id), "logprob": logprob, "bytes": list(vocabulary[token_id])}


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
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    options = body.options(
        service,
        max_tokens=getattr(body, limit),
        logprobs=Logprobs(body.top_logprobs) if body.logprobs else None,
        names={"max_tokens": limit},
    )
    await load_uploads(service, body.files())
    return ChatAnswer(service, body, await service.chat(body.conversation(body.output_format()), options))


ENDPOINT = Endpoint(("/v1/chat/completions",), ChatBody, chat_completions)
