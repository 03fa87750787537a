"""How an API words a Reply: whole, or as a stream of chunks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

import orjson

from banyan.api.body import Json
from banyan.chat.reply import Reply, Update
from banyan.protocol.messages import RequestError


def error_body(error: RequestError) -> Json:
    """OpenAI's error. Its keys are repeated at the top level, where SGLang's clients look for them."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details, "object": "error", **details}


class Answer(ABC):
    """A subclass supplies the wording. A caller takes `result()` or `chunks()`, once, and either starts the work."""

    TERMINATOR = b"data: [DONE]\n\n"

    def __init__(self, reply: Reply, stream: bool) -> None:
        self.reply, self.stream = reply, stream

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

    async def settle(self) -> None:  # noqa: B027
        """Runs after the last choice's end, and before the client hears of it: the place to store a reply."""

    async def result(self) -> Any:
        await self.reply.complete()
        await self.settle()
        if any(choice.logprobs or choice.prompt_logprobs or choice.states for choice in self.reply.choices):
            return await asyncio.to_thread(self.whole)  # there may be millions of them
        return self.whole()

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        """The chunks, in the groups that are ready together. Closing the generator aborts the request."""
        with self.reply:
            if chunks := self.opening():
                yield chunks
            async for updates in self.reply:
                chunks = []
                for update in updates:
                    if update.output.prompt_logprobs or (update.output.finish and update.choice.states):
                        chunks += await asyncio.to_thread(self.encode, update)
                    else:
                        chunks += self.encode(update)
                if chunks:
                    yield chunks
        await self.settle()
        if chunks := self.closing():
            yield chunks
