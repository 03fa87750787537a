"""The pages of a window or state group. Each may hang on the tree's page for the same tokens."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from banyan.cache.audit import AuditError
from banyan.cache.page_pool import PagePool


class SideCache:
    """A page is free, or has holders, or is idle: only the tree has it, and it may be evicted wherever it hangs."""

    def __init__(self, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self.beside: dict[int, int] = {}  # by the tree's page
        self._hooks: dict[int, int] = {}  # the reverse
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first

    @property
    def available(self) -> int:
        return len(self.pool.free) + len(self._idle)

    def idle_among(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def allocate(self, count: int) -> list[int]:
        """Takes up to `available` pages, and holds them."""
        while len(self.pool.free) < count:
            self.detach([self._hooks[next(iter(self._idle))]])
        return self.hold(self.pool.take(count))

    def hold(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def drop(self, pages: Iterable[int], promising: bool = True) -> None:
        """Undoes `hold`. Pages that are not `promising` are evicted before all others."""
        for page in pages:
            if left := self._holders.pop(page) - 1:
                self._holders[page] = left
            elif page in self._hooks:
                self._idle[page] = None
                self._idle.move_to_end(page, last=promising)
            else:
                self.pool.give([page])

    def attach(self, tree_page: int, page: int) -> None:
        """Offers the tree a held page that no step will write again. The first offer stands."""
        if tree_page not in self.beside:
            self.beside[tree_page], self._hooks[page] = page, tree_page

    def detach(self, tree_pages: list[int]) -> None:
        """What hangs on them is idle, since its holders would have locked them."""
        for tree_page in tree_pages:
            if page := self.beside.pop(tree_page, None):
                del self._hooks[page], self._idle[page]
                self.pool.give([page])

    def audit(self, held: Iterable[int], tree_pages: set[int]) -> None:
        if Counter(held) != self._holders:
            raise AuditError("The counts of a side group's holders differ from what the seats hold.")
        if sorted([*self.pool.free, *self._holders, *self._idle]) != list(range(1, self.pool.num_pages + 1)):
            raise AuditError("A side group's page is lost, or is more than one of free, held and idle.")
        if self.beside != {hook: page for page, hook in self._hooks.items()} or self.beside.keys() - tree_pages:
            raise AuditError("A side group's page hangs on a page that is not in the tree.")
        if self._idle.keys() != self._hooks.keys() - self._holders.keys():
            raise AuditError("A side group's idle pages differ from those that only the tree has.")
