"""The prefill server's side: each computed prompt waits for its claim, and is handed over a block at a time."""

import asyncio

from banyan.kv_transfer.agent import Agent
from banyan.kv_transfer.wire import (
    STALL_SECONDS,
    Claim,
    Connection,
    Identity,
    Ready,
    Staged,
    Taken,
    TransferError,
    Want,
)
from banyan.protocol.transfer import SendKV


class Sender:
    def __init__(self, agent: Agent, block_pages: int, identity: Identity, timeout: float) -> None:
        self._agent = agent
        self._block_pages = block_pages
        self._identity = identity
        self._timeout = timeout
        self._stall = min(timeout, STALL_SECONDS)
        self._claims: dict[str, tuple[Claim, Connection]] = {}  # by room, until an offer takes them
        self._offers: dict[str, asyncio.Event] = {}  # by room, those that wait for a claim

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        try:
            async with asyncio.timeout(self._stall):
                claim = await connection.receive(Claim)
            if claim.room in self._claims:
                raise TransferError("Another request has claimed this `bootstrap_room`.")
        except (TransferError, OSError) as error:
            connection.close(str(error))
            return
        # A claim that is refused, or whose server has left, stays: the offer that finds it need wait for no other.
        self._claims[claim.room] = claim, connection
        if mismatch := self._mismatch(claim):
            connection.close(mismatch)
        if offer := self._offers.get(claim.room):
            offer.set()
        asyncio.get_running_loop().call_later(self._timeout, self._expire, claim)

    async def send(self, offer: SendKV) -> None:
        claim, connection = await self._meet(offer.handoff.room)
        try:
            if not offer.pages:
                connection.close("The prefill server ended the request before its prompt was computed.")
                return
            if mismatch := self._mismatch(claim):
                raise TransferError(mismatch)
            if claim.digest != offer.handoff.digest:
                raise TransferError("The prefill server has another prompt for this `bootstrap_room`.")
            connection.send(Ready(self._agent.name, self._agent.metadata, offer.length, offer.cached_tokens))
            async with asyncio.timeout(self._timeout):
                while (want := await connection.receive(Want)).count:
                    await self._hand_over(connection, want, offer.pages)
        except TransferError as error:
            connection.close(str(error))
            raise
        finally:
            connection.close()

    async def _meet(self, room: str) -> tuple[Claim, Connection]:
        if room in self._offers:
            raise TransferError("Another request has this `bootstrap_room`.")
        self._offers[room] = claimed = asyncio.Event()
        try:
            async with asyncio.timeout(self._stall):  # a decode server claims before it queues
                while room not in self._claims:
                    claimed.clear()
                    await claimed.wait()
        finally:
            del self._offers[room]
        return self._claims.pop(room)

    async def _hand_over(self, connection: Connection, want: Want, offered: list[list[int]]) -> None:
        pages = offered[want.group] if 0 <= want.group < len(offered) else []
        if not (0 < want.count <= self._block_pages and 0 <= want.first <= len(pages) - want.count):
            raise TransferError("The decode server asked for pages that the prompt does not have.")
        async with self._agent.block() as block, asyncio.timeout(self._stall):
            await self._agent.copy(pages[want.first : want.first + want.count], block, to_host=True)
            connection.send(Staged(block.address))
            serving = asyncio.create_task(self._agent.serve())
            try:
                connection.send(await connection.receive(Taken))
            finally:
                serving.cancel()

    def _mismatch(self, claim: Claim) -> str | None:
        for name, own in self._identity.items():
            if (theirs := claim.identity.get(name, "")[:200]) != own:
                return (
                    f"The servers differ in {name}: the prefill server has {own!r}, and the decode server {theirs!r}."
                )
        return None

    def _expire(self, claim: Claim) -> None:
        if (found := self._claims.get(claim.room)) and found[0] is claim:
            self._claims.pop(claim.room)[1].close("The prefill server had no prompt for it in time.")
