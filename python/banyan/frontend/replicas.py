"""The front's sockets to each data-parallel replica, and what they have last reported. Usually there is one."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from banyan.frontend.routing import Router
from banyan.process.ipc import Inbox, Outbox
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import ControlMessage, ControlReply, JoinGroup
from banyan.protocol.messages import Abort, EngineTotals, GenerateRequest, Load, RequestError, Submit
from banyan.settings.config import Config

S = TypeVar("S", bound=Struct)


class Replica:
    def __init__(self, folder: Path) -> None:
        self.inbox, self.scheduler = Inbox(folder, "front"), Outbox(folder, "scheduler")
        self.load, self.totals = Load(), EngineTotals()
        self.submitted = self.finished = 0  # requests. Unlike the load, these are never late.

    def send(self, requests: list[GenerateRequest]) -> None:
        for part in Submit.pack(requests):
            self.scheduler.send(part)


class Replicas:
    def __init__(self, folders: Sequence[Path], capacity: Capacity, config: Config) -> None:
        self._all = [Replica(folder) for folder in folders]
        self._ranks = config.parallel.ranks  # of each
        pools = max(config.transfer.hicache_ratio, 1) if config.transfer.enable_hierarchical_cache else 1
        cached = 0 if config.scheduler.disable_radix_cache else int(pools * capacity.pool_tokens)
        self.router = Router(len(folders), capacity.page_size, cached)

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._all)

    @property
    def load(self) -> Load:
        return _total([replica.load for replica in self._all])

    @property
    def totals(self) -> EngineTotals:
        return _total([replica.totals for replica in self._all])

    def submit(self, requests: list[GenerateRequest]) -> None:
        """The choices of a prompt stay together, since they share its KV and its pixels."""
        if len(self._all) == 1:
            self._all[0].submitted += len(requests)
            self._all[0].send(requests)
            return
        shares: dict[Replica, list[GenerateRequest]] = {}
        for _, (*choices,) in groupby(requests, lambda request: (id(request.token_ids), request.replica)):
            replica = self._all[self.router.choose(choices[0], [r.submitted - r.finished for r in self._all])]
            replica.submitted += len(choices)
            shares.setdefault(replica, []).extend(choices)
        for replica, share in shares.items():
            replica.send(share)

    def abort(self, ids: list[int]) -> None:
        """A replica passes over those that it does not have."""
        for replica in self._all:
            replica.scheduler.send(Abort(ids))

    def command(self, command: ControlMessage) -> None:
        """Every replica gets the same, except that each has ranks of its own in a trainer's group."""
        request, needed = command.request, self._ranks * len(self._all)
        if isinstance(request, JoinGroup) and request.rank + needed > request.size:
            message = f"This server takes {needed} ranks from `rank_offset` on, and `world_size` is {request.size}."
            raise RequestError(message, "world_size")
        for index, replica in enumerate(self._all):
            own = (
                replace(request, rank=request.rank + index * self._ranks) if isinstance(request, JoinGroup) else request
            )
            replica.scheduler.send(ControlMessage(command.id, own))


def agree(replies: Sequence[ControlReply]) -> ControlReply:
    """One reply for all the replicas': the first refusal, or else all the different things that they say."""
    refusal = next((reply for reply in replies if reply.refused), None)
    return refusal or ControlReply(replies[0].id, "\n".join(dict.fromkeys(reply.text for reply in replies)))


def _total(counts: list[S]) -> S:
    return type(counts[0])(*map(sum, zip(*map(astuple, counts))))
