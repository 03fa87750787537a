"""Brings waiting requests' prefixes back from the host tier, into the device's prefix cache.

A restore needs no slot, and leaves nothing locked. So it can run while its request waits, and admission only ever
looks at the device.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from banyan.cache.entry_cache import Entry, pages_of
from banyan.cache.keys import common_length
from banyan.cache.radix_cache import Node
from banyan.scheduler.host_tier import HostTier, PagePairs
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Request, Tier

PREFETCH_SHARE = 1 / 2  # of the pages that running requests leave


@dataclass(eq=False, slots=True)
class Restore:
    """It holds what the device has of the prefix, and the pages and entries that the copy fills."""

    request: Request
    namespace: str
    key: bytes
    resident_key_bytes: int  # up to which the device could resume without it
    node: Node
    known: list[int]  # the tree's pages, which end at `node`
    added: list[int] = field(default_factory=list)
    entries: list[dict[int, Entry]] = field(default_factory=list)  # by group, and by the index of their page
    copy: PagePairs = field(default_factory=PagePairs)
    passed: list[Request] = field(default_factory=list)  # those that have left the queue to wait for it


class Restores:
    def __init__(self, memory: Memory, tier: HostTier, start_copy: Callable[[Restore], None]) -> None:
        self.in_flight: list[Restore] = []
        self._memory = memory
        self._device = memory.cache
        self._tier = tier
        self._start_copy = start_copy
        self._candidates: list[tuple[tuple[Tier, int], int, Request]] = []  # for prefetching: a heap in queue order
        self._is_candidate: set[Request] = set()
        self._prefetched: dict[Request, int] = {}  # the pages brought for each request that still waits
        self._stuck_at: int | None = None  # the version of the memory at which the first candidate did not fit

    def is_needed(self, request: Request) -> bool:
        """Whether the host has more of the request's prefix than the device has."""
        if self._tier.cache.is_empty:
            return False
        return self._tier.cached_tokens(request) > self._memory.cached_tokens(request)

    def note_waiting(self, request: Request) -> None:
        if request not in self._is_candidate and not request.source.background and self.is_needed(request):
            self._is_candidate.add(request)
            heapq.heappush(self._candidates, (request.precedence, request.arrival, request))
            self._stuck_at = None

    def forget(self, request: Request) -> None:
        """Hears that a request no longer waits."""
        self._prefetched.pop(request, None)

    def defers(self, request: Request) -> bool:
        """Starts the restore of the first request in the queue, if all of that fits, and keeps it while others pass.

        Others pass it only once, or they could keep evicting what comes back for it.
        """
        if not self.is_needed(request):
            return False
        restore = self._overlapping(request)
        if restore is None and self._memory.pages_needed(request) <= self._memory.spare_pages:
            restore = self._start(request, most_pages=self._device.pool.num_pages)
        if restore is None or request.was_passed:
            return False
        request.was_passed = True
        restore.passed.append(request)
        return True

    def prefetch(self) -> None:
        """Starts the next restore in queue order, if the bus has no other and the running requests keep their room."""
        while self._candidates and not self.in_flight and self._stuck_at != self._memory.version:
            request = self._candidates[0][-1]
            if request.status == "waiting" and self.is_needed(request):
                most_pages = int(PREFETCH_SHARE * self._device.pool.available) - sum(self._prefetched.values())
                restore = self._start(request, most_pages)
                if restore is None:
                    self._stuck_at = self._memory.version
                    return
                self._prefetched[request] = len(restore.copy.pages)
            heapq.heappop(self._candidates)
            self._is_candidate.remove(request)

    def finish(self, restore: Restore) -> None:
        """Puts what has arrived in the prefix cache."""
        self.in_flight.remove(restore)
        tree = self._device.tree
        added_key = restore.key[len(restore.known) * tree.page_bytes :]
        restore.node, existing = tree.extend(restore.node, restore.namespace, added_key, restore.added)
        tree.free(restore.added[: len(existing)])
        pages = restore.known + existing + restore.added[len(existing) :]
        for group, entries in zip(self._device.groups, restore.entries):
            for index, entry in entries.items():
                entry.promising = True
                group.attach(pages[index], entry, restore.node)
        self._let_go(restore)

    def _overlapping(self, request: Request) -> Restore | None:
        key = self._memory.reusable(request)
        for restore in self.in_flight:
            if restore.namespace != request.namespace:
                continue
            shared_bytes = common_length(restore.key, key)
            if shared_bytes >= restore.resident_key_bytes + self._device.tree.page_bytes:
                return restore
        return None

    def _start(self, request: Request, most_pages: int) -> Restore | None:
        """None if the pages are short, for now."""
        tree = self._device.tree
        known, names = self._tier.hit(request)
        end = max(len(known), len(names))
        key = request.key(0, end * self._device.page_size)
        resident_len = self._memory.cached_tokens(request)
        node, _ = tree.lock_prefix(request.namespace, key)
        restore = Restore(request, request.namespace, key, len(request.key(0, resident_len)), node, known)
        missing = self._hold_resident_entries(restore, end)

        # Making room evicts to the host, which may evict in turn. So the hit is checked again afterwards.
        if not self._make_room(end - len(known), missing, most_pages):
            self._let_go(restore)
            return None
        restore.added = tree.allocate(end - len(known))
        for group, entries, indices in zip(self._device.groups, restore.entries, missing):
            entries.update(zip(indices, group.allocate(len(indices))))
        if self._tier.hit(request) != (known, names):
            tree.free(restore.added)
            self._let_go(restore)
            return self._start(request, most_pages) if self.is_needed(request) else None

        self._list_pages(restore, names, missing)
        request.resident_len = min(resident_len, request.resident_len)
        self.in_flight.append(restore)
        self._start_copy(restore)
        return restore

    def _hold_resident_entries(self, restore: Restore, end: int) -> list[list[int]]:
        """Returns, for each group, the indices of the pages whose entries only the host has."""
        missing = []
        for group in self._device.groups:
            needed = range(group.first_needed(end), end)
            pages = dict(zip(needed, restore.known[needed.start :]))
            entries = {index: group.attached[page] for index, page in pages.items() if page in group.attached}
            group.hold(entries.values())
            restore.entries.append(entries)
            missing.append([index for index in needed if index not in entries])
        return missing

    def _make_room(self, tree_pages: int, missing: list[list[int]], most_pages: int) -> bool:
        pages = tree_pages if self._device.has_full_layers else 0
        for group, indices in zip(self._device.groups, missing):
            if len(indices) > group.room:
                return False
            pages += len(indices) * group.pages_per_entry
        if tree_pages > self._device.tree.room or pages > min(most_pages, self._device.pool.available):
            return False
        return self._memory.free_up(pages)

    def _list_pages(self, restore: Restore, names: list[int], missing: list[list[int]]) -> None:
        host = self._tier.cache
        if self._device.has_full_layers:
            restore.copy.pages += restore.added
            restore.copy.host_pages += host.take_kv(names[len(restore.known) :])
        for group_index, (entries, indices) in enumerate(zip(restore.entries, missing)):
            restore.copy.pages += pages_of(entries[index] for index in indices)
            restore.copy.host_pages += host.take_entries(group_index, [names[index] for index in indices])

    def _let_go(self, restore: Restore) -> None:
        self._device.tree.unlock(restore.node)
        for group, entries in zip(self._device.groups, restore.entries):
            group.drop(entries.values())
