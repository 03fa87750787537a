"""Who holds which slots, and which pages of the pool that all cache groups share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from banyan.cache.audit import AuditError, audit
from banyan.cache.entry_cache import Entry
from banyan.cache.prefix_cache import PrefixCache
from banyan.cache.radix_cache import Node
from banyan.cache.returns import Returns
from banyan.protocol.capacity import Capacity
from banyan.protocol.plan import StepPlan, StepResult
from banyan.protocol.sizes import cdiv, round_down
from banyan.scheduler.groups.allocator import GroupAllocator
from banyan.scheduler.groups.full import FullAllocator
from banyan.scheduler.groups.state import StateAllocator
from banyan.scheduler.groups.window import WindowAllocator
from banyan.scheduler.request import Allocation, Request

RESERVE_SHARE = 1 / 24  # of the pool, which is kept free while there is a host tier
REFILLED_RESERVE = 1.5  # times that, so that copies are few and large


class InTransfer(NamedTuple):
    """For the audit: what transfers hold beside their allocations."""

    private_pages: list[int]
    prefixes: list[tuple[Node, list[int]]]
    entries: list[list[Entry]]  # for each group beside full attention


class Memory:
    """A request gets what it needs in every group, or nothing. `step_tokens` is the most that a step computes."""

    def __init__(self, capacity: Capacity, num_slots: int, step_tokens: int, reuses_prefixes: bool) -> None:
        self.page_size = capacity.page_size
        self.returns = Returns()
        self.cache = PrefixCache(capacity, self.returns)
        self.free_slots = list(reversed(range(num_slots)))
        self.version = 0  # changes whenever a request that did not fit might now
        self._num_slots = num_slots
        self._reserve_pages = int(RESERVE_SHARE * capacity.pool_pages)
        self._reuses_prefixes = reuses_prefixes
        # A prefill server hands windows and checkpoints over from the cache, so it fills that even if it never looks.
        self._publishes = reuses_prefixes or capacity.disaggregation_mode == "prefill"
        self._full = FullAllocator(self.cache)
        self.groups: list[GroupAllocator] = [self._full]
        for number, entries in enumerate(self.cache.groups, 1):
            if entries.window is None:
                self.groups.append(StateAllocator(entries, number, self.page_size, self._publishes))
            else:
                self.groups.append(WindowAllocator(entries, number, self.page_size, step_tokens))

    @property
    def used_tokens(self) -> int:
        """How many fewer tokens a newcomer could have than in an empty pool."""
        tree = self.cache.tree
        return (tree.limit - tree.available) * self.page_size

    @property
    def spare_pages(self) -> int:
        """What newcomers may take for full attention."""
        return self.cache.tree.available - self._full.headroom(self.num_running)

    @property
    def num_running(self) -> int:
        return self._num_slots - len(self.free_slots)

    def pages_needed(self, request: Request) -> int:
        """What the request would take from `spare_pages`: all but the pages that a running request holds already."""
        hit_key = request.key(0, self.cached_tokens(request))
        held = self.cache.tree.count_locked(request.namespace, hit_key)
        return cdiv(request.length, self.page_size) - held

    def reusable(self, request: Request) -> bytes:
        """The key of the request's leading pages that could come from a cache."""
        length = round_down(request.max_cached(), self.page_size) if self._reuses_prefixes else 0
        return request.key(0, length)

    def cached_tokens(self, request: Request) -> int:
        return len(self._hit(request)) * self.page_size

    def allocate(self, request: Request, transferred_len: int = 0) -> Allocation | None:
        """Gives a request a free slot and room for the tokens that it has, unless pages are short.

        A transfer is ready to bring what it takes to resume after `transferred_len` tokens.
        """
        hit = self._hit(request)
        cached_len = len(hit) * self.page_size
        allocation = Allocation(
            request=request,
            slot=self.free_slots[-1],
            node=self.cache.tree.root,
            prefill_len=request.length,
            resume_len=max(cached_len, transferred_len),
            computed_len=cached_len,
            planned_len=cached_len,
        )
        for group in self.groups:
            group.open(allocation, hit)
        if not self._reserve(allocation, allocation.prefill_len, leaving_room_for=self.num_running):
            self._release_groups(allocation)
            return None
        self.free_slots.pop()
        # Where its text leaves the tree, others will too.
        known = self.cache.tree.peek(request.namespace, self.reusable(request))
        self.expect(allocation, len(known) * self.page_size)
        for length in request.source.branch_points:
            self.expect(allocation, request.text_start + length)
        if request.output or not request.source.branch_points:  # what comes next is likely to begin with all of it
            self.expect(allocation, allocation.prefill_len - 1)
        return allocation

    def grow(self, allocation: Allocation, length: int) -> bool:
        return self._reserve(allocation, length, leaving_room_for=0)

    def free_up(self, pages: int) -> bool:
        """Whether so many of the pool's available pages can be taken now. If not, copies to the host will free them.

        They must leave what the running requests are about to take, unless there is nothing more to evict.
        """
        return self._free_up(pages + self._foreseen_pages())

    def evict_ahead(self) -> None:
        """Keeps some pages free, so that no request has to wait for a copy to the host."""
        pool = self.cache.pool
        foreseen = self._foreseen_pages()
        if len(pool.free) + len(pool.outgoing) < foreseen + self._reserve_pages:
            pool.evict_until_free(foreseen + int(REFILLED_RESERVE * self._reserve_pages))

    def expect(self, allocation: Allocation, length: int) -> None:
        """Hears that another request will resume after this much of the allocation's prompt."""
        length = allocation.request.boundary(length, self.page_size)
        for group in self.groups:
            group.expect(allocation, length)

    def commit(self, rows: Sequence[Allocation], plan: StepPlan, result: StepResult) -> None:
        for group in self.groups:
            group.commit(rows, plan, result)

    def trim(self) -> None:
        """Frees what the committed steps have left behind."""
        for group in self.groups:
            self.version += group.trim()

    def publish(self, allocation: Allocation) -> None:
        """Puts an allocation's full, committed pages in the prefix cache, with their windows and checkpoints."""
        if not self._publishes:
            return
        start = allocation.tree_pages
        for group in self.groups:
            group.publish(allocation, start)
        self.version += allocation.tree_pages > start

    def free(self, pages: list[int]) -> None:
        """Takes back pages of full attention."""
        self.cache.tree.free(pages)
        self.version += 1

    def release(self, allocation: Allocation) -> None:
        """Takes back an allocation that no step in flight uses, and keeps its KV for whoever continues its text."""
        self.publish(allocation)
        self._release_groups(allocation)
        self.free_slots.append(allocation.slot)
        self.version += 1

    def audit(self, allocations: list[Allocation], duplicates: Iterable[int], in_transfer: InTransfer) -> None:
        slots = self.free_slots + [allocation.slot for allocation in allocations]
        if sorted(slots) != list(range(self._num_slots)):
            raise AuditError("A slot has several owners or none.")
        private_pages = [*duplicates, *in_transfer.private_pages]
        for allocation in allocations:
            private_pages += allocation.duplicates + allocation.pages[allocation.tree_pages :]
        prefixes = [(allocation.node, allocation.pages[: allocation.tree_pages]) for allocation in allocations]
        entries = [group.held() + moving for group, moving in zip(self.groups[1:], in_transfer.entries, strict=True)]
        audit(self.cache, private_pages, prefixes + in_transfer.prefixes, entries)

    def _hit(self, request: Request) -> list[int]:
        return self.cache.resumable(request.namespace, self.reusable(request), request.boundary)

    def _reserve(self, allocation: Allocation, length: int, leaving_room_for: int) -> bool:
        pages = 0
        for group in self.groups:
            entries = group.missing(allocation, length) + group.headroom(leaving_room_for)
            if entries > group.room:
                return False
            pages += entries * group.pages_per_entry
        if pages > self.cache.pool.available:
            return False
        is_newcomer = allocation.reserved_len == 0
        if not (self.free_up(pages) if is_newcomer else self._free_up(pages)):
            return False
        for group in self.groups:
            group.reserve(allocation, length)
        allocation.reserved_len = min([group.reserve_ahead(allocation, length) for group in self.groups])
        return True

    def _free_up(self, pages: int) -> bool:
        pool = self.cache.pool
        if not pool.evicts_to_host or pages <= len(pool.free):
            return True
        pool.evict_until_free(pages + self._reserve_pages)
        return pages <= len(pool.free) or not pool.outgoing

    def _foreseen_pages(self) -> int:
        return sum([group.foreseen() * group.pages_per_entry for group in self.groups])

    def _release_groups(self, allocation: Allocation) -> None:
        """Full attention goes first, so that no window or checkpoint is evicted before the page that it hangs on."""
        for group in self.groups:
            group.release(allocation)
