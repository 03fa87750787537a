"""Output items. Each kind has a writer, which builds one item from a block of the reply and gives its stream events."""

from abc import ABC, abstractmethod
from typing import Any

import orjson

from banyan.api.body import Json
from banyan.api.openai.responses.custom_input import InputReader
from banyan.api.openai.responses.items import check_writable, item_id
from banyan.api.openai.responses.parts import pack_reasoning, text_part
from banyan.api.openai.responses.tools import SEARCH, OfferedTool
from banyan.chat.events import Start
from banyan.protocol.messages import RequestError


class ItemWriter(ABC):
    """The events that it gives have no sequence numbers yet."""

    TYPE: str

    def __init__(self, response_id: str, start: Start, **first_fields: Any) -> None:
        own_id = item_id(self.TYPE, response_id, start.index)
        self.item: Json = {"id": own_id, "type": self.TYPE, "status": "in_progress", **first_fields}
        self._index = start.index
        self._pieces: list[str] = []

    def open(self) -> list[Json]:
        return [self._item_event("added"), *self._opening()]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return self._deltas(text)

    def close(self, complete: bool) -> list[Json]:
        fields, events = self._ending("".join(self._pieces))
        self.item = self.item | fields | {"status": "completed" if complete else "incomplete"}
        return [*events, self._item_event("done")]

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _deltas(self, text: str) -> list[Json]: ...

    @abstractmethod
    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        """The item's last fields, and the events that go before its end."""

    def _item_event(self, stage: str) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": self.item}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "item_id": self.item["id"], "output_index": self._index, **fields}


class MessageWriter(ItemWriter):
    TYPE = "message"

    def __init__(self, response_id: str, start: Start) -> None:
        super().__init__(response_id, start, role="assistant", content=[])

    def _opening(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=text_part("output_text", ""))]

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=[])]

    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        part = text_part("output_text", text)
        return {"content": [part]}, [
            self._event("output_text.done", content_index=0, text=text, logprobs=[]),
            self._event("content_part.done", content_index=0, part=part),
        ]


class ReasoningWriter(ItemWriter):
    """The summary is the reasoning itself. Clients that ask for one read nothing else."""

    TYPE = "reasoning"

    def __init__(self, response_id: str, start: Start, summarized: bool, packed: bool) -> None:
        super().__init__(response_id, start, summary=[], content=[])
        self._summarized = summarized
        self._packed = packed

    def _opening(self) -> list[Json]:
        events = [self._event("content_part.added", content_index=0, part=text_part("reasoning_text", ""))]
        if self._summarized:
            part = text_part("summary_text", "")
            events.append(self._event("reasoning_summary_part.added", summary_index=0, part=part))
        return events

    def _deltas(self, text: str) -> list[Json]:
        events = [self._event("reasoning_text.delta", content_index=0, delta=text)]
        if self._summarized:
            events.append(self._event("reasoning_summary_text.delta", summary_index=0, delta=text))
        return events

    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        part = text_part("reasoning_text", text)
        fields: Json = {"content": [part]}
        events = [
            self._event("reasoning_text.done", content_index=0, text=text),
            self._event("content_part.done", content_index=0, part=part),
        ]
        if self._summarized:
            summary = text_part("summary_text", text)
            fields["summary"] = [summary]
            events.append(self._event("reasoning_summary_text.done", summary_index=0, text=text))
            events.append(self._event("reasoning_summary_part.done", summary_index=0, part=summary))
        if self._packed:
            fields["encrypted_content"] = pack_reasoning(text)
        return fields, events


class FunctionCallWriter(ItemWriter):
    TYPE = "function_call"

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        done = self._event("function_call_arguments.done", name=self.item["name"], arguments=text)
        return {"arguments": text}, [done]


class CustomCallWriter(ItemWriter):
    TYPE = "custom_tool_call"

    def __init__(self, response_id: str, start: Start, **first_fields: Any) -> None:
        super().__init__(response_id, start, **first_fields)
        self._reader = InputReader()

    def add(self, text: str) -> list[Json]:
        return super().add(self._reader.feed(text))

    def close(self, complete: bool) -> list[Json]:
        return super().add(self._reader.finish()) + super().close(complete)

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("custom_tool_call_input.delta", delta=text)] if text else []

    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        return {"input": text}, [self._event("custom_tool_call_input.done", input=text)]


class SearchCallWriter(ItemWriter):
    """Its arguments are an object, so they come whole. Malformed ones stay the text that the model wrote."""

    TYPE = "tool_search_call"

    def _deltas(self, text: str) -> list[Json]:
        return []

    def _ending(self, text: str) -> tuple[Json, list[Json]]:
        try:
            arguments = orjson.loads(text)
            check_writable(arguments, "arguments")
        except (ValueError, RequestError):
            arguments = text
        return {"arguments": arguments}, []


def call_writer(response_id: str, start: Start, offer: OfferedTool | None) -> ItemWriter:
    """`offer` is None for a call to a tool that does not exist, which the client is left to answer."""
    if offer and offer.spec.type == SEARCH:
        return SearchCallWriter(response_id, start, call_id=start.id, execution="client", arguments={})
    fields = {"call_id": start.id, "name": start.name}
    if offer and offer.namespace and offer.spec.name:
        fields |= {"namespace": offer.namespace, "name": offer.spec.name}
    if offer and offer.spec.type == "custom":
        return CustomCallWriter(response_id, start, **fields, input="")
    return FunctionCallWriter(response_id, start, **fields, arguments="")
