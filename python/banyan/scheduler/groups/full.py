"""Full attention: a page for every `page_size` tokens. These are the pages that the radix tree is made of."""

from collections.abc import Sequence

from banyan.cache.prefix_cache import PrefixCache
from banyan.protocol.plan import PageWrite
from banyan.protocol.sizes import cdiv
from banyan.protocol.transfer import PageRun
from banyan.scheduler.groups.allocator import HEADROOM_TOKENS, GroupAllocator, GroupRows
from banyan.scheduler.request import Allocation


class FullAllocator(GroupAllocator):
    """A prompt takes all its pages at once. They are kept on the Allocation, since the batch is sorted by them."""

    def __init__(self, cache: PrefixCache) -> None:
        self.pages_per_entry = 1 if cache.has_full_layers else 0
        self._cache = cache
        self._tree = cache.tree
        self._page_size = cache.page_size

    @property
    def room(self) -> int:
        return self._tree.room

    def open(self, allocation: Allocation, hit: list[int]) -> None:
        request = allocation.request
        key = request.key(0, len(hit) * self._page_size)
        allocation.node, allocation.pages = self._tree.lock_prefix(request.namespace, key)
        allocation.tree_pages = len(hit)

    def missing(self, allocation: Allocation, length: int) -> int:
        return max(0, cdiv(length, self._page_size) - len(allocation.pages))

    def headroom(self, running: int) -> int:
        return cdiv(HEADROOM_TOKENS * running, self._page_size)

    def reserve(self, allocation: Allocation, length: int) -> None:
        allocation.pages += self._tree.allocate(self.missing(allocation, length))

    def reserve_ahead(self, allocation: Allocation, length: int) -> int:
        return len(allocation.pages) * self._page_size

    def incoming(self, allocation: Allocation) -> PageRun:
        end = cdiv(allocation.resume_len, self._page_size)
        pages = self._cache.in_pool(allocation.pages[allocation.tree_pages : end])
        return PageRun(group=0, first=allocation.tree_pages, pages=pages)

    def describe(self, rows: Sequence[Allocation]) -> GroupRows:
        described = GroupRows()
        for allocation in rows:
            sent = allocation.pages_sent
            if sent < len(allocation.pages):
                described.page_writes.append(PageWrite(allocation.slot, sent, allocation.pages[sent:]))
                allocation.pages_sent = len(allocation.pages)
        return described

    def publish(self, allocation: Allocation, start: int) -> None:
        """Where the tree has the pages already, the allocation takes the tree's, so that attention reads one copy."""
        request = allocation.request
        end = allocation.confirmed_len // self._page_size
        if end == start:
            return
        key = request.key(start * self._page_size, end * self._page_size)
        allocation.node, existing = self._tree.extend(
            allocation.node, request.namespace, key, allocation.pages[start:end]
        )
        allocation.tree_pages = end
        if existing:
            replaced = slice(start, start + len(existing))
            allocation.duplicates += allocation.pages[replaced]
            allocation.pages[replaced] = existing
            allocation.pages_sent = min(allocation.pages_sent, start)

    def release(self, allocation: Allocation) -> None:
        self._tree.free(allocation.take_duplicates())
        self._tree.free(allocation.pages[allocation.tree_pages :])
        self._tree.unlock(allocation.node)
