"""Formats a Reply as a response, with an output item for each block."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from banyan.api.answer import error_body
from banyan.api.body import Json
from banyan.api.named_events import NamedEventsAnswer
from banyan.api.openai.responses.output import ItemWriter, MessageWriter, ReasoningWriter, call_writer
from banyan.api.openai.responses.request import ResponsesBody
from banyan.api.openai.responses.tools import ResponsesToolset
from banyan.api.service import Service
from banyan.chat.events import Delta, End, Start
from banyan.chat.reply import Reply, Update
from banyan.protocol.messages import RequestError


@dataclass(frozen=True)
class Persistence:
    """What becomes of a response once it has ended."""

    response_id: str
    is_stored: bool
    save: Callable[[Json], Awaitable[None]]


class ResponseAnswer(NamedEventsAnswer):
    """The whole response is what the stream's events add up to, and is built by the same code."""

    def __init__(
        self, service: Service, body: ResponsesBody, reply: Reply, toolset: ResponsesToolset, persistence: Persistence
    ) -> None:
        super().__init__(reply, body.stream)
        reply.labels = [persistence.response_id]
        self._choice = reply.choices[0]
        self._body = body
        self._toolset = toolset
        self._save = persistence.save
        self._response: Json = {
            "id": persistence.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": service.name_for(reply),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": persistence.is_stored,
            "temperature": self._choice.request.sampling.temperature,
            "top_p": self._choice.request.sampling.top_p,
            **body.echo(),
        }
        self._writers: list[ItemWriter] = []  # the last one's item may be open
        self._events_read = 0
        self._events_sent = 0

    def opening(self) -> list[Json]:
        stages = ("response.created", "response.in_progress")
        return self._numbered([{"type": stage, "response": self._response} for stage in stages])

    def encode(self, update: Update) -> list[Json]:
        return self._numbered(self._write_new_events())

    async def on_finish(self) -> None:
        self._write_new_events()
        reason = self._choice.finish_reason()
        if reason == "length":
            ending: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif reason == "abort":
            ending = {"status": "cancelled"}
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        response = self._response | ending | {"output": self._output(), "usage": self._usage()}
        await self._save(response)
        self._response = response

    def whole(self) -> Json:
        return self._response

    def closing(self) -> list[Json]:
        stage = "response.completed" if self._response["status"] == "completed" else "response.incomplete"
        return self._numbered([{"type": stage, "response": self._response}])

    def failure(self, error: RequestError) -> list[Json]:
        """Some clients watch for the failed response, and OpenAI's SDKs raise on a chunk that has `error`."""
        details = {"code": "server_error", "message": error.message}
        response = self._response | {"status": "failed", "error": details, "output": self._output()}
        return self._numbered(
            [
                {"type": "response.failed", "response": response},
                {"type": "error", **details, "param": error.param, "error": error_body(error)["error"]},
            ]
        )

    def _numbered(self, chunks: list[Json]) -> list[Json]:
        for chunk in chunks:
            chunk["sequence_number"] = self._events_sent
            self._events_sent += 1
        return chunks

    def _output(self) -> list[Json]:
        return [writer.item for writer in self._writers if writer.item["status"] != "in_progress"]

    def _write_new_events(self) -> list[Json]:
        events = self._choice.events
        chunks = []
        while self._events_read < len(events):
            event = events[self._events_read]
            self._events_read += 1
            if isinstance(event, Delta):
                chunks += self._writers[-1].add(event.text)
            elif isinstance(event, Start):
                self._writers.append(self._new_writer(event))
                chunks += self._writers[-1].open()
            else:
                chunks += self._writers[-1].close(self._is_complete(event))
        return chunks

    def _new_writer(self, start: Start) -> ItemWriter:
        response_id = self._response["id"]
        if start.kind == "tool_call":
            return call_writer(response_id, start, self._toolset.find(start.name))
        if start.kind == "text":
            return MessageWriter(response_id, start)
        summarized = self._body.reasoning.asked_summary() is not None
        packed = "reasoning.encrypted_content" in self._body.include or not self._body.store
        return ReasoningWriter(response_id, start, summarized, packed)

    def _is_complete(self, end: End) -> bool:
        if end.kind == "tool_call":
            return end.complete
        is_last = self._events_read == len(self._choice.events)
        finish = self._choice.finish
        was_cut_off = is_last and finish is not None and finish.reason != "stop"
        return not was_cut_off

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
