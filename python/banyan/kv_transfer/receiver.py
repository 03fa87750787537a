"""The decode server's side. It pulls: no peer ever writes to this process, let alone to a page."""

import asyncio
from collections.abc import Callable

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
from banyan.protocol import transfer


class Receiver:
    def __init__(self, agent: Agent, block_pages: int, identity: Identity, timeout: float, rank: int) -> None:
        self._agent = agent
        self._block_pages = block_pages
        self._identity = identity
        self._timeout = timeout
        self._stall = min(timeout, STALL_SECONDS)
        self._rank = rank
        self._fetches: dict[int, asyncio.Future[transfer.Fetch]] = {}

    async def receive(self, claim: transfer.ReceiveKV, report: Callable[[transfer.Available], None]) -> None:
        handoff = claim.handoff
        port = handoff.port + self._rank
        async with asyncio.timeout(self._timeout):
            try:
                async with asyncio.timeout(self._stall):
                    connection = Connection(*await asyncio.open_connection(handoff.host, port))
            except (OSError, UnicodeError, OverflowError) as error:  # also a name or a port that cannot be
                raise TransferError(f"Nothing answers at {handoff.host} port {port}.") from error
            try:
                connection.send(Claim(handoff.room, handoff.digest, self._identity))
                ready = await connection.receive(Ready)
                self._fetches[claim.id] = fetching = asyncio.get_running_loop().create_future()
                report(transfer.Available(claim.id, ready.length, ready.cached_tokens))
                fetch = await fetching
                for run in fetch.runs:
                    for start in range(0, len(run.pages), self._block_pages):
                        pages = run.pages[start : start + self._block_pages]
                        await self._take(connection, ready, Want(run.first + start, len(pages), run.group), pages)
                connection.send(Want(0, 0))
            finally:
                self._fetches.pop(claim.id, None)
                connection.close()

    def fetch(self, fetch: transfer.Fetch) -> None:
        fetching = self._fetches.get(fetch.id)
        if fetching and not fetching.done():
            fetching.set_result(fetch)

    async def _take(self, connection: Connection, ready: Ready, want: Want, pages: list[int]) -> None:
        async with self._agent.block() as block, asyncio.timeout(self._stall):
            connection.send(want)
            staged = await connection.receive(Staged)
            await self._agent.read(ready.agent, ready.metadata, staged.address, block, len(pages))
            connection.send(Taken())
            await connection.receive(Taken)
            await self._agent.copy(pages, block, to_host=False)
