"""What Memory asks of a cache group."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from banyan.cache.entry_cache import Entry
from banyan.protocol.plan import PageWrite, StateRow, StepPlan, StepResult
from banyan.protocol.transfer import PageRun
from banyan.scheduler.request import Allocation

# Admission leaves this many tokens free for each running request, so that a newcomer is seldom retracted at once.
HEADROOM_TOKENS = 32


@dataclass(slots=True)
class GroupRows:
    """A group's part of a step's plan."""

    page_writes: list[PageWrite] = field(default_factory=list)
    state_rows: list[StateRow] = field(default_factory=list)


class GroupAllocator(ABC):
    """Lengths are in tokens. Counts are in the group's entries, each of which takes `pages_per_entry` of the pool."""

    pages_per_entry: int

    @property
    @abstractmethod
    def room(self) -> int:
        """How many more entries the group's ceiling lets requests hold."""

    @abstractmethod
    def open(self, allocation: Allocation, hit: list[int]) -> None:
        """Holds what is cached for a newcomer, whose prefix hit is these pages of the tree."""

    @abstractmethod
    def missing(self, allocation: Allocation, length: int) -> int:
        """The entries that `reserve` cannot do without."""

    @abstractmethod
    def headroom(self, running: int) -> int:
        """The entries that admission leaves free for so many running requests."""

    @abstractmethod
    def reserve(self, allocation: Allocation, length: int) -> None:
        """Allocates what is `missing`."""

    @abstractmethod
    def incoming(self, allocation: Allocation) -> PageRun:
        """The pages that a transfer must fill, among all that it takes to resume at the allocation's `resume_len`."""

    @abstractmethod
    def describe(self, rows: Sequence[Allocation]) -> GroupRows:
        """The next step computes `count` tokens of each row, from its `planned_len` on."""

    @abstractmethod
    def publish(self, allocation: Allocation, start: int) -> None:
        """Offers the prefix cache what is committed. The tree had `start` of the allocation's pages before."""

    @abstractmethod
    def release(self, allocation: Allocation) -> None: ...

    def reserve_ahead(self, allocation: Allocation, length: int) -> int:
        """Once every group has what it must, takes what it can use. Returns the length that steps may now reach."""
        return sys.maxsize

    def foreseen(self) -> int:
        """The entries that the next steps will take beside those of `reserve`, if they are to be had at once."""
        return 0

    def expect(self, allocation: Allocation, length: int) -> None:  # noqa: B027
        """Hears that other requests are likely to resume after this much of the allocation's prompt."""

    def commit(self, rows: Sequence[Allocation], plan: StepPlan, result: StepResult) -> None:  # noqa: B027
        """Hears that the device has finished a step, before any of its rows is published or released."""

    def trim(self) -> bool:
        """Drops what no step will read again. Returns whether there was any."""
        return False

    def held(self) -> list[Entry]:
        """For the audit: each entry, once for each time that it is held."""
        return []
