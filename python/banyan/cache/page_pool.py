"""The pool of equal pages that all cache groups draw on, under one eviction policy.

It evicts what was used least recently, unless returns.py has evidence that those pages are about to be used again.
What awaited.py knows to be needed soon goes last.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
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
        """Each thing that it could evict and that is not awaited, with its pages, the oldest first."""

    def evict(self, pages: int, used_by: int | None = None) -> None:
        """Gives up one thing, or only so many pages of it if it can be cut.

        That is the newest that was last used by that time, or else the oldest.
        """


class PagePool:
    """Pages are numbered from 1, because page 0 takes the writes of padding."""

    def __init__(self, num_pages: int, returns: Returns) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, 0, -1))
        self.total_allocated = 0  # pages, since the start
        self.evicts_to_host = False
        self.outgoing: set[int] = set()  # evicted, and free once a copy to the host tier has read them
        self.tenants: list[Tenant] = []
        self.give_up_awaited: Callable[[], bool] = lambda: False  # lets one awaited prefix be evicted, if there is any
        self._returns = returns
        self._serials = count(1)

    @property
    def available(self) -> int:
        return len(self.free) + len(self.outgoing) + sum([tenant.evictable_pages for tenant in self.tenants])

    @property
    def available_now(self) -> int:
        """Without waiting for a copy."""
        return len(self.free) if self.evicts_to_host else self.available

    def now(self) -> Use:
        return Use(self._returns.now, next(self._serials))

    def allocate(self, num_pages: int) -> list[int]:
        """Takes up to `available_now` pages."""
        self.evict_until_free(num_pages)
        start = len(self.free) - num_pages
        assert start >= 0
        pages = self.free[start:]
        del self.free[start:]
        pages.reverse()
        self.total_allocated += num_pages
        return pages

    def release(self, pages: list[int]) -> None:
        if self.outgoing:
            pages = [page for page in pages if page not in self.outgoing]
        self.free.extend(reversed(pages))

    def resize(self, num_pages: int) -> None:
        """Adds free pages, or takes away the highest ones, which must be free."""
        added = list(range(num_pages, self.num_pages, -1))
        self.free = added + [page for page in self.free if page <= num_pages]
        self.num_pages = num_pages

    def begin_copy(self, pages: list[int]) -> None:
        """Keeps pages that are about to be released from the free list, until `end_copy`."""
        self.outgoing.update(pages)

    def end_copy(self, pages: list[int]) -> None:
        self.outgoing.difference_update(pages)
        self.release(pages)

    def evict_until_free(self, num_pages: int) -> None:
        """Evicts until so many pages are free or outgoing, or nothing is left to evict."""
        while (missing := num_pages - len(self.free) - len(self.outgoing)) > 0:
            if not self.evict_from(self.tenants, missing):
                return

    def evict_from(self, tenants: Sequence[Tenant], pages: int) -> bool:
        """Evicts one thing, or up to so many pages of it. Returns False if these tenants have none."""
        while not (candidates := [tenant for tenant in tenants if any(tenant.by_age())]):
            if not any(tenant.evictable_pages for tenant in tenants) or not self.give_up_awaited():
                return False
        with_oldest = min(candidates, key=_oldest_use)
        cheapest_use = self._returns.cheapest_use(_oldest_use(with_oldest).time)
        if cheapest_use is None:
            with_oldest.evict(pages)
        else:
            # The radix tree comes first. Its pages take their entries along, and would be useless without them.
            candidates[0].evict(pages, used_by=cheapest_use)
        return True

    def has_cold(self, tenants: Sequence[Tenant], missing: int) -> bool:
        """Whether these tenants could give up so many pages that are unlikely to be used again."""
        return _oldest_suffice(tenants, missing, lambda time: not self._returns.is_warm(time))

    def has_one_offs(self, missing: int) -> bool:
        """Whether it could give up so many pages of traffic that never comes back."""
        return _oldest_suffice(self.tenants, missing, self._returns.is_one_off)


def eviction_order(uses: OrderedDict[Thing, Use], used_by: int | None) -> Iterator[Thing]:
    """Those last used by that time, the newest first, and then all, the oldest first."""
    if used_by is not None:
        yield from (thing for thing, use in reversed(uses.items()) if use.time <= used_by)
    yield from uses


def _oldest_suffice(tenants: Sequence[Tenant], missing: int, is_old_enough: Callable[[int], bool]) -> bool:
    for tenant in tenants:
        for use, pages in tenant.by_age():
            if missing <= 0 or not is_old_enough(use.time):
                break
            missing -= pages
    return missing <= 0


def _oldest_use(tenant: Tenant) -> Use:
    use, _ = next(tenant.by_age())
    return use
