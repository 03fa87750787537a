"""Who holds which slots and pages."""

from collections.abc import Iterable

from banyan.cache.audit import AuditError, audit
from banyan.cache.page_pool import PagePool
from banyan.cache.radix_cache import RadixCache
from banyan.protocol.plan import StepPlan
from banyan.scheduler.request import Allocation, Request

# Admission leaves this many tokens free for each seat, so that a newcomer is seldom retracted at once.
HEADROOM = 32


class Memory:
    """For the full group alone. The four methods that do nothing here are for GroupedMemory."""

    def __init__(self, num_slots: int, num_pages: int, page_size: int, caching: bool) -> None:
        self.page_size = page_size
        self.cache = RadixCache(PagePool(num_pages), page_size)
        self.free_slots = list(reversed(range(num_slots)))
        self.version = 0  # changes whenever a request that did not fit might now
        self._num_slots = num_slots
        self._caching = caching

    @property
    def used_tokens(self) -> int:
        return (self.cache.pool.num_pages - self.cache.available) * self.page_size

    @property
    def spare_pages(self) -> int:
        """What newcomers may take."""
        seated = self._num_slots - len(self.free_slots)
        return self.cache.available - self._pages_for(HEADROOM * seated)

    def pages_needed(self, request: Request) -> int:
        """What seating the request would take from `spare_pages`: all but the pages that a seat holds already."""
        held = self.cache.match(request.namespace, self._hit(request), locked_only=True)
        return self._pages_for(len(request.tokens)) - held

    def reusable(self, request: Request) -> bytes:
        """The key of the request's leading pages that could come from the cache."""
        num_pages = request.max_cached() // self.page_size if self._caching else 0
        return request.key(0, num_pages * self.page_size)

    def cached_tokens(self, request: Request) -> int:
        return self.cache.match(request.namespace, self._hit(request)) * self.page_size

    def seat(self, request: Request) -> Allocation | None:
        """Gives a request a free slot and pages for all the tokens it has, unless pages are short."""
        node, pages = self.cache.lock_prefix(request.namespace, self._hit(request))
        in_tree, length = len(pages), len(request.tokens)
        needed = self._pages_for(length) - in_tree
        if needed > self.spare_pages:
            self.cache.unlock(node)
            return None
        pages += self.cache.allocate(needed)
        cached, room = in_tree * self.page_size, len(pages) * self.page_size
        return Allocation(request, self.free_slots.pop(), node, pages, in_tree, length, cached, cached, room)

    def grow(self, seat: Allocation, length: int) -> bool:
        needed = self._pages_for(length) - len(seat.pages)
        if needed > self.cache.available:
            return False
        seat.pages += self.cache.allocate(needed)
        seat.room = len(seat.pages) * self.page_size
        return True

    def publish(self, seat: Allocation) -> list[int]:
        """Puts a seat's full, committed pages in the tree.

        Where the tree has them already the seat takes the tree's, so that attention reads one
        copy. Its own are returned, for the caller to free once no step reads them.
        """
        request, start = seat.request, seat.in_tree
        end = min(seat.computed, len(request.tokens)) // self.page_size
        if not self._caching or end == start:
            return []
        key = request.key(start * self.page_size, end * self.page_size)
        seat.node, existing = self.cache.extend(seat.node, request.namespace, key, seat.pages[start:end])
        seat.in_tree = end
        self.version += 1
        duplicates = seat.pages[start : start + len(existing)]
        if existing:
            seat.pages[start : start + len(existing)] = existing
            seat.written = min(seat.written, start)
        return duplicates

    def free(self, pages: list[int]) -> None:
        self.cache.pool.give(pages)
        self.version += 1

    def release(self, seat: Allocation) -> None:
        """Takes back a seat that no step in flight uses, and keeps its KV for whoever continues its text."""
        self.free(self.publish(seat))
        self.free(seat.pages[seat.in_tree :])
        self.cache.unlock(seat.node)
        self.free_slots.append(seat.slot)

    def lacks_side_pages(self, request: Request) -> bool:
        return False

    def expect(self, seat: Allocation, length: int) -> None:
        """Another request will resume from this much of the seat's prompt."""

    def let_go(self) -> None:
        """Frees what the committed steps have left behind."""

    def describe(self, plan: StepPlan, seats: list[Allocation]) -> None:
        """Adds the side groups' part to a plan whose rows are these seats."""

    def audit(self, seats: list[Allocation], duplicates: Iterable[int]) -> None:
        if sorted(self.free_slots + [seat.slot for seat in seats]) != list(range(self._num_slots)):
            raise AuditError("A slot has several owners or none.")
        private = [*duplicates, *(page for seat in seats for page in seat.pages[seat.in_tree :])]
        audit(self.cache, private, [(seat.node, seat.pages[: seat.in_tree]) for seat in seats])

    def _hit(self, request: Request) -> bytes:
        """A key whose cached pages end where the request can resume."""
        key = self.reusable(request)
        if not request.wholes:
            return key
        cached = self.cache.match(request.namespace, key) * self.page_size
        return request.key(0, request.boundary(cached, self.page_size))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
