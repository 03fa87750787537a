"""A prompt is stored once, however many choices continue it."""

from functools import cached_property
from weakref import WeakValueDictionary

from banyan.cache.keys import Marks, encode
from banyan.protocol.messages import GenerateRequest, Span


class Prompt:
    """Nobody changes its tokens."""

    def __init__(self, token_ids: list[int], marked_key: bytes | None = None) -> None:
        self.token_ids = token_ids
        self._marked_key = marked_key  # if it has spans

    @cached_property
    def key(self) -> bytes:
        """The tokens in the prefix cache's form."""
        return self._marked_key or encode(self.token_ids)


class Prompts:
    """The choices of a prompt arrive with one and the same list of its tokens, and are known by that."""

    def __init__(self) -> None:
        self._marks = Marks()
        self._in_use: WeakValueDictionary[tuple[int, tuple[Span, ...]], Prompt] = WeakValueDictionary()

    def of(self, source: GenerateRequest) -> Prompt:
        token_ids, spans = source.token_ids, source.spans
        prompt = self._in_use.get((id(token_ids), spans))
        if prompt is None:
            prompt = Prompt(token_ids, self._marks.key(token_ids, spans) if spans else None)
            self._in_use[id(token_ids), spans] = prompt
        return prompt
