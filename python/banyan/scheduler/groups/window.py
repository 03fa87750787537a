"""Sliding-window attention: a request holds only the entries that its next tokens can see."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from banyan.cache.entry_cache import Entry, EntryCache, pages_of
from banyan.protocol.plan import PageWrite
from banyan.protocol.sizes import cdiv
from banyan.protocol.transfer import PageRun
from banyan.scheduler.groups.allocator import HEADROOM_TOKENS, GroupAllocator, GroupRows
from banyan.scheduler.request import Allocation

# A conversation's next turn may part from its prompt a few tokens before the end, where a template writes the
# generation prompt. So this many pages before an expected window are worth keeping too.
RESUME_SLACK_PAGES = 1


@dataclass(slots=True)
class _Window:
    first: int  # the entries for the text's pages before this one are gone
    entries: list[Entry]  # from `first` on
    sent: range = range(0)  # the indices of the entries that the device's table has
    expected_ends: set[int] = field(default_factory=set)  # in pages

    @property
    def end(self) -> int:
        return self.first + len(self.entries)


class WindowAllocator(GroupAllocator):
    """A prompt takes its entries at most `step_tokens` ahead of what is computed."""

    def __init__(self, cache: EntryCache, group: int, page_size: int, step_tokens: int) -> None:
        self.pages_per_entry = cache.pages_per_entry
        self._cache = cache
        self._group = group
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._windows: dict[Allocation, _Window] = {}

    @property
    def room(self) -> int:
        return self._cache.room

    def open(self, allocation: Allocation, hit: list[int]) -> None:
        first = self._cache.first_needed(allocation.resume_len // self._page_size)
        entries = [self._cache.attached[page] for page in hit[first:]]
        self._cache.hold(entries)
        self._windows[allocation] = _Window(first, entries)

    def missing(self, allocation: Allocation, length: int) -> int:
        if not allocation.decoding:
            length = min(length, max(allocation.computed_len, allocation.resume_len) + self._step_tokens)
        return max(0, cdiv(length, self._page_size) - self._windows[allocation].end)

    def headroom(self, running: int) -> int:
        return cdiv(HEADROOM_TOKENS * running, self._page_size)

    def reserve(self, allocation: Allocation, length: int) -> None:
        self._windows[allocation].entries += self._cache.allocate(self.missing(allocation, length))

    def reserve_ahead(self, allocation: Allocation, length: int) -> int:
        """Takes what can be spared for the chunk after the one in flight, so that the two overlap."""
        window = self._windows[allocation]
        wanted = cdiv(min(length, allocation.planned_len + self._step_tokens), self._page_size) - window.end
        if wanted > 0:
            spare = self._cache.available - self.headroom(len(self._windows))
            window.entries += self._cache.allocate(min(wanted, spare))
        return window.end * self._page_size

    def incoming(self, allocation: Allocation) -> PageRun:
        window = self._windows[allocation]
        cached = max(0, allocation.tree_pages - window.first)
        needed = allocation.resume_len // self._page_size - window.first
        return PageRun(self._group, cached * self.pages_per_entry, pages_of(window.entries[cached:needed]))

    def expect(self, allocation: Allocation, length: int) -> None:
        self._windows[allocation].expected_ends.add(length // self._page_size)

    def describe(self, rows: Sequence[Allocation]) -> GroupRows:
        """Attention loads some keys that it then masks, so the device is also told of each entry that is gone."""
        described = GroupRows()
        for allocation in rows:
            window = self._windows[allocation]
            sent = window.sent
            if sent.start < window.first:
                gone = [0] * ((window.first - sent.start) * self.pages_per_entry)
                described.page_writes.append(PageWrite(allocation.slot, sent.start, gone, self._group))
            first_new = max(sent.stop, window.first)
            if first_new < window.end:
                pages = pages_of(window.entries[first_new - window.first :])
                described.page_writes.append(PageWrite(allocation.slot, first_new, pages, self._group))
            window.sent = range(window.first, window.end)
        return described

    def publish(self, allocation: Allocation, start: int) -> None:
        window = self._windows[allocation]
        for index in range(max(start, window.first), allocation.tree_pages):
            self._cache.attach(allocation.pages[index], window.entries[index - window.first], allocation.node)

    def trim(self) -> bool:
        """A request keeps the window behind its last full page, where the next turn of its conversation resumes."""
        trimmed = False
        for allocation, window in self._windows.items():
            first = self._first_visible(allocation)
            if first > window.first:
                self._slide(window, first)
                trimmed = True
        return trimmed

    def release(self, allocation: Allocation) -> None:
        window = self._windows.pop(allocation)
        self._slide(window, max(window.first, self._first_visible(allocation)))
        for entry in window.entries:
            entry.promising = True
        self._cache.drop(window.entries)

    def held(self) -> list[Entry]:
        return [entry for window in self._windows.values() for entry in window.entries]

    def _first_visible(self, allocation: Allocation) -> int:
        return self._cache.first_needed(allocation.confirmed_len // self._page_size)

    def _slide(self, window: _Window, first: int) -> None:
        passed = window.entries[: first - window.first]
        expected = [range(self._cache.first_needed(end) - RESUME_SLACK_PAGES, end) for end in window.expected_ends]
        for index, entry in enumerate(passed, window.first):
            entry.promising |= any(index in indices for indices in expected)
        self._cache.drop(passed)
        del window.entries[: len(passed)]
        window.first = first
