"""Tells eviction on both levels which prefixes are about to be used, and which have served their turn."""

from banyan.cache.awaited import Prefix
from banyan.cache.prefix_cache import PrefixCache
from banyan.protocol.messages import GENERATION_PROMPT_TOKENS
from banyan.scheduler.host_tier import HostTier
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request


class Upcoming:
    def __init__(self, memory: Memory, tier: HostTier | None) -> None:
        self._memory = memory
        self._tier = tier
        self._page_size = memory.page_size

    def cached_tokens(self, request: Request) -> int:
        """On either level."""
        return self._tier.cached_tokens(request) if self._tier else self._memory.cached_tokens(request)

    def request_waits(self, request: Request) -> None:
        """A batch may wait for hours, so its prefixes age like any others."""
        if request.source.background:
            return
        length = self.cached_tokens(request)
        if not length:
            return
        prefix = Prefix(request.namespace, request.key(0, length), least_pages=length // self._page_size)
        self._name_on_host(prefix)
        for cache in self._caches():
            cache.awaited.add_request(request.arrival, prefix)

    def request_left(self, request: Request) -> None:
        for cache in self._caches():
            cache.awaited.remove_request(request.arrival)

    def request_admitted(self, allocation: Allocation) -> int:
        """For its first admission. Returns how much of its prompt an earlier turn is known to have computed."""
        request = allocation.request
        continued = self._memory.returns.admitted(request.namespace, request.key, request.num_prompt)
        if request.is_mostly_cached(allocation.computed_len):
            self._memory.returns.found_cached()
        request.own_from = self._first_own_position(allocation) if continued.number is None else continued.own_from
        for cache in self._caches():
            cache.awaited.expire_calls()
            if continued.number is None:
                continue
            cache.awaited.remove_call(continued.number)
            if cache.groups:
                resumed_key = request.key(0, allocation.computed_len)
                cache.supersede(request.namespace, resumed_key, request.own_from // self._page_size)
        return continued.computed_len

    def request_ended(self, request: Request) -> None:
        returns = self._memory.returns
        request.ended_as = returns.ended(request.namespace, request.key, request.num_prompt, request.own_from)

    def allocation_released(self, allocation: Allocation) -> None:
        """After a tool call, the next turn will go on behind the output, or else before the generation prompt."""
        request = allocation.request
        if request.ended_as is None or not request.called_tool:
            return
        earliest_len = max(request.source.branch_points, default=request.num_prompt - 1)
        least_pages = min(earliest_len // self._page_size, allocation.tree_pages)
        prefix = Prefix(request.namespace, request.key(0, allocation.tree_pages * self._page_size), least_pages)
        self._name_on_host(prefix)
        for cache in self._caches():
            cache.awaited.add_call(request.ended_as, prefix)

    def _first_own_position(self, allocation: Allocation) -> int:
        """Others may share all of a conversation's first prompt but its last page, and surely what it found cached."""
        request = allocation.request
        last_page_start = request.num_prompt - GENERATION_PROMPT_TOKENS - self._page_size
        preamble_len = min(request.source.branch_points, default=0)
        return max(last_page_start, preamble_len, allocation.computed_len)

    def _name_on_host(self, prefix: Prefix) -> None:
        """So that the host awaits the pages too that the device evicts later."""
        if self._tier:
            node, _ = self._tier.cache.name(prefix.namespace, prefix.key)
            self._tier.cache.tree.unlock(node)

    def _caches(self) -> list[PrefixCache]:
        return [self._memory.cache, self._tier.cache] if self._tier else [self._memory.cache]
