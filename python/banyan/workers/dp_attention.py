"""Data-parallel attention: a scheduler for each set of ranks that attend together, all taking their steps at once.

A set holds the KV of its own requests alone. The feed-forward blocks span all sets, so one that has no work pads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import astuple

from banyan.protocol.control import AsyncControlRequest, ControlMessage, ControlReply
from banyan.protocol.messages import GenerateRequest, Load, Submit, TokenBatch
from banyan.protocol.plan import NO_ROWS, Runner
from banyan.scheduler.scheduler import Scheduler
from banyan.workers.loop import Loop, Message

# Each set would do one at a moment of its own, while the others run on its share of the weights.
NO_ASYNC_CONTROL = (
    "With --attn-dp-size, the weights and the memory can be neither changed nor read while the server runs."
)
REQUEST_TOKENS = 256  # in choosing a set, each of its requests weighs as much as so many uncached tokens


@dataclass
class _Set:
    scheduler: Scheduler
    runner: Runner
    loop: Loop


class Lockstep:
    """Stands in for one Loop. The first runner is this process's own."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        runners: Sequence[Runner],
        depth: int,
        send: Callable[[TokenBatch], None],
        reply: Callable[[ControlReply], None] = lambda _: None,
    ) -> None:
        self.load = Load()
        self._send = send
        self._reply = reply
        self._batches: list[TokenBatch] = []
        self._replies: list[ControlReply] = []
        self._sets = [
            _Set(scheduler, runner, Loop(scheduler, runner, depth, self._batches.append, self._replies.append))
            for scheduler, runner in zip(schedulers, runners)
        ]

    @property
    def awaits_transfers(self) -> bool:
        return any(each.loop.awaits_transfers for each in self._sets)

    def turn(self, messages: list[Message]) -> bool:
        for message in messages:
            self._apply(message)
        plans = [each.loop.plan() for each in self._sets]
        if any(plans):  # this process's own rank comes last, since it waits for the others to start
            for each, plan in reversed(list(zip(self._sets, plans))):
                each.runner.forward(plan or NO_ROWS)
        busy = [each.loop.finish(plan) for each, plan in zip(self._sets, plans)]
        self._pass_on()
        return any(busy)

    def _apply(self, message: Message) -> None:
        if isinstance(message, Submit):
            for request in message.unpack():
                min(self._sets, key=lambda each: _cost(each.scheduler, request)).loop.apply(Submit([request]))
            return
        if isinstance(message, ControlMessage) and isinstance(message.request, AsyncControlRequest):
            self._reply(ControlReply(message.id, NO_ASYNC_CONTROL, True))
            return
        for each in self._sets:
            each.loop.apply(message)
        self._pass_on()

    def _pass_on(self) -> None:
        if self._batches:
            self.load = Load(*map(sum, zip(*(astuple(each.loop.load) for each in self._sets))))
            rows = [row for batch in self._batches for row in batch.rows]
            self._send(TokenBatch(rows, self.load, self._batches[-1].next_version))
            self._batches.clear()
        for message_id in dict.fromkeys(reply.id for reply in self._replies):
            own = [reply for reply in self._replies if reply.id == message_id]
            if len(own) == len(self._sets):
                self._reply(max(own, key=lambda reply: reply.refused))
                self._replies[:] = [reply for reply in self._replies if reply.id != message_id]


def _cost(scheduler: Scheduler, request: GenerateRequest) -> int:
    return REQUEST_TOKENS * scheduler.requests - scheduler.cached_tokens(request)
