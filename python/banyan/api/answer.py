"""The base of every API's response. A subclass formats a Reply: whole, or as a stream of chunks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import orjson

from banyan.api.body import Json
from banyan.api.long_lists import LongLists
from banyan.chat.reply import Reply, Update
from banyan.frontend.lanes import BACKGROUND
from banyan.protocol.messages import RequestError

SHORT_LIST = 512  # a list with up to this many values is built at once
CHOICE_WIDTH = 128  # about how many values a choice has, apart from its own long lists
GROUP_CHUNKS = 32  # a stream yields the event loop after this many


def error_body(error: RequestError) -> Json:
    """OpenAI's error. Its keys are repeated at the top level, where SGLang's clients look for them."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details, "object": "error", **details}


class Answer(ABC):
    """A subclass supplies the format. A caller takes `result()` or `chunks()`, once, and either starts the work."""

    TERMINATOR = b"data: [DONE]\n\n"

    def __init__(self, reply: Reply, stream: bool) -> None:
        self.reply = reply
        self.stream = stream
        self.long_lists: LongLists | None = None  # set by a caller that wants JSON text, and fills them in

    def lazy_list(self, items: Iterable[Any], length: int, width: int = 1) -> Any:
        """A list of `length` items of `width` values each. A long one may be built only as it is sent."""
        if self.long_lists is None or length * width <= SHORT_LIST:
            return list(items)
        return self.long_lists.defer(items, width)

    @abstractmethod
    def whole(self) -> Any:
        """The JSON of a reply that has finished."""

    def opening(self) -> list[Json]:
        """The chunks that are sent before the model has said anything."""
        return []

    @abstractmethod
    def encode(self, update: Update) -> list[Json]:
        """The chunks for one update. This runs for every token."""

    def closing(self) -> list[Json]:
        """The chunks that follow the last choice's end."""
        return []

    def failure(self, error: RequestError) -> list[Json]:
        """The chunks that end a stream that has failed."""
        return [error_body(error)]

    def frame(self, chunk: Json) -> bytes:
        """A chunk as a server-sent event."""
        return b"data: %b\n\n" % orjson.dumps(chunk)

    def reserve(self) -> AbstractContextManager[object]:
        """Is held from the reply's start until `on_finish` has run, and may refuse it. Sessions use it."""
        return nullcontext()

    async def on_finish(self) -> None:  # noqa: B027
        """Runs after the last choice's end, and before the client hears of it: the place to store a reply."""

    async def result(self) -> Any:
        with self.reserve():
            await self.reply.complete()
            await self.on_finish()
        has_long_lists = any(
            choice.logprobs or choice.prompt_logprobs or choice.states for choice in self.reply.choices
        )
        if has_long_lists and self.long_lists is None:
            return await BACKGROUND.run(self.whole)
        return self.whole()

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        """The chunks, in the groups that are ready together. Closing the generator aborts the request.

        The first group, which may be empty, comes as soon as the request has been taken.
        """
        with self.reserve():
            with self.reply:
                yield self.opening()
                async for updates in self.reply:
                    chunks = []
                    for update in updates:
                        chunks += self.encode(update)
                        if len(chunks) >= GROUP_CHUNKS:
                            yield chunks
                            chunks = []
                            await asyncio.sleep(0)
                    if chunks:
                        yield chunks
            await self.on_finish()
        if chunks := self.closing():
            yield chunks
