"""One pool with the caches of all groups on it. The device has one, and the host tier another."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from banyan.cache.awaited import AwaitedPrefixes
from banyan.cache.entry_cache import Entry, EntryCache
from banyan.cache.page_pool import PagePool
from banyan.cache.radix_cache import Node, RadixCache
from banyan.cache.returns import Returns
from banyan.protocol.capacity import Capacity

Boundary = Callable[[int, int], int]
"""Takes a length and a unit. Gives the last multiple of the unit, up to the length, at which a text may be cut."""


class LowerLevel(Protocol):
    """Hears of each thing just before it is evicted, and may have the pool hold its pages back for a copy."""

    def keep_pages(self, leaf: Node, pages: list[int]) -> None:
        """These end the leaf. The entries that hang on them go too."""

    def keep_entry(self, group: EntryCache, entry: Entry) -> None: ...


class PrefixCache:
    def __init__(self, capacity: Capacity, returns: Returns) -> None:
        self.page_size = capacity.page_size
        self.pool = PagePool(capacity.pool_pages, returns)
        self.has_full_layers = capacity.has_full_layers
        tree_pool = self.pool if capacity.has_full_layers else PagePool(capacity.num_pages, returns)
        self.tree = RadixCache(tree_pool, capacity.page_size, capacity.num_pages)
        self.groups = [EntryCache(self.pool, group, capacity.page_size) for group in capacity.groups]
        self.tree.on_evict += [group.detach for group in self.groups]
        self.tree.can_resume_after = self._has_entries
        self.awaited = AwaitedPrefixes(self.tree, self.groups, returns)
        self.pool.give_up_awaited = tree_pool.give_up_awaited = self.awaited.give_up_one

    def evict_to(self, lower: LowerLevel) -> None:
        self.pool.evicts_to_host = True
        self.tree.before_evict = lower.keep_pages
        for group in self.groups:
            group.before_evict = lower.keep_entry

    def clear(self) -> None:
        """Discards all that no request holds."""
        while self.awaited.give_up_one():
            pass
        self.tree.clear()

    def supersede(self, namespace: str, key: bytes, first_page: int) -> None:
        """A conversation has gone on after `key`. The windows and checkpoints of its older turns are evicted first."""
        pages = self.tree.peek(namespace, key)
        for group in self.groups:
            for page in pages[first_page : group.first_needed(len(key) // self.tree.page_bytes)]:
                if page in group.attached:
                    group.rate(group.attached[page], promising=False)

    def resumable(self, namespace: str, key: bytes, boundary: Boundary) -> list[int]:
        """The tree's pages for the longest prefix of `key` after which every group can resume."""
        pages = self.tree.peek(namespace, key)

        def has_entry(group_index: int, index: int) -> bool:
            return pages[index] in self.groups[group_index].attached

        return pages[: self.last_resumable(len(pages), boundary, has_entry)]

    def last_resumable(self, end: int, boundary: Boundary, has_entry: Callable[[int, int], bool]) -> int:
        """The most pages of a text, up to `end`, after which every group can resume."""
        while True:
            before = end
            end = boundary(end * self.page_size, self.page_size) // self.page_size
            for group_index, group in enumerate(self.groups):
                end = group.resumable(end, partial(has_entry, group_index))
            if end == before:
                return end

    def in_pool(self, tree_pages: list[int]) -> list[int]:
        """The pool's pages that hold the KV of these pages of the tree."""
        return tree_pages if self.has_full_layers else []

    def _has_entries(self, tree_page: int) -> bool:
        return all(tree_page in group.attached for group in self.groups)
