"""Which adapters are loaded, and which of them hold the device's few LoRA slots."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from banyan.protocol.messages import GenerateRequest, RequestError
from banyan.scheduler.policy import ArrivalQueue
from banyan.scheduler.request import Allocation, Request, Tier


@dataclass(eq=False, slots=True)
class _LoraSlot:
    index: int
    key: str = ""
    holders: dict[Request, None] = field(default_factory=dict)  # they have allocations, or are about to
    filled: int = -1  # when, by the clock of claims
    used: int = -1


class LoraSlots:
    """Each load has a key of its own, which its requests carry into the prefix cache and onto the device.

    A request whose adapter finds no slot is parked, and others pass it. One slot is then closed to newcomers, and
    goes to the first of the parked once its holders have left. So no request starves, and the other slots stay busy.
    """

    def __init__(
        self,
        slots: int,
        names: Iterable[str],
        requeue: Callable[[Request], None],
        retract: Callable[[Allocation], None],
    ) -> None:
        self._slots = [_LoraSlot(index) for index in range(slots)]
        self._requeue = requeue
        self._retract = retract
        self._keys = {name: name for name in names}
        self._pinned: set[str] = set()
        self._open = Counter[str]()  # requests, by key
        self._unloaded: set[str] = set()  # keys that the runner has yet to forget
        self._parked: dict[str, ArrivalQueue] = {}
        self._closed: tuple[_LoraSlot, Tier] | None = None  # for a request of that tier
        self._clock = count()

    def check_load(self, name: str, pinned: bool, replaces: bool) -> None:
        if name in self._keys and not replaces:
            raise RequestError(f"The adapter {name!r} is loaded. Unload it, or send `load_inplace`.", "lora_name")
        most_pinned = len(self._slots) - 1
        others_pinned = len(self._pinned - {self._keys.get(name)})
        if pinned and others_pinned >= most_pinned:
            raise RequestError(f"At most {most_pinned} adapters may be pinned: --max-device-loras less one.", "pinned")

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
        key = self._keys.pop(name)
        self._unloaded.add(key)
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
        key = request.source.adapter
        self._open[key] -= 1
        if not self._open[key]:
            del self._open[key]
        if request.allocation is None:
            self.leave(request)

    def claim(self, request: Request) -> bool:
        """Whether the request holds a slot. If not, it is parked, and the caller takes it out of the queue."""
        if request.lora_slot is not None:
            return True
        slot = self._find(request.source.adapter)
        if slot is None or (self._closed and self._closed[0] is slot and self._closed[1] <= request.tier):
            self._parked.setdefault(request.source.adapter, ArrivalQueue()).push(request)
            return False
        self._hold(slot, request)
        return True

    def leave(self, request: Request) -> None:
        if request.lora_slot is not None:
            slot = self._slots[request.lora_slot]
            request.lora_slot = None
            del slot.holders[request]
            slot.used = next(self._clock)

    def settle(self) -> None:
        """Before a step is planned: gives the parked what slots there are, and makes way for the first of the rest."""
        while first := self._first_parked():
            slot = self._find(first.source.adapter)
            if slot is None:
                if self._make_way(first.tier).holders:
                    return
                continue
            self._hold(slot, first)
            self._closed = None
            queue = self._parked.pop(slot.key)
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

    def _find(self, key: str) -> _LoraSlot | None:
        """The adapter's slot, or else the idle one that was used least recently."""
        idle = (slot for slot in self._slots if not (slot.holders or slot.key in self._pinned))
        own = next((slot for slot in self._slots if slot.key == key), None)
        return own or min(idle, key=lambda slot: slot.used, default=None)

    def _hold(self, slot: _LoraSlot, request: Request) -> None:
        if slot.key != request.source.adapter:
            slot.key = request.source.adapter
            slot.filled = next(self._clock)
            if self._closed and self._closed[0] is slot:
                self._closed = None
        slot.holders[request] = None
        request.lora_slot = slot.index

    def _make_way(self, tier: Tier) -> _LoraSlot:
        """Closes the slot that has been filled longest, or one that only later tiers hold. Those leave at once."""
        if self._closed is None or self._closed[1] != tier:
            free = [slot for slot in self._slots if slot.key not in self._pinned]
            weak = [slot for slot in free if all(holder.tier > tier for holder in slot.holders)]
            self._closed = min(weak or free, key=lambda slot: slot.filled), tier
        slot = self._closed[0]
        for holder in [holder for holder in slot.holders if holder.tier > tier]:
            if holder.allocation is None:
                self.leave(holder)
            elif holder.status == "running":
                self._retract(holder.allocation)
        return slot
