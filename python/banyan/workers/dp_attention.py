"""Data-parallel attention: a scheduler for each DP rank, all taking their steps at once.

A DP rank is a set of ranks that attend together, and holds the KV of its own requests alone. The feed-forward blocks
span all DP ranks, so one that has no work runs an empty step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import astuple

from banyan.protocol.control import AsyncControlRequest, ControlMessage, ControlReply
from banyan.protocol.messages import GenerateRequest, Load, Submit, TokenBatch
from banyan.protocol.plan import NO_ROWS, Runner
from banyan.scheduler.scheduler import Scheduler
from banyan.workers.loop import Loop, Message

# Each DP rank would carry out such a request at a moment of its own, while the others run on its share of the weights.
NO_ASYNC_CONTROL = (
    "With --attn-dp-size, the weights and the memory can be neither changed nor read while the server runs."
)
REQUEST_TOKENS = 256  # in choosing a DP rank, each of its requests weighs as much as so many uncached tokens


@dataclass(eq=False)
class _DPRank:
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
        self._serving_last_client: set[_DPRank] = set()
        self._dp_ranks = [
            _DPRank(scheduler, runner, Loop(scheduler, runner, depth, self._batches.append, self._replies.append))
            for scheduler, runner in zip(schedulers, runners)
        ]

    @property
    def awaits_transfers(self) -> bool:
        return any(dp_rank.loop.awaits_transfers for dp_rank in self._dp_ranks)

    def turn(self, messages: list[Message]) -> bool:
        for message in messages:
            self._apply(message)
        plans = [dp_rank.loop.plan() for dp_rank in self._dp_ranks]
        if any(plans):  # this process's own rank comes last, since it waits for the others to start
            for dp_rank, plan in reversed(list(zip(self._dp_ranks, plans))):
                dp_rank.runner.forward(plan or NO_ROWS)
        busy = [dp_rank.loop.finish(plan) for dp_rank, plan in zip(self._dp_ranks, plans)]
        self._send_merged()
        return any(busy)

    def _apply(self, message: Message) -> None:
        if isinstance(message, Submit):
            self._distribute(message)
            return
        if isinstance(message, ControlMessage) and isinstance(message.request, AsyncControlRequest):
            self._reply(ControlReply(message.id, NO_ASYNC_CONTROL, refused=True))
            return
        for dp_rank in self._dp_ranks:
            dp_rank.loop.apply(message)
        self._send_merged()

    def _distribute(self, submit: Submit) -> None:
        """To each DP rank's fair queue, its share of one client request's prompts is still one client."""
        if submit.requests and not submit.continues:
            self._serving_last_client.clear()
        for request in submit.unpack():
            cheapest = min(self._dp_ranks, key=lambda dp_rank: _cost(dp_rank.scheduler, request))
            cheapest.loop.apply(Submit([request], continues=cheapest in self._serving_last_client))
            self._serving_last_client.add(cheapest)

    def _send_merged(self) -> None:
        """Sends the DP ranks' tokens as one batch, and one reply to each control request that all have answered."""
        if self._batches:
            loads = [astuple(dp_rank.loop.load) for dp_rank in self._dp_ranks]
            self.load = Load(*map(sum, zip(*loads)))
            rows = [row for batch in self._batches for row in batch.rows]
            self._send(TokenBatch(rows, self.load, self._batches[-1].next_version))
            self._batches.clear()
        for message_id in dict.fromkeys(reply.id for reply in self._replies):
            replies = [reply for reply in self._replies if reply.id == message_id]
            if len(replies) == len(self._dp_ranks):
                self._reply(max(replies, key=lambda reply: reply.refused))  # a refusal, if there is one
                self._replies[:] = [reply for reply in self._replies if reply.id != message_id]


def _cost(scheduler: Scheduler, request: GenerateRequest) -> int:
    return REQUEST_TOKENS * scheduler.requests - scheduler.cached_tokens(request)
