"""The requests that wait for KV from elsewhere, and the allocations whose KV is on its way out.

While a transfer may touch an allocation's pages, the allocation is held here and is in no step. Only the transfer's
Done lets it go, even after an abort, so no page changes hands under a copy.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from banyan.cache.entry_cache import Entry, pages_of
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Finish, Handoff
from banyan.protocol.transfer import Available, Cancel, Claim, Copy, Fetch, KVConnector, Offer
from banyan.scheduler.host_tier import HostTier
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request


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
    to_peer: bool


@dataclass(slots=True)
class TransferOutcomes:
    """What the scheduler has to act on."""

    available: list[Request] = field(default_factory=list)  # these may queue
    failed: list[tuple[Request, Finish]] = field(default_factory=list)
    filled: list[tuple[Allocation, int]] = field(default_factory=list)  # with their cached tokens
    freed: list[Allocation] = field(default_factory=list)


class Transfers:
    def __init__(self, memory: Memory, capacity: Capacity, connector: KVConnector | None) -> None:
        self.tier = HostTier(memory, capacity) if capacity.host_pages else None
        self._memory = memory
        self._connector = connector
        self._role = capacity.disaggregation_mode
        self._ids = count()
        self._pending = 0  # transfers that have yet to end
        self._incoming: dict[int, _Incoming] = {}
        self._claims: dict[Request, int] = {}  # the ids of the incoming transfers that come from a peer
        self._outgoing: dict[int, _Outgoing] = {}
        self._holds: Counter[Allocation] = Counter()  # how many outgoing transfers each allocation has
        self._prefilled: set[Allocation] = set()  # to be offered once they leave the batch

    @property
    def in_progress(self) -> bool:
        return self._pending > 0

    @property
    def allocations(self) -> list[Allocation]:
        filling = [incoming.allocation for incoming in self._incoming.values() if incoming.allocation]
        return [*self._holds, *filling]

    @property
    def is_returning(self) -> bool:
        """Whether an allocation is held only by a copy to the host, which is soon over."""
        offers = sum(outgoing.to_peer for outgoing in self._outgoing.values())
        return len(self._holds) > offers

    def held_entries(self) -> list[list[Entry]]:
        """For the audit."""
        groups = range(len(self._memory.cache.groups))
        return [[entry for each in self._outgoing.values() for entry in each.entries[group]] for group in groups]

    def claim(self, request: Request) -> bool:
        """Keeps a new request until its prefill server is ready. Pages taken sooner could deadlock the two."""
        if request.source.handoff is None or self._role != "decode":
            return False
        transfer_id = next(self._ids)
        self._claims[request] = transfer_id
        self._incoming[transfer_id] = _Incoming(request)
        self._start(Claim(transfer_id, request.source.handoff))
        return True

    def available_len(self, request: Request) -> int:
        """After how many tokens the request could resume, with what a peer or the host tier holds."""
        if request not in self._claims:
            return self.tier.cached_tokens(request) if self.tier else 0
        # The last token is computed here, so sampling, grammars and logprobs owe nothing to the other server.
        offered_len = self._incoming[self._claims[request]].offered_len
        length = min(offered_len, request.max_cached())
        if not self._memory.cache.groups:
            return request.boundary(length)
        # Windows and states are offered for that one length alone.
        return offered_len if request.boundary(length, self._memory.page_size) == offered_len else 0

    def fill(self, allocation: Allocation) -> bool:
        """Keeps a new allocation, if some of its KV has to be fetched."""
        request = allocation.request
        if request not in self._claims and not allocation.awaits_transfer:
            return False
        runs = [group.incoming(allocation) for group in self._memory.groups]
        if request in self._claims:
            transfer_id = self._claims[request]
            incoming = self._incoming[transfer_id]
            incoming.allocation = allocation
            incoming.cached_tokens = min(incoming.cached_tokens, allocation.resume_len)
            self._start(Fetch(transfer_id, [run for run in runs if run.pages]))
            return True
        assert self.tier is not None
        transfer_id = next(self._ids)
        self._incoming[transfer_id] = _Incoming(request, allocation, cached_tokens=allocation.resume_len)
        pages = [page for run in runs for page in run.pages]
        self._start(Copy(transfer_id, pages, self.tier.find(allocation, runs), to_host=False))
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
                self._start(Offer(next(self._ids), request.source.handoff, pages=[]))

    def keep(self, allocation: Allocation) -> bool:
        """Keeps an allocation that no step uses any more, if its KV has somewhere to go."""
        handoff = allocation.request.source.handoff
        self._memory.publish(allocation)
        if allocation in self._prefilled and handoff:
            self._prefilled.remove(allocation)
            self._offer(allocation, handoff)
        if self.tier:
            backup = self.tier.add(allocation)
            if backup.pages:
                transfer_id = self._hold(_Outgoing(allocation, backup.entries, to_peer=False))
                self._start(Copy(transfer_id, backup.pages, backup.host_pages, to_host=True))
        return allocation in self._holds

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
        return outcomes

    def flush(self) -> None:
        if self.tier:
            self.tier.cache.tree.clear()

    def _start(self, transfer: Copy | Offer | Claim | Fetch | Cancel) -> None:
        assert self._connector is not None
        self._pending += isinstance(transfer, Copy | Offer | Claim)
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
        transfer_id = self._hold(_Outgoing(allocation, entries, to_peer=True))
        pages_by_group = [cache.in_pool(pages), *map(pages_of, entries)]
        self._start(Offer(transfer_id, handoff, pages_by_group, length, request.cached_tokens or 0))

    def _hold(self, outgoing: _Outgoing) -> int:
        transfer_id = next(self._ids)
        self._outgoing[transfer_id] = outgoing
        self._holds[outgoing.allocation] += 1
        for group, entries in zip(self._memory.cache.groups, outgoing.entries):
            group.hold(entries)
        return transfer_id

    def _depart(self, outgoing: _Outgoing, outcomes: TransferOutcomes) -> None:
        for group, entries in zip(self._memory.cache.groups, outgoing.entries):
            group.drop(entries)
        self._holds[outgoing.allocation] -= 1
        if not self._holds[outgoing.allocation]:
            del self._holds[outgoing.allocation]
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
