"""Chooses among data-parallel replicas: the one that has most of the prompt cached, unless it is much busier."""

from array import array
from collections.abc import Sequence
from itertools import count, takewhile

from cachetools import LRUCache

from banyan.protocol.messages import GenerateRequest

SMALLEST_BLOCK = 16  # tokens
# A replica may have this many times the requests of the idlest, and this many more. So a prefix that everyone shares
# spreads, while a conversation stays where it is.
BUSIER_RATIO, BUSIER_REQUESTS = 1.25, 8
REQUEST_TOKENS = 16  # what an open request weighs against cached tokens, so that a template's header attracts nobody


class Router:
    """It guesses each cache from the prompts that it has sent there. A wrong guess costs only a miss."""

    def __init__(self, replicas: int, page_size: int, cache_tokens: int) -> None:
        self._block = max(page_size, SMALLEST_BLOCK)
        self._cached_blocks = cache_tokens // self._block
        self._caches = [LRUCache[int, None](self._cached_blocks) for _ in range(replicas)]
        self._clock, self._chosen_at = count(1), [0] * replicas

    def choose(self, request: GenerateRequest, open_requests: Sequence[int]) -> int:
        """`open_requests` has a count for each replica."""
        blocks, most = self._blocks(request), BUSIER_RATIO * min(open_requests) + BUSIER_REQUESTS

        def cost(replica: int) -> tuple[int, int]:
            cached = self._block * len(list(takewhile(self._caches[replica].__contains__, blocks)))
            return REQUEST_TOKENS * open_requests[replica] - cached, self._chosen_at[replica]

        if (chosen := request.replica) is None:
            chosen = min((replica for replica, count in enumerate(open_requests) if count <= most), key=cost)
        self._chosen_at[chosen] = next(self._clock)
        for block in reversed(blocks[: self._cached_blocks]):  # a prefix outlasts its continuations, as in the tree
            self._caches[chosen][block] = None
        return chosen

    def forget(self) -> None:
        for cache in self._caches:
            cache.clear()

    def _blocks(self, request: GenerateRequest) -> list[int]:
        """A hash of each prefix that ends with a block."""
        tokens = array("q", request.token_ids)
        for span in request.spans:
            tokens[span.start] = hash(span.digest)
        text, size = tokens.tobytes(), self._block * tokens.itemsize
        prefix = hash((request.cache_salt, request.adapter))
        return [prefix := hash((prefix, text[end - size : end])) for end in range(size, len(text) + 1, size)]
