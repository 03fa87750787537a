"""Limits on a connection that hold before any route, and so before the key, is looked at."""

import asyncio
import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10


class _ResponseTransport:
    """The transport as one response sees it. How it closes is left to the connection."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write = transport.write
        self.is_closing = transport.is_closing
        self.close = close


class Connection(HttpToolsProtocol):
    """uvicorn's own takes headers without end, and times out only a connection that is idle after a response."""

    _receiving = False  # a request has begun, and has not all arrived
    _head_bytes: int | None = None  # so far, while its headers arrive
    _lingering = False  # the last response is out, and whatever still arrives is dropped

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_data()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.cycle is not None:  # its own transport refers to this connection, so neither would be freed at once
            self.cycle.transport = self.transport
        self._unset_keepalive_if_required()

    def data_received(self, data: bytes) -> None:
        if self._lingering:  # the timer that the response started runs on, and ends the connection
            return
        if self._head_bytes is not None:  # its first piece is not counted, since that may hold another request's end
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are too large. Keep them under {MAX_HEAD_BYTES:,} bytes.")
        elif self._receiving or self.cycle is None or self.cycle.response_complete:
            self._expect_data()

    def on_message_begin(self) -> None:
        self._receiving = True
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        if self.cycle is not None:
            cycle = weakref.proxy(self.cycle)  # or it would refer to itself, and outlive its request
            transport = _ResponseTransport(self.transport, partial(self._close_after, cycle))
            self.cycle.transport = cast(asyncio.Transport, transport)

    def on_message_complete(self) -> None:
        self._receiving = False
        super().on_message_complete()

    def _close_after(self, cycle: RequestResponseCycle) -> None:
        """A refusal may be sent before the body has arrived. To close then would reset the connection and lose it."""
        if self.transport.is_closing() or not (cycle.response_complete and cycle.more_body):
            self.transport.close()
            return
        self._lingering = True
        if self.transport.can_write_eof():  # which TLS cannot
            self.transport.write_eof()

    def _expect_data(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
