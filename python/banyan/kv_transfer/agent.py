"""NIXL, and the blocks of host memory that it may touch. It is never shown a KV pool."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.kv_transfer.wire import TransferError

BLOCKS = 4  # so many transfers move at once
POLL_SECONDS, SLOW_POLL_SECONDS = 0.001, 1.0


@dataclass(eq=False)
class KVBlock:
    host: HostPages
    address: int
    read: Any = None  # NIXL's handle, for as long as a read may still write here


class Agent:
    """Lives on one event loop."""

    def __init__(self, copier: PageCopier, loopback: bool) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if loopback:  # UCX would listen on every interface
            os.environ.setdefault("UCX_TLS", "tcp,cuda_copy")  # beside a GPU, NIXL refuses a list without the second
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        from nixl import nixl_agent, nixl_agent_config

        self._copier = copier
        self.name = f"banyan-{secrets.token_hex(8)}"  # a server that restarts is another peer
        # NIXL's own progress thread would spin on a core for ever, so both sides poll while a block moves.
        self._nixl = nixl_agent(self.name, nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
        self._free = [self._new_block() for _ in range(BLOCKS)]
        self._turns = asyncio.Semaphore(BLOCKS)
        self.metadata: bytes = self._nixl.get_agent_metadata()

    @contextlib.asynccontextmanager
    async def block(self) -> AsyncIterator[KVBlock]:
        async with self._turns:
            block = self._free.pop() if self._free else self._new_block()
            try:
                yield block
            finally:
                self._reclaim(block)

    async def copy(self, pages: list[int], block: KVBlock, to_host: bool) -> None:
        """Even if it is cancelled, it returns only when the device has left the pages alone."""
        copying = asyncio.wrap_future(self._copier.copy(pages, block.host, range(len(pages)), to_host))
        try:
            await asyncio.shield(copying)
        finally:
            while not copying.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(copying)

    async def serve(self) -> None:
        """Answers peers' reads until it is cancelled."""
        while True:
            self._nixl.get_new_notifs()
            await asyncio.sleep(POLL_SECONDS)

    async def read(self, peer: str, metadata: bytes, address: int, block: KVBlock, count: int) -> None:
        """Fills the block with `count` pages from the peer's memory."""
        nixl, size = self._nixl, count * self._copier.page_bytes
        try:
            if not nixl.check_remote_metadata(peer):
                nixl.add_remote_agent(metadata)
            ends = [nixl.get_xfer_descs([(start, size, 0)], "DRAM") for start in (block.address, address)]
            block.read = nixl.initialize_xfer("READ", *ends, peer)
            state = nixl.transfer(block.read)
            while state == "PROC":
                await asyncio.sleep(POLL_SECONDS)
                state = nixl.check_xfer_state(block.read)
        except Exception as error:  # NIXL's exceptions share no base class
            raise TransferError(f"NIXL failed with {error}.") from error
        if state != "DONE":
            raise TransferError("NIXL could not read it.")

    def _new_block(self) -> KVBlock:
        host = self._copier.new_block()
        (memory,) = host.runs(range(self._copier.block_pages))
        self._nixl.register_memory(memory.zero_())
        return KVBlock(host, memory.data_ptr())

    def _reclaim(self, block: KVBlock) -> None:
        """A read cannot be called back, so a block is set aside until one that was given up has ended."""
        if block.read is not None:
            with contextlib.suppress(Exception):  # a read that has failed
                if self._nixl.check_xfer_state(block.read) == "PROC":
                    asyncio.get_running_loop().call_later(SLOW_POLL_SECONDS, self._reclaim, block)
                    return
            block.read = None
        self._free.append(block)
