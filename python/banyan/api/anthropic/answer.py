"""Formats a Reply, or an error, as Anthropic's API does."""

import re
import secrets

import orjson

from banyan.api.anthropic.request import NO_THREADS, MessagesBody
from banyan.api.body import Json
from banyan.api.named_events import NamedEventsAnswer
from banyan.api.service import Service
from banyan.chat.conversation import Reasoning, Text, ToolCall
from banyan.chat.events import Delta, End, Start
from banyan.chat.reply import Reply, Update
from banyan.protocol.messages import RequestError

SIGNATURE = "unsigned"  # some clients drop thinking whose signature is empty

_SIZES = re.compile(r"(?P<prompt>\d[\d,]*) tokens.*maximum context length is (?P<limit>\d+)")

# A kind of block -> the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    message = _too_long(error.message) if error.code == "context_length_exceeded" else error.message
    fields: Json = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message}
    if error.code == NO_THREADS:
        fields["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": fields}


def _too_long(message: str) -> str:
    """Agents look for Anthropic's words, and read from its two numbers how much they have to drop."""
    sizes = _SIZES.search(message)
    if sizes is None:
        return f"prompt is too long: {message}"
    limit = int(sizes["limit"])
    needed = max(int(sizes["prompt"].replace(",", "")), limit + 1)  # a prompt that fills the context needs one more
    return f"prompt is too long: {needed} tokens > {limit} maximum. {message}"


class MessageAnswer(NamedEventsAnswer):
    def __init__(self, service: Service, body: MessagesBody, reply: Reply) -> None:
        super().__init__(reply, body.stream)
        self._choice = reply.choices[0]
        self._was_cut_to_fit = self._choice.request.sampling.max_tokens != body.max_tokens
        reply.labels = [f"msg_{secrets.token_hex(16)}"]
        self._envelope: Json = {
            "id": reply.labels[0],
            "type": "message",
            "role": "assistant",
            # Claude Code sends past thinking back only to the model that it believes to have written it.
            "model": body.model or service.name_for(reply),
        }

    def whole(self) -> Json:
        # `input` has to be an object, and making one out of a broken call would invent a call.
        broken = {event.index for event in self._choice.events if isinstance(event, End) and not event.complete}
        content = [_block(block) for index, block in enumerate(self._choice.blocks()) if index not in broken]
        return {**self._envelope, "content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> list[Json]:
        message: Json = {
            **self._envelope,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return [{"type": "message_start", "message": message}]

    def encode(self, update: Update) -> list[Json]:
        chunks: list[Json] = []
        for event in update.events:
            if isinstance(event, Delta):
                kind, field = _DELTAS[event.kind]
                chunks.append(_delta(event.index, {"type": kind, field: event.text}))
            elif isinstance(event, Start):
                chunks.append(
                    {"type": "content_block_start", "index": event.index, "content_block": _empty_block(event)}
                )
            else:
                if event.kind == "reasoning":
                    chunks.append(_delta(event.index, {"type": "signature_delta", "signature": SIGNATURE}))
                chunks.append({"type": "content_block_stop", "index": event.index})
        return chunks

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: RequestError) -> list[Json]:
        return [error_body(error)]

    def _stop(self) -> Json:
        reason = self._choice.finish_reason()
        matched = self._choice.finish and self._choice.finish.matched
        if reason == "abort":
            raise RequestError("The request was aborted.", status=500)  # Anthropic has no stop reason for it
        if reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if reason == "length" and self._was_cut_to_fit:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.reply.usage()
        cached = usage.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block(block: Text | Reasoning | ToolCall) -> Json:
    if isinstance(block, ToolCall):
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": orjson.Fragment(block.arguments)}
    if isinstance(block, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    return {"type": "text", "text": block.text}


def _empty_block(start: Start) -> Json:
    if start.kind == "tool_call":
        return _block(ToolCall(start.id, start.name, "{}"))
    if start.kind == "reasoning":
        return _block(Reasoning("")) | {"signature": ""}
    return _block(Text(""))


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}
