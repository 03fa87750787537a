"""The latest outputs under each cache salt and adapter, which NGRAM may draft from."""

from cachetools import LRUCache

from banyan.scheduler.request import Request

MAX_NAMESPACES = 256


class RecentOutputs:
    """How fast a request runs tells what it drafted from, so outputs are shared only where the prefix cache is."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens  # for each namespace
        self._tokens: LRUCache[str, list[int]] = LRUCache(MAX_NAMESPACES)

    def add(self, request: Request) -> None:
        if self._most_tokens and request.output:
            self._tokens[request.namespace] = (self.seen_by(request) + request.output)[-self._most_tokens :]

    def seen_by(self, request: Request) -> list[int]:
        """End to end, the newest last. The caller may not change them."""
        return self._tokens.get(request.namespace, [])

    def clear(self) -> None:
        self._tokens.clear()
