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
from banyan.protocol.control import ControlMessage, JoinGroup
from banyan.protocol.messages import Abort, EngineTotals, GenerateRequest, Load, RequestError, Submit
from banyan.settings.config import Config

S = TypeVar("S", bound=Struct)


class Replica:
    def __init__(self, folder: Path) -> None:
        self.inbox = Inbox(folder, "front")
        self.scheduler = Outbox(folder, "scheduler")
        self.load = Load()
        self.totals = EngineTotals()
        # The front counts these itself, so they are current, whereas `load` trails by a step or more.
        self.submitted = 0
        self.finished = 0

    @property
    def open_requests(self) -> int:
        return self.submitted - self.finished

    def send(self, requests: list[GenerateRequest]) -> None:
        for part in Submit.pack(requests):
            self.scheduler.send(part)


class Replicas:
    def __init__(self, folders: Sequence[Path], capacity: Capacity, config: Config) -> None:
        self._all = [Replica(folder) for folder in folders]
        self._ranks_per_replica = config.parallel.ranks
        cached = 0 if config.scheduler.disable_radix_cache else capacity.pool_tokens + capacity.host_tier_tokens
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
        for _, group in groupby(requests, lambda request: (id(request.token_ids), request.replica)):
            choices = list(group)
            open_requests = [replica.open_requests for replica in self._all]
            replica = self._all[self.router.choose(choices[0], open_requests)]
            replica.submitted += len(choices)
            shares.setdefault(replica, []).extend(choices)
        for replica, share in shares.items():
            replica.send(share)

    def abort(self, ids: list[int]) -> None:
        """Every replica is told, and ignores the ids that it does not have."""
        for replica in self._all:
            replica.scheduler.send(Abort(ids))

    def command(self, command: ControlMessage) -> None:
        """Every replica gets the same message, except that each takes ranks of its own in a trainer's group."""
        request = command.request
        if not isinstance(request, JoinGroup):
            for replica in self._all:
                replica.scheduler.send(command)
            return
        needed = self._ranks_per_replica * len(self._all)
        if request.rank + needed > request.size:
            message = f"This server takes {needed} ranks from `rank_offset` on, and `world_size` is {request.size}."
            raise RequestError(message, "world_size")
        for index, replica in enumerate(self._all):
            first_rank = request.rank + index * self._ranks_per_replica
            replica.scheduler.send(ControlMessage(command.id, replace(request, rank=first_rank)))


def _total(counts: list[S]) -> S:
    """Adds structs of numbers, field by field."""
    columns = zip(*map(astuple, counts))
    return type(counts[0])(*map(sum, columns))
