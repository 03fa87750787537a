"""Chooses among data-parallel replicas: the one that has most of the prompt cached, unless it is much busier."""

from array import array
from collections.abc import Sequence
from itertools import count, takewhile

from cachetools import LRUCache

from banyan.protocol.messages import GenerateRequest

SMALLEST_BLOCK = 16  # tokens
# A replica may have this many times the requests of the idlest, and this many more. So a prefix that everyone shares
# spreads, while a conversation stays where it is.
BUSIER_RATIO = 1.25
BUSIER_REQUESTS = 8
REQUEST_TOKENS = 16  # what an open request weighs against cached tokens, so that a template's header attracts nobody


class Router:
    """It guesses each cache from the prompts that it has sent there. A wrong guess costs only a miss."""

    def __init__(self, replicas: int, page_size: int, cache_tokens: int) -> None:
        self._block = max(page_size, SMALLEST_BLOCK)
        self._cached_blocks = cache_tokens // self._block
        self._caches = [LRUCache[int, None](self._cached_blocks) for _ in range(replicas)]
        self._clock = count(1)
        self._chosen_at = [0] * replicas

    def choose(self, request: GenerateRequest, open_requests: Sequence[int]) -> int:
        """The index of the request's replica. `open_requests` has a count for each replica."""
        blocks = self._blocks(request)
        chosen = request.replica
        if chosen is None:
            chosen = self._cheapest(blocks, open_requests)
        self._chosen_at[chosen] = next(self._clock)
        # The first block is touched last, so a prefix outlasts its continuations, as in the radix tree.
        for block in reversed(blocks[: self._cached_blocks]):
            self._caches[chosen][block] = None
        return chosen

    def forget(self) -> None:
        for cache in self._caches:
            cache.clear()

    def _cheapest(self, blocks: list[int], open_requests: Sequence[int]) -> int:
        def cost(replica: int) -> tuple[int, int]:
            """A tie goes to the replica that was chosen least recently."""
            cached_prefix = list(takewhile(self._caches[replica].__contains__, blocks))
            cached_tokens = self._block * len(cached_prefix)
            return REQUEST_TOKENS * open_requests[replica] - cached_tokens, self._chosen_at[replica]

        busiest_allowed = BUSIER_RATIO * min(open_requests) + BUSIER_REQUESTS
        candidates = [replica for replica, requests in enumerate(open_requests) if requests <= busiest_allowed]
        return min(candidates, key=cost)

    def _blocks(self, request: GenerateRequest) -> list[int]:
        """A hash of each prefix that ends with a block."""
        tokens = array("q", request.token_ids)
        for span in request.spans:
            tokens[span.start] = hash(span.digest)
        packed = tokens.tobytes()
        block_bytes = self._block * tokens.itemsize
        prefix_hash = hash((request.cache_salt, request.adapter))
        hashes = []
        for end in range(block_bytes, len(packed) + 1, block_bytes):
            prefix_hash = hash((prefix_hash, packed[end - block_bytes : end]))
            hashes.append(prefix_hash)
        return hashes
