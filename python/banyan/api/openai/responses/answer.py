"""Words a Reply as a response: an output item for each block."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from banyan.api.answer import error_body
from banyan.api.body import Json
from banyan.api.named_events import NamedEventsAnswer
from banyan.api.openai.responses.items import full_name, item_id, text_part
from banyan.api.openai.responses.request import ResponsesBody
from banyan.api.service import Service
from banyan.chat.events import Delta, End, Start
from banyan.chat.reply import Reply, Update
from banyan.protocol.messages import RequestError

# A kind of block -> its item's type and first fields, and the name of its text in events and parts.
_KINDS: dict[str, tuple[str, Json, str]] = {
    "text": ("message", {"role": "assistant", "content": []}, "output_text"),
    "reasoning": ("reasoning", {"summary": [], "content": []}, "reasoning_text"),
    "tool_call": ("function_call", {"arguments": ""}, "function_call_arguments"),
}


class ResponseAnswer(NamedEventsAnswer):
    """The whole response is what the stream's events add up to, and is built by the same code."""

    def __init__(
        self,
        service: Service,
        body: ResponsesBody,
        reply: Reply,
        response_id: str,
        store: Callable[[Json], Awaitable[None]] | None,
    ) -> None:
        super().__init__(reply, body.stream)
        reply.labels = [response_id]
        self._choice, self._store = reply.choices[0], store
        self._namespaced = {
            full_name(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function, _ in body.functions()
            if namespace and function.name
        }
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": service.name_for(reply),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": store is not None,
            "temperature": self._choice.request.sampling.temperature,
            "top_p": self._choice.request.sampling.top_p,
            **body.echo(),
        }
        self._items: list[Json] = []  # those that have ended
        self._item: Json = {}  # the open one, as it began
        self._place: Json = {}  # the fields that point an event at the open item
        self._pieces: list[str] = []
        self._events_read = self._events_sent = 0

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def encode(self, update: Update) -> list[Json]:
        return self._catch_up()

    async def settle(self) -> None:
        self._catch_up()
        reason = self._choice.finish_reason()
        if reason == "length":
            ending: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif reason == "abort":
            ending = {"status": "cancelled"}
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        response = self._response | ending | {"output": self._items, "usage": self._usage()}
        if self._store:
            await self._store(response)
        self._response = response

    def whole(self) -> Json:
        return self._response

    def closing(self) -> list[Json]:
        name = "completed" if self._response["status"] == "completed" else "incomplete"
        return [self._event(name, response=self._response)]

    def failure(self, error: RequestError) -> list[Json]:
        """Some clients watch for the failed response, and OpenAI's SDKs raise on a chunk that has `error`."""
        details = {"code": "server_error", "message": error.message}
        response = self._response | {"status": "failed", "error": details, "output": self._items}
        failed = self._event("failed", response=response)
        return [
            failed,
            self._event("", **details, param=error.param, error=error_body(error)["error"]) | {"type": "error"},
        ]

    def _event(self, name: str, /, **fields: Any) -> Json:
        self._events_sent += 1
        return {"type": f"response.{name}", "sequence_number": self._events_sent - 1, **fields}

    def _catch_up(self) -> list[Json]:
        events, chunks = self._choice.events, []
        while self._events_read < len(events):
            event = events[self._events_read]
            self._events_read += 1
            if isinstance(event, Delta):
                self._pieces.append(event.text)
                chunks.append(self._event(f"{_KINDS[event.kind][2]}.delta", **self._place, delta=event.text))
                if event.kind == "text":
                    chunks[-1]["logprobs"] = []
            elif isinstance(event, Start):
                chunks += self._start(event)
            else:
                chunks += self._end(event, is_last=self._events_read == len(events))
        return chunks

    def _start(self, start: Start) -> list[Json]:
        kind, fields, part = _KINDS[start.kind]
        self._item = {"id": item_id(kind, self._response["id"], start.index), "type": kind, "status": "in_progress"}
        self._item |= fields
        self._place, self._pieces = {"item_id": self._item["id"], "output_index": start.index}, []
        added = self._event("output_item.added", output_index=start.index, item=self._item)
        if start.kind == "tool_call":
            self._item |= {"call_id": start.id, "name": start.name} | self._namespaced.get(start.name, {})
            return [added]
        self._place["content_index"] = 0
        return [added, self._event("content_part.added", **self._place, part=text_part(part, ""))]

    def _end(self, end: End, is_last: bool) -> list[Json]:
        text, name = "".join(self._pieces), _KINDS[end.kind][2]
        if end.kind == "tool_call":
            item, complete = self._item | {"arguments": text}, end.complete
            chunks = [self._event(f"{name}.done", **self._place, name=item["name"], arguments=text)]
        else:
            part, finish = text_part(name, text), self._choice.finish
            item, complete = self._item | {"content": [part]}, not (is_last and finish and finish.reason != "stop")
            chunks = [
                self._event(f"{name}.done", **self._place, text=text)
                | ({"logprobs": []} if end.kind == "text" else {}),
                self._event("content_part.done", **self._place, part=part),
            ]
        item["status"] = "completed" if complete else "incomplete"
        self._items.append(item)
        return [*chunks, self._event("output_item.done", output_index=end.index, item=item)]

    def _usage(self) -> Json:
        usage = self.reply.usage()
        cached = usage.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
