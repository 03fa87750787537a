"""The prefixes that are about to be used: those of waiting requests, and of conversations that ended in a tool call.

They are evicted after everything else. Unlike a lock, that keeps no memory from a request that needs it.
"""

from collections import OrderedDict
from typing import NamedTuple

from banyan.cache.entry_cache import EntryCache
from banyan.cache.page_pool import Use, eviction_order
from banyan.cache.radix_cache import Node, RadixCache
from banyan.cache.returns import Returns


class Prefix(NamedTuple):
    namespace: str
    key: bytes
    least_pages: int  # it may be resumed after so many pages or more, which decides the windows and states it needs


class _Mark(NamedTuple):
    node: Node
    entry_pages: list[list[int]]  # by group: the tree's pages whose entries are awaited


class AwaitedPrefixes:
    def __init__(self, tree: RadixCache, groups: list[EntryCache], returns: Returns) -> None:
        self._tree = tree
        self._groups = groups
        self._returns = returns
        self._requests: dict[int, _Mark] = {}  # by arrival number, the earliest first
        self._calls: dict[int, _Mark] = {}  # by the number that Returns gave the request
        self._call_times: OrderedDict[int, Use] = OrderedDict()

    def add_request(self, arrival: int, prefix: Prefix) -> None:
        """A request that is known already keeps its place in the order."""
        earlier = self._requests.get(arrival)
        self._requests[arrival] = self._mark(prefix)
        self._unmark(earlier)

    def remove_request(self, arrival: int) -> None:
        self._unmark(self._requests.pop(arrival, None))

    def add_call(self, number: int, prefix: Prefix) -> None:
        self._calls[number] = self._mark(prefix)
        self._call_times[number] = self._tree.pool.now()

    def remove_call(self, number: int) -> None:
        self._call_times.pop(number, None)
        self._unmark(self._calls.pop(number, None))

    def expire_calls(self) -> None:
        """Stops awaiting the conversations that have been away far longer than others are."""
        while self._call_times:
            number, use = next(iter(self._call_times.items()))
            if not self._returns.is_overdue(use.time):
                return
            self.remove_call(number)

    def give_up_one(self) -> bool:
        """Lets one prefix be evicted: a tool call's, or else the latest request's. Returns False if there is none."""
        if self._call_times:
            oldest = next(iter(self._call_times.values()))
            cheapest_use = self._returns.cheapest_use(oldest.time)
            self.remove_call(next(eviction_order(self._call_times, cheapest_use)))
        elif self._requests:
            _, mark = self._requests.popitem()
            self._unmark(mark)
        else:
            return False
        return True

    def nodes(self) -> list[Node]:
        """For the audit: where each prefix ends."""
        return [mark.node for mark in (*self._requests.values(), *self._calls.values())]

    def _mark(self, prefix: Prefix) -> _Mark:
        node, pages = self._tree.await_prefix(prefix.namespace, prefix.key)
        entry_pages = [pages[group.first_needed(prefix.least_pages) :] for group in self._groups]
        for group, tree_pages in zip(self._groups, entry_pages):
            group.await_entries(tree_pages)
        return _Mark(node, entry_pages)

    def _unmark(self, mark: _Mark | None) -> None:
        if mark is None:
            return
        self._tree.stop_awaiting(mark.node)
        for group, tree_pages in zip(self._groups, mark.entry_pages):
            group.stop_awaiting(tree_pages)
