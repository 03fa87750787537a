"""The host tier takes what the pool evicts, so the two together hold about the sum of their sizes.

An evicted page is free once it is copied. The pool evicts ahead of need, so that requests seldom wait for that.
The index changes when a copy is ordered, not when it ends. Copies run in order, so it needs no locks.

The host's memory is taken ahead of need too, since pinning it is far slower than copying. Only what is pinned is used.
If evictions outrun the pinning, the tier loses some text, and no request waits. Pinning stalls the device, so the tier
does not grow for text that nobody comes back to.
"""

import logging
import math
from dataclasses import dataclass, field

from banyan.cache.entry_cache import Entry, EntryCache
from banyan.cache.host_cache import HostCache
from banyan.cache.radix_cache import Node
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Finish
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Request

logger = logging.getLogger(__name__)

FREE_SHARE = 1 / 4  # of the device's pool. The tier grows while the two levels together have less room than this
GROWTH_SHARE = 1 / 32  # of the device's pool, which the tier grows by at a time


@dataclass(slots=True)
class PagePairs:
    """What one copy moves."""

    pages: list[int] = field(default_factory=list)
    host_pages: list[int] = field(default_factory=list)


class HostTier:
    """Implements prefix_cache.LowerLevel."""

    def __init__(self, memory: Memory, capacity: Capacity) -> None:
        self.cache = HostCache(capacity, memory.returns)
        self._most_pages = capacity.host_pages
        self._memory = memory
        self._device = memory.cache
        self._growth_pages = math.ceil(GROWTH_SHARE * self._device.pool.num_pages)
        self._has_room_until = 0  # the pool's `total_allocated` at which one-off text is counted again
        self._unsent = PagePairs()
        # A text is evicted piece by piece. Meanwhile it is locked here, and has a name for each of the device's pages.
        self._text_end = self.cache.tree.root
        self._names: dict[int, int] = {}
        self._can_resume = False  # whether it has a window or a checkpoint further on, without which KV is of no use
        memory.cache.evict_to(self)

    @property
    def spare_pages(self) -> int:
        """How many pages it could take without losing any, once it has grown."""
        return self.cache.spare_pages + self._most_pages - self.cache.pool.num_pages

    def hit(self, request: Request) -> tuple[list[int], list[int]]:
        """The longest prefix that the two levels can resume together: the device's pages of it, and the host's names.

        The names may end sooner than the pages do, or later.
        """
        key = self._memory.reusable(request)
        pages = self._device.tree.peek(request.namespace, key)
        names = self.cache.tree.peek(request.namespace, key)
        end = max(len(pages), len(names))
        if self._device.has_full_layers:
            end = len(pages) + self.cache.count_kv(names[len(pages) :])

        def has_entry(group_index: int, index: int) -> bool:
            if index < len(pages) and pages[index] in self._device.groups[group_index].attached:
                return True
            return index < len(names) and names[index] in self.cache.groups[group_index].attached

        end = self._device.last_resumable(end, request.boundary, has_entry)
        return pages[:end], names[:end]

    def cached_tokens(self, request: Request) -> int:
        """On either level."""
        if self.cache.is_empty:
            return self._memory.cached_tokens(request)
        return max(map(len, self.hit(request))) * self._device.page_size

    def keep_pages(self, leaf: Node, pages: list[int]) -> None:
        if pages[-1] not in self._names:
            self._open_text(leaf)
        for group in self._device.groups:
            for page in pages:
                if page in group.attached:
                    self.keep_entry(group, group.attached[page])
        by_name = {self._names.pop(page): page for page in pages}
        for group in self.cache.groups:
            self._can_resume |= not group.attached.keys().isdisjoint(by_name)
        if self._device.has_full_layers and self._can_resume:
            added = self.cache.store_kv(list(by_name))
            self._send([by_name[name] for name in added], list(added.values()))

    def keep_entry(self, group: EntryCache, entry: Entry) -> None:
        if not entry.promising or entry.tree_page is None:
            return
        if entry.tree_page not in self._names:
            self._open_text(entry.node())
        group_index = self._device.groups.index(group)
        host_pages = self.cache.store_entry(group_index, self._names[entry.tree_page], self._text_end)
        if host_pages:
            self._send(entry.pages, host_pages)

    def take_unsent(self) -> PagePairs:
        """What has been evicted since the last call. The caller owes the copy, and then `sent`."""
        self._close_text()
        unsent = self._unsent
        self._unsent = PagePairs()
        return unsent

    def sent(self, copied: PagePairs) -> None:
        self._device.pool.end_copy(copied.pages)

    def next_size(self) -> int | None:
        """The pages that the tier should grow to now, if any. The caller orders that, and then owes `end_growth`."""
        pages = self.cache.pool.num_pages
        if pages == self._most_pages or self._has_room():
            return None
        return min(pages + self._growth_pages, self._most_pages)

    def end_growth(self, pages: int, failure: Finish | None) -> None:
        if failure is None:
            self.cache.pool.resize(pages)
            return
        self._most_pages = self.cache.pool.num_pages
        logger.warning("The host has no more memory for its tier, which stops growing: %s", failure.message)

    def _has_room(self) -> bool:
        """One-off text counts as room. Counting it takes a walk through the cache, so the answer is kept a while."""
        device = self._device.pool
        missing = math.ceil(FREE_SHARE * device.num_pages) - len(device.free) - len(self.cache.pool.free)
        if missing <= 0 or device.total_allocated < self._has_room_until:
            return True
        if not device.has_one_offs(missing):
            return False
        self._has_room_until = device.total_allocated + self._growth_pages
        return True

    def _send(self, pages: list[int], host_pages: list[int]) -> None:
        self._device.pool.begin_copy(pages)
        self._unsent.pages += pages
        self._unsent.host_pages += host_pages

    def _open_text(self, node: Node) -> None:
        self._close_text()
        namespace, key, pages = node.text()
        self._text_end, names = self.cache.name(namespace, key)
        self._names = dict(zip(pages, names))
        self._can_resume = not self.cache.groups or bool(self._text_end.children)

    def _close_text(self) -> None:
        if self._text_end is not self.cache.tree.root:
            self.cache.tree.unlock(self._text_end)
            self._text_end = self.cache.tree.root
            self._names = {}
