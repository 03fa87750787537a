"""What a window or a recurrent group keeps in the prefix cache.

The radix tree has only full attention's pages. Another group's entry, which is a page's worth of window KV or one
checkpoint of a state, hangs on the tree's page for the same tokens. So a prefix takes one walk and one lock.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from banyan.cache.page_pool import NEVER_USED, PagePool, Use, eviction_order
from banyan.cache.radix_cache import Node
from banyan.protocol.capacity import GroupCapacity


@dataclass(eq=False, slots=True)
class Entry:
    pages: list[int]  # empty once it is evicted
    holders: int = 0
    tree_page: int | None = None  # that it hangs on
    attached_above: Node | None = None  # that page is in this node or above it, however the tree is split later
    promising: bool = False  # a request is likely to resume from it. Other entries are evicted first.
    pending: bool = False  # its owner may yet hang it on the tree, so it stays while nobody holds it

    def node(self) -> Node:
        """The one that has its page."""
        node = self.attached_above
        while node is not None and self.tree_page not in node.pages:
            node = node.parent
        assert node is not None
        return node


class EntryCache:
    """An entry is held by requests, or else idle, and may be evicted. Implements page_pool.Tenant.

    An `end` is a number of a text's leading pages.
    """

    def __init__(self, pool: PagePool, group: GroupCapacity, page_size: int) -> None:
        self.pool = pool
        self.limit = group.max_entries
        self.pages_per_entry = group.pages_per_entry
        self.window = group.window
        self.attached: dict[int, Entry] = {}  # by the tree's page
        self.idle: OrderedDict[Entry, Use] = OrderedDict()  # with the time of its last use, the oldest first
        self.spared: set[Entry] = set()  # those that would be idle if they were not awaited
        self.used = 0  # entries
        self.before_evict: Callable[[EntryCache, Entry], None] = lambda group, entry: None  # not told of `detach`
        self._awaited: Counter[int] = Counter()  # by the tree's page
        self._page_size = page_size
        pool.tenants.append(self)

    @property
    def evictable_pages(self) -> int:
        return (len(self.idle) + len(self.spared)) * self.pages_per_entry

    @property
    def room(self) -> int:
        """How many more entries the limit lets requests hold."""
        return self.limit - self.used + len(self.idle) + len(self.spared)

    @property
    def available(self) -> int:
        """How many entries it could take at once."""
        return min(self.room, self.pool.available_now // self.pages_per_entry)

    def first_needed(self, end: int) -> int:
        """To resume after `end` pages, the group needs the entries on the pages from this one on."""
        if self.window is None:
            return max(0, end - 1)
        return max(0, end * self._page_size - self.window + 1) // self._page_size

    def resumable(self, end: int, has_entry: Callable[[int], bool]) -> int:
        """The most pages, up to `end`, after which the group can resume. `has_entry` takes the index of a page."""
        index = end
        while index > self.first_needed(end):
            index -= 1
            if not has_entry(index):
                end = index
        return end

    def resumed_from(self, tree_pages: list[int]) -> list[Entry]:
        """The entries needed to resume after all these pages."""
        first = self.first_needed(len(tree_pages))
        return [self.attached[page] for page in tree_pages[first:]]

    def allocate(self, count: int) -> list[Entry]:
        """Takes up to `available` entries, and holds them."""
        entries = []
        for _ in range(count):
            if self.used == self.limit:
                self.pool.evict_from([self], self.pages_per_entry)
            entries.append(Entry(self.pool.allocate(self.pages_per_entry), holders=1))
            self.used += 1
        return entries

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.idle.pop(entry, None)
            self.spared.discard(entry)
            entry.holders += 1

    def drop(self, entries: Iterable[Entry]) -> None:
        """Undoes `hold` or `allocate`."""
        for entry in entries:
            entry.holders -= 1
            if entry.holders:
                continue
            if entry.tree_page is None and not entry.pending:
                self._free(entry)
            elif entry.tree_page in self._awaited:
                self.spared.add(entry)
            elif entry.promising:
                self.idle[entry] = self.pool.now()
            else:
                self.idle[entry] = NEVER_USED
                self.idle.move_to_end(entry, last=False)

    def rate(self, entry: Entry, promising: bool) -> None:
        """Moves an entry to the back of the order of eviction, or to its front."""
        self.hold([entry])
        entry.promising = promising
        self.drop([entry])

    def await_entries(self, tree_pages: list[int]) -> None:
        """Spares the entries that hang on these pages, now or later, until `stop_awaiting`."""
        self._awaited.update(tree_pages)
        self._requeue(tree_pages)

    def stop_awaiting(self, tree_pages: list[int]) -> None:
        for page in tree_pages:
            self._awaited[page] -= 1
            if not self._awaited[page]:
                del self._awaited[page]
        self._requeue(tree_pages)

    def attach(self, tree_page: int, entry: Entry, node: Node) -> None:
        """Offers the tree a held entry that no step will write again. The first offer for a page stands.

        The page is in the node, or above it.
        """
        if tree_page not in self.attached and entry.tree_page is None:
            self.attached[tree_page] = entry
            entry.tree_page = tree_page
            entry.attached_above = node

    def detach(self, tree_pages: list[int]) -> None:
        """Evicts what hangs on pages that leave the tree. It is idle, since a holder would have locked the page."""
        for tree_page in tree_pages:
            if tree_page in self.attached:
                self._evict(self.attached[tree_page])

    def by_age(self) -> Iterator[tuple[Use, int]]:
        return ((use, self.pages_per_entry) for use in self.idle.values())

    def evict(self, pages: int, used_by: int | None = None) -> None:
        entry = next(eviction_order(self.idle, used_by))
        self.before_evict(self, entry)
        self._evict(entry)

    def _requeue(self, tree_pages: list[int]) -> None:
        entries = [self.attached[page] for page in tree_pages if page in self.attached]
        self.hold(entries)
        self.drop(entries)

    def _evict(self, entry: Entry) -> None:
        del self.idle[entry]
        if entry.tree_page is not None:
            del self.attached[entry.tree_page]
            entry.tree_page = None
        self._free(entry)

    def _free(self, entry: Entry) -> None:
        self.pool.release(entry.pages)
        entry.pages = []
        self.used -= 1


def pages_of(entries: Iterable[Entry]) -> list[int]:
    return [page for entry in entries for page in entry.pages]
