"""The pool of equal pages that all cache groups draw on, under one eviction policy: least recently used first."""

from itertools import count
from typing import Protocol


class Tenant(Protocol):
    """A cache whose unused pages the pool may take back."""

    @property
    def evictable_pages(self) -> int: ...

    def oldest_use(self) -> int:
        """When what it would evict next was last used, by the pool's clock."""

    def evict(self, pages: int) -> None:
        """Gives up that one thing, or only so many pages of it if it can be cut."""


class PagePool:
    """Pages are numbered from 1, because page 0 takes the writes of padding."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, 0, -1))
        self.tenants: list[Tenant] = []
        self._clock = count(1)

    @property
    def available(self) -> int:
        return len(self.free) + sum([tenant.evictable_pages for tenant in self.tenants])

    def now(self) -> int:
        return next(self._clock)

    def allocate(self, num_pages: int) -> list[int]:
        """Takes up to `available` pages."""
        while len(self.free) < num_pages:
            candidates = [tenant for tenant in self.tenants if tenant.evictable_pages]
            oldest = min(candidates, key=lambda tenant: tenant.oldest_use())
            oldest.evict(num_pages - len(self.free))
        start = len(self.free) - num_pages
        pages = self.free[start:]
        del self.free[start:]
        pages.reverse()
        return pages

    def release(self, pages: list[int]) -> None:
        self.free.extend(reversed(pages))
