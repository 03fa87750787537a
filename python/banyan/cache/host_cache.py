"""The host tier's index. It holds what the device has evicted, which is often only the end of a text.

So the pages of its radix tree are only names for stretches of text. KV, windows and checkpoints hang on the names,
wherever the host has them. What goes back to the device stays here as a duplicate, which is evicted first.
"""

from collections import OrderedDict
from collections.abc import Iterator

from msgspec import structs

from banyan.cache.audit import AuditError, audit
from banyan.cache.entry_cache import Entry, pages_of
from banyan.cache.page_pool import NEVER_USED, PagePool, Use
from banyan.cache.prefix_cache import PrefixCache
from banyan.cache.radix_cache import Node, RadixCache
from banyan.cache.returns import Returns
from banyan.protocol.capacity import Capacity


class _StoredKV:
    """Full attention's pages on the host. Implements page_pool.Tenant."""

    def __init__(self, pool: PagePool, tree: RadixCache) -> None:
        self.pages: dict[int, int] = {}  # by name
        self.duplicates: OrderedDict[int, None] = OrderedDict()  # the names of those that the device has too
        self._pool = pool
        self._tree = tree
        pool.tenants.insert(0, self)
        tree.on_evict.append(self.drop)

    @property
    def evictable_pages(self) -> int:
        return len(self.pages)

    def by_age(self) -> Iterator[tuple[Use, int]]:
        if self.duplicates:
            yield NEVER_USED, len(self.duplicates)
        if self.pages:
            yield from self._tree.by_age()

    def evict(self, pages: int, used_by: int | None = None) -> None:
        if self.duplicates:
            self.drop([name for name, _ in zip(self.duplicates, range(pages))])
        else:
            self._tree.evict(pages, used_by)

    def drop(self, names: list[int]) -> None:
        stored = [name for name in names if name in self.pages]
        self._pool.release([self.pages.pop(name) for name in stored])
        for name in stored:
            self.duplicates.pop(name, None)


class HostCache(PrefixCache):
    """Its methods take names that the caller has locked. Those that store give the host's pages to copy into."""

    def __init__(self, device: Capacity, returns: Returns) -> None:
        super().__init__(_on_host(device), returns)
        self.pool.resize(device.ready_host_pages)
        self._kv = _StoredKV(self.pool, self.tree)

    @property
    def is_empty(self) -> bool:
        return len(self.pool.free) == self.pool.num_pages

    @property
    def spare_pages(self) -> int:
        """How many pages it could take without losing any."""
        return len(self.pool.free) + len(self._kv.duplicates)

    def name(self, namespace: str, key: bytes) -> tuple[Node, list[int]]:
        """A name for each page of the key, and the node that the caller must unlock."""
        tree = self.tree
        node, known = tree.lock_prefix(namespace, key)
        added = tree.allocate(len(key) // tree.page_bytes - len(known))
        node, _ = tree.extend(node, namespace, key[len(known) * tree.page_bytes :], added)
        return node, known + added

    def count_kv(self, names: list[int]) -> int:
        """How many leading names have their KV here."""
        stored = self._kv.pages
        return next((index for index, name in enumerate(names) if name not in stored), len(names))

    def store_kv(self, names: list[int]) -> dict[int, int]:
        """By name, for those that are new here, as far as there is room."""
        for name in names:
            self._kv.duplicates.pop(name, None)
        missing = [name for name in names if name not in self._kv.pages]
        self.pool.evict_until_free(len(missing))
        added = dict(zip(missing, self.pool.allocate(min(len(missing), len(self.pool.free)))))
        self._kv.pages |= added
        return added

    def store_entry(self, group_index: int, name: int, node: Node) -> list[int]:
        """No pages if the entry is here already, or if there is no room."""
        group = self.groups[group_index]
        if name in group.attached:
            group.rate(group.attached[name], promising=True)
            return []
        self.pool.evict_until_free(group.pages_per_entry)
        if len(self.pool.free) < group.pages_per_entry:
            return []
        [entry] = group.allocate(1)
        entry.promising = True
        group.attach(name, entry, node)
        group.drop([entry])
        return entry.pages

    def take_kv(self, names: list[int]) -> list[int]:
        """The pages to copy to the device. They are duplicates from now on."""
        self._kv.duplicates |= dict.fromkeys(reversed(names))
        return [self._kv.pages[name] for name in names]

    def take_entries(self, group_index: int, names: list[int]) -> list[int]:
        """As `take_kv`, for a group's windows or checkpoints."""
        group = self.groups[group_index]
        entries = [group.attached[name] for name in names]
        for entry in entries:
            group.rate(entry, promising=False)
        return pages_of(entries)

    def audit(self) -> None:
        names = {name for node in self.tree.nodes() for name in node.pages}
        if not self._kv.duplicates.keys() <= self._kv.pages.keys() <= names:
            raise AuditError("A page of the host tier hangs on a name that is not in its tree.")
        no_entries: list[list[Entry]] = [[] for _ in self.groups]
        audit(self, private_pages=[], prefixes=[], held_entries=no_entries, other_pages=self._kv.pages.values())


def _on_host(device: Capacity) -> Capacity:
    """The same groups, with no ceilings. There are names for all the text on both levels, and for one more."""
    pages = device.host_pages
    groups = tuple(structs.replace(group, max_entries=pages) for group in device.groups)
    text_pages = max(pages, device.num_pages * pages // device.pool_pages)
    names = text_pages + 2 * device.num_pages
    return structs.replace(device, has_full_layers=False, num_pages=names, extra_pages=pages, groups=groups)
