"""The running requests, in the radix tree's order."""

from bisect import bisect_right

from banyan.cache.keys import common_length
from banyan.scheduler.request import Allocation


class Batch:
    """Allocations sorted by the tree pages that they hold, which puts those under any node side by side.

    The order and the overlaps change only when an allocation comes, goes or publishes pages, so a step's cost does
    not depend on the length of what is shared.
    """

    def __init__(self, page_size: int) -> None:
        self.allocations: list[Allocation] = []
        self._page_size = page_size
        self._prefixes: list[list[int]] = []
        self._shared: list[int] = []  # tokens in common with the allocation before

    def add(self, allocation: Allocation) -> None:
        prefix = allocation.pages[: allocation.tree_pages]
        index = bisect_right(self._prefixes, prefix)
        self.allocations.insert(index, allocation)
        self._prefixes.insert(index, prefix)
        self._shared.insert(index, 0)
        for changed in range(max(index, 1), min(index + 2, len(self.allocations))):
            shared_pages = common_length(self._prefixes[changed - 1], self._prefixes[changed])
            self._shared[changed] = shared_pages * self._page_size

    def remove(self, allocation: Allocation) -> None:
        index = self.allocations.index(allocation)
        del self.allocations[index]
        del self._prefixes[index]
        shared = self._shared.pop(index)
        if index < len(self.allocations):
            self._shared[index] = min(self._shared[index], shared)

    def own_pages(self, allocation: Allocation) -> int:
        """How many of the allocation's pages no other holds."""
        index = self.allocations.index(allocation)
        shared = max(self._shared[index : index + 2])
        return len(allocation.pages) - shared // self._page_size

    def rows(self) -> tuple[list[Allocation], list[int]]:
        """The allocations that have a `count`, and the tokens that each shares with the one before it."""
        rows = [allocation for allocation in self.allocations if allocation.count]
        if len(rows) == len(self.allocations):
            return rows, self._shared.copy()
        # Two rows share the least of the overlaps from one to the other.
        between_rows: list[int] = []
        least: int | None = None
        for allocation, shared in zip(self.allocations, self._shared):
            if least is None or shared < least:
                least = shared
            if allocation.count:
                between_rows.append(least)
                least = None
        return rows, between_rows
