"""The transfers in flight: to and from a peer, and to and from the host tier.

While a peer's transfer may touch an allocation's pages, the allocation is held here and is in no step. Only the
transfer's Done lets it go, even after an abort, so no page changes hands under a copy.
"""

from dataclasses import dataclass, field
from itertools import count

from banyan.cache.entry_cache import Entry, pages_of
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Finish, Handoff
from banyan.protocol.transfer import (
    Available,
    Cancel,
    Done,
    Fetch,
    GrowTier,
    HostCopy,
    KVConnector,
    ReceiveKV,
    SendKV,
    Transfer,
)
from banyan.scheduler.host_tier import HostTier, PagePairs
from banyan.scheduler.memory import InTransfer, Memory
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.restores import Restore, Restores


@dataclass(slots=True)
class _Incoming:
    request: Request
    allocation: Allocation | None = None
    offered_len: int = 0  # by a prefill server
    cached_tokens: int = 0  # those that no server had to compute


@dataclass(slots=True)
class _Outgoing:
    allocation: Allocation
    entries: list[list[Entry]]  # by group beside full attention: those that the transfer holds


@dataclass(slots=True)
class TransferOutcomes:
    """What the scheduler has to act on."""

    available: list[Request] = field(default_factory=list)  # these may queue
    failed: list[tuple[Request, Finish]] = field(default_factory=list)
    filled: list[tuple[Allocation, int]] = field(default_factory=list)  # with their cached tokens
    freed: list[Allocation] = field(default_factory=list)
    restored: list[Restore] = field(default_factory=list)


class Transfers:
    def __init__(self, memory: Memory, capacity: Capacity, connector: KVConnector | None) -> None:
        self.tier = HostTier(memory, capacity) if capacity.host_pages else None
        self.restores = Restores(memory, self.tier, self._start_restore) if self.tier else None
        self._memory = memory
        self._connector = connector
        self._role = capacity.disaggregation_mode
        self._ids = count()
        self._pending = 0  # transfers that have yet to end
        self._incoming: dict[int, _Incoming] = {}
        self._claims: dict[Request, int] = {}  # the ids of the incoming transfers that come from a peer
        self._outgoing: dict[int, _Outgoing] = {}
        self._evicted: dict[int, PagePairs] = {}  # on their way to the host tier
        self._growing: dict[int, int] = {}  # the size that the host tier will have
        self._restoring: dict[int, Restore] = {}
        self._prefilled: set[Allocation] = set()  # to be offered once they leave the batch

    @property
    def in_progress(self) -> bool:
        return self._pending > 0

    @property
    def allocations(self) -> list[Allocation]:
        filling = [incoming.allocation for incoming in self._incoming.values() if incoming.allocation]
        return [outgoing.allocation for outgoing in self._outgoing.values()] + filling

    @property
    def is_returning(self) -> bool:
        """Whether pages are held only by a copy to or from the host, which is soon over."""
        return bool(self._memory.cache.pool.outgoing or self._restoring)

    def held(self) -> InTransfer:
        """For the audit."""
        held = InTransfer(private_pages=[], prefixes=[], entries=[[] for _ in self._memory.cache.groups])
        for outgoing in self._outgoing.values():
            for entries, offered in zip(held.entries, outgoing.entries):
                entries += offered
        for restore in self._restoring.values():
            held.private_pages.extend(restore.added)
            held.prefixes.append((restore.node, restore.known))
            for entries, by_index in zip(held.entries, restore.entries):
                entries += by_index.values()
        return held

    def restores_for(self, request: Request) -> Restores | None:
        """None without a host tier, and for a request whose KV comes from a peer."""
        return None if request in self._claims else self.restores

    def claim(self, request: Request) -> bool:
        """Keeps a new request until its prefill server is ready. Pages taken sooner could deadlock the two."""
        if request.source.handoff is None or self._role != "decode":
            return False
        transfer_id = next(self._ids)
        self._claims[request] = transfer_id
        self._incoming[transfer_id] = _Incoming(request)
        self._start(ReceiveKV(transfer_id, request.source.handoff))
        return True

    def offered_len(self, request: Request) -> int:
        """After how many tokens the request could resume, with what a peer holds."""
        if request not in self._claims:
            return 0
        # The last token is computed here, so sampling, grammars and logprobs owe nothing to the other server.
        offered_len = self._incoming[self._claims[request]].offered_len
        length = min(offered_len, request.max_cached())
        if not self._memory.cache.groups:
            return request.boundary(length)
        # Windows and states are offered for that one length alone.
        return offered_len if request.boundary(length, self._memory.page_size) == offered_len else 0

    def fill(self, allocation: Allocation) -> bool:
        """Keeps a new allocation, if its KV comes from a peer."""
        transfer_id = self._claims.get(allocation.request)
        if transfer_id is None:
            return False
        incoming = self._incoming[transfer_id]
        incoming.allocation = allocation
        incoming.cached_tokens = min(incoming.cached_tokens, allocation.resume_len)
        runs = [group.incoming(allocation) for group in self._memory.groups]
        self._start(Fetch(transfer_id, [run for run in runs if run.pages]))
        return True

    def end(self, request: Request) -> None:
        """Hears that a request has ended, so that its peer need not wait."""
        allocation = request.allocation
        if request in self._claims:
            self._start(Cancel(self._claims[request]))
        elif request.source.handoff and self._role == "prefill":
            if allocation and allocation.computed_len >= request.num_prompt:
                self._prefilled.add(allocation)
            else:
                self._start(SendKV(next(self._ids), request.source.handoff, pages=[]))

    def keep(self, allocation: Allocation) -> bool:
        """Keeps an allocation that no step uses any more, if a peer is to take its KV."""
        handoff = allocation.request.source.handoff
        if allocation not in self._prefilled or handoff is None:
            return False
        self._prefilled.remove(allocation)
        self._memory.publish(allocation)
        self._offer(allocation, handoff)
        return True

    def send_evicted(self) -> None:
        """Orders one copy for all that the pool has evicted since the last call."""
        evicted = self.tier.take_unsent() if self.tier else None
        if evicted and evicted.pages:
            transfer_id = next(self._ids)
            self._evicted[transfer_id] = evicted
            self._start(HostCopy(transfer_id, evicted.pages, evicted.host_pages, to_host=True))

    def grow_tier(self) -> None:
        """Orders more of the host's memory if the tier needs it, one order at a time."""
        if self.tier is None or self._growing:
            return
        if pages := self.tier.next_size():
            transfer_id = next(self._ids)
            self._growing[transfer_id] = pages
            self._start(GrowTier(transfer_id, pages))

    def poll(self, wait: bool) -> TransferOutcomes | None:
        if not self._pending:
            return None
        assert self._connector is not None
        events = self._connector.poll_transfers(wait)
        if not events:
            return None
        outcomes = TransferOutcomes()
        for event in events:
            if isinstance(event, Available):
                incoming = self._incoming[event.id]
                incoming.offered_len = event.length
                incoming.cached_tokens = event.cached_tokens
                outcomes.available.append(incoming.request)
                continue
            self._pending -= 1
            if event.id in self._incoming:
                self._arrive(self._incoming.pop(event.id), event.failure, outcomes)
            elif event.id in self._outgoing:
                self._depart(self._outgoing.pop(event.id), outcomes)
            elif self.tier:
                self._end_on_host(event, outcomes)
        return outcomes

    def flush(self) -> None:
        if self.tier:
            self.tier.cache.clear()

    def _start(self, transfer: Transfer) -> None:
        assert self._connector is not None
        self._pending += isinstance(transfer, GrowTier | HostCopy | SendKV | ReceiveKV)
        self._connector.start_transfer(transfer)

    def _offer(self, allocation: Allocation, handoff: Handoff) -> None:
        """Full attention alone can resume after any token. Other groups can only where they have their entries."""
        cache = self._memory.cache
        request = allocation.request
        pages = allocation.pages.copy()
        length = request.num_prompt
        if cache.groups:
            key = request.key(0, request.boundary(length - 1, cache.page_size))
            pages = cache.resumable(request.namespace, key, request.boundary)
            length = len(pages) * cache.page_size
        entries = [group.resumed_from(pages) for group in cache.groups]
        for group, offered in zip(cache.groups, entries):
            group.hold(offered)
        transfer_id = next(self._ids)
        self._outgoing[transfer_id] = _Outgoing(allocation, entries)
        pages_by_group = [cache.in_pool(pages), *map(pages_of, entries)]
        self._start(SendKV(transfer_id, handoff, pages_by_group, length, request.cached_tokens or 0))

    def _start_restore(self, restore: Restore) -> None:
        self.send_evicted()  # it may read what those write
        transfer_id = next(self._ids)
        self._restoring[transfer_id] = restore
        self._start(HostCopy(transfer_id, restore.copy.pages, restore.copy.host_pages, to_host=False))

    def _end_on_host(self, done: Done, outcomes: TransferOutcomes) -> None:
        assert self.tier is not None and self.restores is not None
        if done.id in self._growing:
            self.tier.end_growth(self._growing.pop(done.id), done.failure)
        elif done.id in self._evicted:
            self.tier.sent(self._evicted.pop(done.id))
        elif done.id in self._restoring:
            restore = self._restoring.pop(done.id)
            self.restores.finish(restore)
            outcomes.restored.append(restore)

    def _depart(self, outgoing: _Outgoing, outcomes: TransferOutcomes) -> None:
        for group, entries in zip(self._memory.cache.groups, outgoing.entries):
            group.drop(entries)
        outcomes.freed.append(outgoing.allocation)

    def _arrive(self, incoming: _Incoming, failure: Finish | None, outcomes: TransferOutcomes) -> None:
        request = incoming.request
        allocation = incoming.allocation
        self._claims.pop(request, None)
        if failure and request.status != "finished":
            outcomes.failed.append((request, failure))
        if allocation is None:
            return
        if not failure:
            allocation.computed_len = allocation.planned_len = allocation.resume_len
        if failure or request.status == "finished":
            outcomes.freed.append(allocation)
        else:
            outcomes.filled.append((allocation, incoming.cached_tokens))
