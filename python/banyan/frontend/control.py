"""The front's side of control requests: it sends each to every replica, and remembers what they have confirmed."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import asdict

from banyan.frontend.replicas import Replicas
from banyan.protocol.control import (
    ControlMessage,
    ControlReply,
    ControlRequest,
    Flush,
    LoadAdapter,
    Pause,
    ReleaseMemory,
    Resume,
    Tune,
    UnloadAdapter,
    Update,
)


@dataclass
class _Pending:
    """A control request that some replica has yet to answer."""

    request: ControlRequest
    answered: asyncio.Future[ControlReply | None]
    replies: list[ControlReply] = field(default_factory=list)


class ControlClient:
    """`on_divergence` is called with the reason if the replicas come to hold different weights."""

    def __init__(self, replicas: Replicas, on_divergence: Callable[[str], None]) -> None:
        self.paused = False
        self.tuned: dict[str, object] = {}  # the scheduler's settings that have changed since the start
        self._replicas = replicas
        self._on_divergence = on_divergence
        self._pending: dict[int, _Pending] = {}
        self._ids = count()

    def send(self, request: ControlRequest) -> asyncio.Future[ControlReply | None]:
        """The future gives the replicas' merged reply, or None if the client is closed first."""
        message = ControlMessage(next(self._ids), request)
        self._replicas.command(message)
        pending = _Pending(request, asyncio.get_running_loop().create_future())
        self._pending[message.id] = pending
        return pending.answered

    def receive(self, reply: ControlReply) -> None:
        """Takes one replica's reply. The last one completes the request, even if whoever sent it has left."""
        pending = self._pending[reply.id]
        pending.replies.append(reply)
        if len(pending.replies) < len(self._replicas):
            return
        del self._pending[reply.id]
        merged = _merge(pending.replies)
        pending.answered.set_result(merged)
        if isinstance(pending.request, Pause | Resume):
            self.paused = isinstance(pending.request, Pause)
        elif not merged.refused:
            self._record(pending.request)
        elif not all(each.refused for each in pending.replies):
            self._reconcile(pending.request, merged.text)

    def close(self) -> None:
        for pending in self._pending.values():
            pending.answered.set_result(None)
        self._pending.clear()

    def _record(self, request: ControlRequest) -> None:
        """Notes the effect of a request that every replica has carried out."""
        if isinstance(request, Flush | Update | ReleaseMemory):
            self._replicas.router.forget()
        elif isinstance(request, Tune):
            self.tuned |= {name: value for name, value in asdict(request).items() if value is not None}

    def _reconcile(self, request: ControlRequest, refusal: str) -> None:
        """After a request that only some replicas carried out. No two may serve different weights under one name."""
        if isinstance(request, LoadAdapter) and not request.replaces:
            self.send(UnloadAdapter(request.name))
        elif isinstance(request, LoadAdapter | Update):
            self._on_divergence(f"Some replicas took the new weights, and another refused them: {refusal}")


def _merge(replies: Sequence[ControlReply]) -> ControlReply:
    """The first refusal, or else one reply with each distinct text."""
    for reply in replies:
        if reply.refused:
            return reply
    texts = dict.fromkeys(reply.text for reply in replies)
    return ControlReply(replies[0].id, "\n".join(texts))
