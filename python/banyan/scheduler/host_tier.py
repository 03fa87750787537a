"""The host tier's index: a second prefix cache, whose pool is in host memory."""

from dataclasses import dataclass, field

from msgspec import structs

from banyan.cache.audit import audit
from banyan.cache.entry_cache import Entry, pages_of
from banyan.cache.prefix_cache import PrefixCache
from banyan.protocol.capacity import Capacity
from banyan.protocol.transfer import PageRun
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request


@dataclass(slots=True)
class Backup:
    """Pages to copy to the host."""

    pages: list[int]
    host_pages: list[int]
    entries: list[list[Entry]] = field(default_factory=list)  # by group: the device's, which must outlast the copy


class HostTier:
    """It changes when a copy is ordered, not when it ends. Copies run in order, so it needs no locks."""

    def __init__(self, memory: Memory, capacity: Capacity) -> None:
        self.cache = PrefixCache(_on_host(capacity), memory.returns)
        self._memory = memory
        self._page_size = memory.page_size

    def cached_tokens(self, request: Request) -> int:
        return len(self._hit(request)) * self._page_size

    def find(self, allocation: Allocation, runs: list[PageRun]) -> list[int]:
        """The host pages that fill a newcomer's runs, end to end. Finding them counts as a use."""
        request = allocation.request
        node, hit = self.cache.tree.lock_prefix(request.namespace, request.key(0, allocation.resume_len))
        self.cache.tree.unlock(node)
        by_group = [self.cache.in_pool(hit)]
        for group in self.cache.groups:
            entries = group.resumed_from(hit)
            group.hold(entries)
            group.drop(entries)
            by_group.append(pages_of(entries))
        return [page for run in runs for page in by_group[run.group][run.first : run.first + len(run.pages)]]

    def add(self, allocation: Allocation) -> Backup:
        """Makes room for what the allocation has published, and the tier lacks."""
        tree = self.cache.tree
        request = allocation.request
        published = request.key(0, allocation.tree_pages * self._page_size)
        node, known = tree.lock_prefix(request.namespace, published)
        start = len(known)
        end = min(allocation.tree_pages, start + tree.available)
        added = tree.allocate(end - start)
        key = request.key(start * self._page_size, end * self._page_size)
        node, _ = tree.extend(node, request.namespace, key, added)

        backup = Backup(list(self.cache.in_pool(allocation.pages[start:end])), list(self.cache.in_pool(added)))
        copies = self._add_entries(allocation.pages[:end], known + added, backup)
        tree.unlock(node)
        for group, entries in zip(self.cache.groups, copies):
            group.drop(entries)
        return backup

    def audit(self) -> None:
        audit(self.cache, private_pages=[], prefixes=[], held_entries=[[] for _ in self.cache.groups])

    def _add_entries(self, device_path: list[int], host_path: list[int], backup: Backup) -> list[list[Entry]]:
        """Copies the promising windows and checkpoints, the deepest first. Returns the copies, which are held."""
        copies_by_group = []
        for on_device, on_host in zip(self._memory.cache.groups, self.cache.groups):
            originals = []
            copies = []
            for device_page, host_page in zip(reversed(device_path), reversed(host_path)):
                entry = on_device.attached.get(device_page)
                if entry is None or not (entry.promising or entry.holders):
                    continue
                if host_page in on_host.attached or not on_host.available:
                    continue
                [copy] = on_host.allocate(1)
                copy.promising = True
                on_host.attach(host_page, copy)
                originals.append(entry)
                copies.append(copy)
            backup.pages += pages_of(originals)
            backup.host_pages += pages_of(copies)
            backup.entries.append(originals)
            copies_by_group.append(copies)
        return copies_by_group

    def _hit(self, request: Request) -> list[int]:
        return self.cache.resumable(request.namespace, self._memory.reusable(request), request.boundary)


def _on_host(capacity: Capacity) -> Capacity:
    """The same groups, with no ceilings, in the tier's pages."""
    pages = capacity.host_pages
    groups = tuple(structs.replace(group, max_entries=pages) for group in capacity.groups)
    if capacity.has_full_layers:
        return structs.replace(capacity, num_pages=pages, extra_pages=0, groups=groups)
    tree_pages = capacity.num_pages * pages // capacity.pool_pages
    return structs.replace(capacity, num_pages=tree_pages, extra_pages=pages, groups=groups)
