"""The host tier's index: a second radix tree, whose pages are in host memory."""

from banyan.cache.page_pool import PagePool
from banyan.cache.radix_cache import RadixCache
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation


class HostTier:
    """It changes when a copy is ordered, not when it ends. Copies run in order, so it needs no locks."""

    def __init__(self, memory: Memory, num_pages: int) -> None:
        self.cache = RadixCache(PagePool(num_pages), memory.page_size)
        self._memory, self._page_size = memory, memory.page_size

    def find(self, seat: Allocation) -> list[int]:
        """The host pages that follow those which a new seat found on the device."""
        request = seat.request
        node, pages = self.cache.lock_prefix(request.namespace, self._memory.reusable(request))
        self.cache.unlock(node)
        end = request.boundary(len(pages) * self._page_size, self._page_size)
        return pages[seat.in_tree : end // self._page_size]

    def add(self, seat: Allocation) -> tuple[list[int], list[int]]:
        """Makes room for the seat's published pages. Returns those that were missing, and where each is to go."""
        cache, request, size = self.cache, seat.request, self._page_size
        node, held = cache.lock_prefix(request.namespace, request.key(0, seat.in_tree * size))
        start, end = len(held), min(seat.in_tree, len(held) + cache.available)
        places = cache.allocate(end - start)
        node, _ = cache.extend(node, request.namespace, request.key(start * size, end * size), places)
        cache.unlock(node)
        return seat.pages[start:end], places
