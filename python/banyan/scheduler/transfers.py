"""The requests that wait for KV from elsewhere, and the seats whose KV is on its way out.

While a transfer may touch a seat's pages, the seat is held here and is in no step. Only the transfer's Done lets it
go, even after an abort, so no page changes hands under a copy.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from banyan.protocol.messages import Finish
from banyan.protocol.transfer import Available, Cancel, Claim, Copy, Fetch, Mover, Offer
from banyan.scheduler.host_tier import HostTier
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request


@dataclass(slots=True)
class _Incoming:
    request: Request
    seat: Allocation | None = None
    length: int = 0  # the tokens that the seat will have KV for
    cached: int = 0  # of those, the ones that no server had to compute


@dataclass(slots=True)
class Landed:
    """What the scheduler has to act on."""

    available: list[Request] = field(default_factory=list)  # these may queue
    failed: list[tuple[Request, Finish]] = field(default_factory=list)
    filled: list[tuple[Allocation, int]] = field(default_factory=list)  # with their cached tokens
    freed: list[Allocation] = field(default_factory=list)


class Transfers:
    def __init__(self, memory: Memory, mover: Mover) -> None:
        self._memory, self._mover = memory, mover
        self._tier = HostTier(memory, mover.host_pages) if mover.host_pages else None
        self._ids = count()
        self._incoming: dict[int, _Incoming] = {}
        self._claims: dict[Request, int] = {}  # those of them that come from a peer
        self._outgoing: dict[int, Allocation] = {}
        self._holds: Counter[Allocation] = Counter()  # how many of those each seat has
        self._offers: set[int] = set()  # and the ones that go to a peer
        self._prefilled: set[Allocation] = set()  # to be offered once they leave the batch

    @property
    def seats(self) -> list[Allocation]:
        return [*self._holds, *(incoming.seat for incoming in self._incoming.values() if incoming.seat)]

    @property
    def is_returning(self) -> bool:
        """Whether a seat is held only by a copy to the host, which is soon over."""
        return len(self._holds) > len(self._offers)

    def claim(self, request: Request) -> bool:
        """Keeps a new request until its prefill server is ready. Pages taken sooner could deadlock the two."""
        if request.source.handoff is None or self._mover.role != "decode":
            return False
        self._claims[request] = id = next(self._ids)
        self._incoming[id] = _Incoming(request)
        self._mover.start(Claim(id, request.source.handoff))
        return True

    def fill(self, seat: Allocation) -> bool:
        """Keeps a new seat, if some of its KV can be fetched."""
        request, first, size = seat.request, seat.in_tree, self._memory.page_size
        if (id := self._claims.get(request)) is not None:
            # The last token is computed here, so sampling, grammars and logprobs owe nothing to the other server.
            length = request.boundary(request.max_cached())
            self._incoming[id] = _Incoming(request, seat, length, min(self._incoming[id].cached, length))
            self._mover.start(Fetch(id, first, seat.pages[first : -(-length // size)]))
        elif self._tier and (places := self._tier.find(seat)):
            id, end = next(self._ids), first + len(places)
            self._incoming[id] = _Incoming(request, seat, end * size, end * size)
            self._mover.start(Copy(id, seat.pages[first:end], places, to_host=False))
        return id is not None

    def end(self, request: Request) -> None:
        """Hears that a request has ended, so that its peer need not wait."""
        if (id := self._claims.get(request)) is not None:
            self._mover.start(Cancel(id))
        elif request.source.handoff and self._mover.role == "prefill":
            if request.seat and request.seat.computed >= request.num_prompt:
                self._prefilled.add(request.seat)
            else:
                self._mover.start(Offer(next(self._ids), request.source.handoff, [], 0))

    def keep(self, seat: Allocation) -> bool:
        """Keeps a seat that no step uses any more, if its KV has somewhere to go."""
        request = seat.request
        self._memory.free(self._memory.publish(seat))
        if seat in self._prefilled and request.source.handoff:
            self._prefilled.remove(seat)
            self._offers.add(id := self._hold(seat))
            self._mover.start(Offer(id, request.source.handoff, seat.pages.copy(), request.cached_tokens or 0))
        if self._tier and (missing := self._tier.add(seat))[0]:
            self._mover.start(Copy(self._hold(seat), *missing, to_host=True))
        return seat in self._holds

    def collect(self, wait: bool) -> Landed | None:
        if not (news := self._mover.take_news(wait)):
            return None
        landed = Landed()
        for item in news:
            if isinstance(item, Available):
                self._incoming[item.id].cached = item.cached_tokens
                landed.available.append(self._incoming[item.id].request)
            elif incoming := self._incoming.pop(item.id, None):
                self._arrive(incoming, item.failure, landed)
            elif seat := self._outgoing.pop(item.id, None):
                self._offers.discard(item.id)
                self._holds[seat] -= 1
                if not self._holds[seat]:
                    del self._holds[seat]
                    landed.freed.append(seat)
        return landed

    def flush(self) -> None:
        if self._tier:
            self._tier.cache.clear()

    def _hold(self, seat: Allocation) -> int:
        self._outgoing[id := next(self._ids)] = seat
        self._holds[seat] += 1
        return id

    def _arrive(self, incoming: _Incoming, failure: Finish | None, landed: Landed) -> None:
        request, seat = incoming.request, incoming.seat
        self._claims.pop(request, None)
        if failure and request.status != "finished":
            landed.failed.append((request, failure))
        if seat and not failure:
            seat.computed = seat.planned = incoming.length
        if seat and (failure or request.status == "finished"):
            landed.freed.append(seat)
        elif seat:
            landed.filled.append((seat, incoming.cached))
