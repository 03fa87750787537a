"""Typed msgpack over ZMQ. Each process has one Inbox, and an Outbox for each process that it writes to.

The sockets live in a folder that only the server's user can enter. Queues have no limit, so a send
never blocks: what is in them is bounded by the requests that were admitted.
"""

import logging
import math
import time
from pathlib import Path
from typing import Any, Literal

import msgspec
import zmq

from banyan.protocol.control import ControlMessage, ControlReply
from banyan.protocol.messages import Abort, EngineTotals, OutputBatch, Stop, Submit, TokenBatch

logger = logging.getLogger(__name__)

Role = Literal["front", "scheduler", "detokenizer"]
ACCEPTS: dict[Role, Any] = {
    "front": OutputBatch | EngineTotals | ControlReply,
    "scheduler": Submit | Abort | Stop | ControlMessage,
    "detokenizer": TokenBatch,
}

READ_SECONDS = 0.02  # the longest that a child reads between two steps, so that a flood of prompts stalls no stream

# Plain integers: arithmetic on pyzmq's enums costs more than a receive does.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)


def _open(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.RECONNECT_IVL, 20)
    return socket


class Inbox:
    """Receives the messages that ACCEPTS lists for `role`. One thread uses it at a time."""

    def __init__(self, folder: Path, role: Role) -> None:
        self._decode = msgspec.msgpack.Decoder(ACCEPTS[role]).decode
        self._socket = _open(zmq.PULL)
        self._socket.bind(f"ipc://{folder}/{role}")

    def fileno(self) -> int:
        """For an event loop. It signals an edge, so each wake-up must be followed by `drain`."""
        return self._socket.fileno()

    def wait(self, timeout: float | None) -> None:
        """Sleeps until there is a message, or for `timeout` seconds."""
        self._socket.poll(None if timeout is None else max(1, round(timeout * 1000)))

    def drain(self, seconds: float = math.inf) -> list[Any]:
        """The messages that have arrived, oldest first. Once reading has taken `seconds`, the rest stay."""
        messages = []
        deadline = time.monotonic() + seconds
        while self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            try:
                messages.append(self._decode(self._socket.recv(copy=False).buffer))
            except (ValueError, RecursionError) as error:
                logger.error("Dropped a message that is not ours: %s", error)
            if time.monotonic() > deadline:
                break
        return messages

    def close(self) -> None:
        self._socket.close()


class Outbox:
    """Sends to `role`'s Inbox, which need not exist yet. One thread uses it at a time."""

    def __init__(self, folder: Path, role: Role) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._socket = _open(zmq.PUSH)
        self._socket.connect(f"ipc://{folder}/{role}")

    def send(self, message: msgspec.Struct) -> None:
        self._socket.send(self._encode(message), copy=False)

    def close(self) -> None:
        self._socket.close()
