"""What seats hold in the groups beside the full one: a trailing window of pages, or a recurrent state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from banyan.cache.side_cache import SideCache
from banyan.protocol.capacity import SideGroup
from banyan.protocol.plan import SAVES, PageWrite, StateRow, StepPlan
from banyan.scheduler.memory import HEADROOM
from banyan.scheduler.request import Allocation


class Side(ABC):
    """Lengths are in tokens. An `end` and a `first` are indices among a request's pages."""

    def __init__(self, group: SideGroup, page_size: int) -> None:
        self.cache, self._page_size = SideCache(group.num_pages), page_size

    @abstractmethod
    def first(self, end: int) -> int:
        """To resume after `end` pages, the group needs what hangs on those from this one on."""

    def resumable(self, tree_pages: list[int], end: int) -> int:
        """The most of these pages, up to `end`, after which the group can resume."""
        index = end
        while index > self.first(end):
            index -= 1
            if tree_pages[index] not in self.cache.beside:
                end = index
        return end

    def resumed_from(self, hit: list[int]) -> list[int]:
        return [self.cache.beside[page] for page in hit[self.first(len(hit)) :]]

    @abstractmethod
    def admits(self, hit: list[int], length: int) -> bool:
        """Whether there are pages for a newcomer that resumes after `hit`, and goes on to `length`."""

    @abstractmethod
    def seat(self, seat: Allocation) -> None: ...

    def can_grow(self, seat: Allocation, length: int) -> bool:
        return True

    def grow(self, seat: Allocation, length: int, wanted: int) -> None:  # noqa: B027
        """Finds pages up to `length`, and up to `wanted` if they can be spared. The seat's room ends with them."""

    def expect(self, seat: Allocation, length: int) -> None:  # noqa: B027
        """Other requests are likely to resume from this much of the seat's prompt."""

    @abstractmethod
    def describe(self, plan: StepPlan, seats: list[Allocation]) -> None:
        """Adds the group's part to a plan whose rows are these seats."""

    @abstractmethod
    def publish(self, seat: Allocation, start: int) -> None:
        """The seat's pages from `start` to `in_tree` have just entered the tree."""

    @abstractmethod
    def let_go(self) -> bool:
        """Drops what no step will read again. Returns whether there was any."""

    @abstractmethod
    def release(self, seat: Allocation) -> None: ...

    @abstractmethod
    def held(self) -> list[int]: ...


@dataclass(slots=True)
class _Trail:
    pages: list[int]  # 0 before `first`
    first: int
    written: int = 0  # leading entries that the device's table agrees with


class Windows(Side):
    """Attention loads some keys that it then masks, so the device is told of each page that is gone."""

    def __init__(self, group: SideGroup, page_size: int, number: int) -> None:
        super().__init__(group, page_size)
        assert group.window is not None
        self._window, self._number = group.window, number
        self._trails: dict[Allocation, _Trail] = {}

    def first(self, end: int) -> int:
        return max(0, end * self._page_size - self._window + 1) // self._page_size

    def admits(self, hit: list[int], length: int) -> bool:
        return self.cache.idle_among(self.resumed_from(hit)) + self._pages_for(length) - len(hit) <= self._spare()

    def seat(self, seat: Allocation) -> None:
        first, pages = self.first(seat.in_tree), self.cache.hold(self.resumed_from(seat.pages[: seat.in_tree]))
        self._trails[seat] = _Trail([0] * first + pages, first)

    def can_grow(self, seat: Allocation, length: int) -> bool:
        return self._pages_for(length) - len(self._trails[seat].pages) <= self.cache.available

    def grow(self, seat: Allocation, length: int, wanted: int) -> None:
        pages = self._trails[seat].pages
        spared = min(self._pages_for(wanted) - len(pages), self._spare())
        pages += self.cache.allocate(max(self._pages_for(length) - len(pages), spared, 0))
        seat.room = min(seat.room, len(pages) * self._page_size)

    def describe(self, plan: StepPlan, seats: list[Allocation]) -> None:
        for seat in seats:
            trail = self._trails[seat]
            if trail.written < len(trail.pages):
                plan.page_writes.append(PageWrite(seat.slot, trail.written, trail.pages[trail.written :], self._number))
                trail.written = len(trail.pages)

    def publish(self, seat: Allocation, start: int) -> None:
        trail = self._trails[seat]
        for index in range(max(start, trail.first), seat.in_tree):
            self.cache.attach(seat.pages[index], trail.pages[index])

    def let_go(self) -> bool:
        """A seat keeps the window behind its last full page, where the next turn of its conversation resumes."""
        dropped = False
        for seat, trail in self._trails.items():
            first = self.first(min(seat.computed, len(seat.request.tokens)) // self._page_size)
            if first > trail.first:
                self.cache.drop(trail.pages[trail.first : first])
                trail.pages[trail.first : first] = [0] * (first - trail.first)
                trail.first, trail.written, dropped = first, min(trail.written, trail.first), True
        return dropped

    def release(self, seat: Allocation) -> None:
        trail = self._trails.pop(seat)
        self.cache.drop(trail.pages[trail.first :])

    def held(self) -> list[int]:
        return [page for trail in self._trails.values() for page in trail.pages[trail.first :]]

    def _spare(self) -> int:
        return self.cache.available - self._pages_for(HEADROOM * len(self._trails))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


class _Checkpoint(NamedTuple):
    length: int
    page: int


@dataclass(slots=True)
class _Recurrence:
    live: int  # the page that each of the seat's steps updates
    start: int  # the length that it resumed from
    source: list[int]  # the checkpoint there, until a step has read it
    expected: set[int] = field(default_factory=set)
    saved: list[_Checkpoint] = field(default_factory=list)  # not yet in the tree


class States(Side):
    """A page is the state of all recurrent layers. A checkpoint is a copy, made by a step as it passes a page's end."""

    def __init__(self, group: SideGroup, page_size: int, caching: bool) -> None:
        super().__init__(group, page_size)
        self._caching = caching
        self._seats: dict[Allocation, _Recurrence] = {}

    def first(self, end: int) -> int:
        return max(0, end - 1)

    def admits(self, hit: list[int], length: int) -> bool:
        return self.cache.idle_among(self.resumed_from(hit)) < self.cache.available

    def seat(self, seat: Allocation) -> None:
        source = self.cache.hold(self.resumed_from(seat.pages[: seat.in_tree]))
        self._seats[seat] = _Recurrence(self.cache.allocate(1)[0], seat.computed, source)

    def expect(self, seat: Allocation, length: int) -> None:
        self._seats[seat].expected.add(length)

    def describe(self, plan: StepPlan, seats: list[Allocation]) -> None:
        for seat, start in zip(seats, plan.starts):
            own = self._seats[seat]
            source = own.live if start > own.start else own.source[0] if own.source else 0
            passes = self._caching and start // self._page_size < seat.planned // self._page_size
            plan.state_rows.append(StateRow(source, own.live, self._save(seat, own, start) if passes else ()))

    def _save(self, seat: Allocation, own: _Recurrence, start: int) -> tuple[tuple[int, int], ...]:
        """Checkpoints where others are expected, and else at the row's last page. Output keeps only its newest."""
        lengths = sorted(length for length in own.expected if start < length <= seat.planned)
        lengths = lengths[:-1][: SAVES - 1] + lengths[-1:] or [seat.planned - seat.planned % self._page_size]
        if own.saved and own.saved[-1].length > seat.prefill_end:
            pages = [own.saved.pop().page]
        else:
            pages = self.cache.allocate(min(len(lengths), self.cache.available))
        own.saved += map(_Checkpoint, lengths, pages)
        return tuple((length - start, page) for length, page in zip(lengths, pages))

    def publish(self, seat: Allocation, start: int) -> None:
        own = self._seats[seat]
        while own.saved and own.saved[0].length <= seat.in_tree * self._page_size:
            length, page = own.saved.pop(0)
            self.cache.attach(seat.pages[length // self._page_size - 1], page)
            self.cache.drop([page], promising=length in own.expected or length >= seat.prefill_end)

    def let_go(self) -> bool:
        read = [own for seat, own in self._seats.items() if own.source and seat.computed > own.start]
        for own in read:
            self.cache.drop([own.source.pop()])
        return bool(read)

    def release(self, seat: Allocation) -> None:
        self.cache.drop(_pages_of(self._seats.pop(seat)))

    def held(self) -> list[int]:
        return [page for own in self._seats.values() for page in _pages_of(own)]


def _pages_of(own: _Recurrence) -> list[int]:
    return [own.live, *own.source, *(checkpoint.page for checkpoint in own.saved)]
