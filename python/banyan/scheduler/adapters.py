"""Which adapters are loaded, and which of them hold the device's few places."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from banyan.protocol.messages import GenerateRequest, RequestError
from banyan.scheduler.policy import ArrivalQueue
from banyan.scheduler.request import Allocation, Request, Tier


@dataclass(eq=False, slots=True)
class _Place:
    index: int
    key: str = ""
    holders: dict[Request, None] = field(default_factory=dict)  # they have seats, or are about to
    filled: int = -1  # when, by the clock of claims
    used: int = -1


class AdapterPlaces:
    """Each load has a key of its own, which its requests carry into the prefix cache and onto the device.

    A request whose adapter finds no place is parked, and others pass it. One place is then closed to newcomers, and
    goes to the first of the parked once its holders have left. So no request starves, and the other places stay busy.
    """

    def __init__(
        self,
        places: int,
        names: Iterable[str],
        requeue: Callable[[Request], None],
        retract: Callable[[Allocation], None],
    ) -> None:
        self._places = [_Place(index) for index in range(places)]
        self._requeue, self._retract = requeue, retract
        self._keys = {name: name for name in names}
        self._pinned: set[str] = set()
        self._open = Counter[str]()  # requests, by key
        self._unloaded: set[str] = set()  # keys that the runner has yet to forget
        self._parked: dict[str, ArrivalQueue] = {}
        self._closed: tuple[_Place, Tier] | None = None  # for a request of that tier
        self._clock = count()

    def check_load(self, name: str, pinned: bool, replaces: bool) -> None:
        if name in self._keys and not replaces:
            raise RequestError(f"The adapter {name!r} is loaded. Unload it, or send `load_inplace`.", "lora_name")
        if pinned and len(self._pinned - {self._keys.get(name)}) + 1 >= (places := len(self._places)):
            raise RequestError(f"At most {places - 1} adapters may be pinned: --max-device-loras less one.", "pinned")

    def load(self, name: str, key: str, pinned: bool) -> None:
        if name in self._keys:
            self.unload(name)
        self._keys[name] = key
        if pinned:
            self._pinned.add(key)

    def unload(self, name: str) -> None:
        """Open requests keep the adapter to their end."""
        if name not in self._keys:
            raise RequestError(f"No adapter named {name!r} is loaded.", "lora_name")
        self._unloaded.add(key := self._keys.pop(name))
        self._pinned.discard(key)

    def take_unused(self) -> list[str]:
        """The unloaded adapters whose last requests have now ended."""
        unused = [key for key in self._unloaded if key not in self._open]
        self._unloaded.difference_update(unused)
        return unused

    def open(self, source: GenerateRequest) -> GenerateRequest:
        """The request with a key in place of its adapter's name. The key is empty if that is not loaded."""
        if key := self._keys.get(source.adapter, ""):
            self._open[key] += 1
        return replace(source, adapter=key)

    def close(self, request: Request) -> None:
        self._open[key := request.source.adapter] -= 1
        if not self._open[key]:
            del self._open[key]
        if request.seat is None:
            self.leave(request)

    def claim(self, request: Request) -> bool:
        """Whether the request holds a place. If not, it is parked, and the caller takes it out of the queue."""
        if request.place is not None:
            return True
        place = self._find(request.source.adapter)
        if place is None or (self._closed and self._closed[0] is place and self._closed[1] <= request.tier):
            self._parked.setdefault(request.source.adapter, ArrivalQueue()).push(request)
            return False
        self._hold(place, request)
        return True

    def leave(self, request: Request) -> None:
        if request.place is not None:
            place, request.place = self._places[request.place], None
            del place.holders[request]
            place.used = next(self._clock)

    def settle(self) -> None:
        """Before a step is planned: gives the parked what places there are, and makes way for the first of the rest."""
        while first := self._first_parked():
            if (place := self._find(first.source.adapter)) is None:
                if self._make_way(first.tier).holders:
                    return
                continue
            self._hold(place, first)
            self._closed, queue = None, self._parked.pop(place.key)
            while request := queue.first():
                queue.pop()
                self._requeue(request)
        self._closed = None

    def _first_parked(self) -> Request | None:
        if not self._parked:
            return None
        self._parked = {key: queue for key, queue in self._parked.items() if queue.first()}
        firsts = (request for queue in self._parked.values() if (request := queue.first()))
        return min(firsts, key=lambda request: request.rank, default=None)

    def _find(self, key: str) -> _Place | None:
        """The adapter's place, or else the idle one that was used least recently."""
        idle = (place for place in self._places if not (place.holders or place.key in self._pinned))
        own = next((place for place in self._places if place.key == key), None)
        return own or min(idle, key=lambda place: place.used, default=None)

    def _hold(self, place: _Place, request: Request) -> None:
        if place.key != request.source.adapter:
            place.key, place.filled = request.source.adapter, next(self._clock)
            if self._closed and self._closed[0] is place:
                self._closed = None
        place.holders[request], request.place = None, place.index

    def _make_way(self, tier: Tier) -> _Place:
        """Closes the place that has been filled longest, or one that only later tiers hold. Those leave at once."""
        if self._closed is None or self._closed[1] != tier:
            free = [place for place in self._places if place.key not in self._pinned]
            weak = [place for place in free if all(holder.tier > tier for holder in place.holders)]
            self._closed = min(weak or free, key=lambda place: place.filled), tier
        place = self._closed[0]
        for holder in [holder for holder in place.holders if holder.tier > tier]:
            if holder.seat is None:
                self.leave(holder)
            elif holder.status == "running":
                self._retract(holder.seat)
        return place
