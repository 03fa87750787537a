"""The pool of equal pages that all cache groups draw on, under one eviction policy.

It evicts what was used least recently, unless returns.py has evidence that those pages are about to be used again.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple, Protocol, TypeVar

from banyan.cache.returns import Returns

Thing = TypeVar("Thing")


class Use(NamedTuple):
    """When something was last used."""

    time: int  # as Returns counts it
    serial: int


NEVER_USED = Use(-(1 << 62), 0)  # for what is to be evicted before all else


class Tenant(Protocol):
    """A cache whose unused pages the pool may take back."""

    @property
    def evictable_pages(self) -> int: ...

    def by_age(self) -> Iterator[tuple[Use, int]]:
        """Each thing that it could evict, with its pages, the oldest first."""

    def evict(self, pages: int, used_by: int | None = None) -> None:
        """Gives up one thing, or only so many pages of it if it can be cut.

        That is the newest that was last used by that time, or else the oldest.
        """


class PagePool:
    """Pages are numbered from 1, because page 0 takes the writes of padding."""

    def __init__(self, num_pages: int, returns: Returns) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, 0, -1))
        self.tenants: list[Tenant] = []
        self._returns = returns
        self._serials = count(1)

    @property
    def available(self) -> int:
        return len(self.free) + sum([tenant.evictable_pages for tenant in self.tenants])

    def now(self) -> Use:
        return Use(self._returns.now, next(self._serials))

    def allocate(self, num_pages: int) -> list[int]:
        """Takes up to `available` pages."""
        while len(self.free) < num_pages:
            self.evict_from(self.tenants, num_pages - len(self.free))
        start = len(self.free) - num_pages
        pages = self.free[start:]
        del self.free[start:]
        pages.reverse()
        return pages

    def release(self, pages: list[int]) -> None:
        self.free.extend(reversed(pages))

    def evict_from(self, tenants: Sequence[Tenant], pages: int) -> None:
        """Evicts one thing, or up to so many pages of it."""
        candidates = [tenant for tenant in tenants if tenant.evictable_pages]
        with_oldest = min(candidates, key=_oldest_use)
        cheapest_use = self._returns.cheapest_use(_oldest_use(with_oldest).time)
        if cheapest_use is None:
            with_oldest.evict(pages)
        else:
            # The radix tree comes first. Its pages take their entries along, and would be useless without them.
            candidates[0].evict(pages, used_by=cheapest_use)

    def has_cold(self, tenants: Sequence[Tenant], missing: int) -> bool:
        """Whether these tenants could give up so many pages that are unlikely to be used again."""
        for tenant in tenants:
            for use, pages in tenant.by_age():
                if missing <= 0 or self._returns.is_warm(use.time):
                    break
                missing -= pages
        return missing <= 0


def eviction_order(uses: OrderedDict[Thing, Use], used_by: int | None) -> Iterator[Thing]:
    """Those last used by that time, the newest first, and then all, the oldest first."""
    if used_by is not None:
        yield from (thing for thing, use in reversed(uses.items()) if use.time <= used_by)
    yield from uses


def _oldest_use(tenant: Tenant) -> Use:
    use, _ = next(tenant.by_age())
    return use
