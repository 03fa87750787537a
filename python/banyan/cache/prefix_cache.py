"""One pool with the caches of all groups on it. The device has one, and the host tier another."""

from collections.abc import Callable

from banyan.cache.entry_cache import EntryCache
from banyan.cache.page_pool import PagePool
from banyan.cache.radix_cache import RadixCache
from banyan.cache.returns import Returns
from banyan.protocol.capacity import Capacity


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

    def resumable(self, namespace: str, key: bytes, boundary: Callable[[int, int], int]) -> list[int]:
        """The tree's pages for the longest prefix of `key` after which every group can resume.

        `boundary(length, unit)` is the last multiple of the unit, up to the length, at which the text may be cut.
        """
        pages = self.tree.peek(namespace, key)
        end = len(pages)
        while True:
            before = end
            end = boundary(end * self.page_size, self.page_size) // self.page_size
            for group in self.groups:
                end = group.resumable(pages, end)
            if end == before:
                return pages[:end]

    def in_pool(self, tree_pages: list[int]) -> list[int]:
        """The pool's pages that hold the KV of these pages of the tree."""
        return tree_pages if self.has_full_layers else []

    def _has_entries(self, tree_page: int) -> bool:
        return all(tree_page in group.attached for group in self.groups)
