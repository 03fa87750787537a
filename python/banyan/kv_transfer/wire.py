"""What a decode server and a prefill server say to each other, on one TCP connection for each request and rank.

    decode                      prefill
    Claim             ->                    as soon as the request arrives
                      <-        Ready       once the prompt is computed
    Want              ->                    once there are pages to put it in; then again for each block
                      <-        Staged      and NIXL reads the block
    Taken             ->
                      <-        Taken       the block was not reused meanwhile, so what was read is good

A Refusal may come in place of any answer. Either side ends the transfer by closing the connection.
"""

import asyncio
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Struct

MAX_MESSAGE_BYTES = 1 << 20
STALL_SECONDS = 30.0  # for what the other side should do at once

Identity = dict[str, str]  # all that two servers must agree on, by the names that an error gives
TokenCount = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class TransferError(Exception):
    """Ends one transfer. Its message goes to the client."""


class Claim(Struct, tag=True):
    room: str
    digest: bytes
    identity: Identity


class Ready(Struct, tag=True):
    agent: str
    metadata: bytes
    length: TokenCount  # after so many tokens, the offered pages let a decode server resume
    cached_tokens: TokenCount


class Want(Struct, tag=True):
    first: int
    count: int  # 0 says that no more are needed
    group: int = 0


class Staged(Struct, tag=True):
    address: int


class Taken(Struct, tag=True):
    pass


class Refusal(Struct, tag=True):
    reason: str


Message = Claim | Ready | Want | Staged | Taken | Refusal
M = TypeVar("M", bound=Message)
_decode = msgspec.msgpack.Decoder(Message).decode
_FOREIGN = "The peer is not a Banyan server of this version, or this is not its bootstrap port."


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        self.writer.write(len(data).to_bytes(4) + data)

    async def receive(self, kind: type[M]) -> M:
        try:
            if (size := int.from_bytes(await self.reader.readexactly(4))) > MAX_MESSAGE_BYTES:
                raise TransferError(_FOREIGN)
            message = _decode(await self.reader.readexactly(size))
        except (EOFError, ConnectionError):
            raise TransferError("The peer closed the connection.") from None
        except (ValueError, RecursionError):  # msgspec lets the second through from a field that it passes over
            raise TransferError(_FOREIGN) from None
        if isinstance(message, kind):
            return message
        raise TransferError(message.reason if isinstance(message, Refusal) else _FOREIGN)

    def close(self, reason: str | None = None) -> None:
        if reason and not self.writer.is_closing():
            self.send(Refusal(reason))
        self.writer.close()
