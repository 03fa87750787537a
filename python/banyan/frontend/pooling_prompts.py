"""The token ids of texts that are pooled, alone or in pairs. A text that is cut keeps the special tokens around it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from banyan.protocol.capacity import Pooling
from banyan.text.tokenizer import LONG_TEXT, Tokenizer, TooManyTokens

_ROUND_CHARACTERS = 1 << 18  # tokenized at once, which bounds the memory of their encodings


class PooledPrompt(NamedTuple):
    token_ids: list[int]
    second_segment: int | None = None  # the position where the token type changes, in a pair


class PoolingPrompts:
    """Its methods block, and release the GIL while they tokenize."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, truncate_to: int | None, model_limit: int) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend
        self._pooling = pooling
        self._truncate_to = truncate_to
        self._model_limit = model_limit

    def singles(self, texts: Sequence[str], add_special_tokens: bool = True) -> Iterator[PooledPrompt]:
        before: list[int] = []
        after: list[int] = []
        if add_special_tokens:
            (before, after), _ = self._special_tokens(pair=False)
        budget = self._text_budget(before + after)
        for ids in self._encode([self._pooling.prefix + text for text in texts]):
            yield PooledPrompt(before + ids[:budget] + after)

    def pairs(self, query: str, documents: Sequence[str]) -> Iterator[PooledPrompt]:
        (before, between, after), segment_offset = self._special_tokens(pair=True)
        budget = self._text_budget(before + between + after)
        [query_ids] = self._encode([self._pooling.prefix + query])
        for document_ids in self._encode(documents):
            query_length, document_length = _truncate_pair(len(query_ids), len(document_ids), budget)
            opening = before + query_ids[:query_length]
            second_segment = None if segment_offset is None else len(opening) + segment_offset
            yield PooledPrompt(opening + between + document_ids[:document_length] + after, second_segment)

    def _text_budget(self, special_tokens: list[int]) -> int | None:
        """How many tokens of text a prompt may keep. None is all."""
        if self._truncate_to is None:
            return None
        return max(0, self._truncate_to - len(special_tokens))

    def _special_tokens(self, pair: bool) -> tuple[list[list[int]], int | None]:
        """The runs of special tokens around the texts, and how far past the first text the second segment begins.

        Both are read from the encoding of a sample text, or of a pair of them.
        """
        sample_length = len(self._backend.encode("a", add_special_tokens=False))
        probe = self._backend.encode("a", "a" if pair else None)
        text_positions = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        text_starts = text_positions[::sample_length]
        text_ends = [last + 1 for last in text_positions[sample_length - 1 :: sample_length]]
        runs = [probe.ids[start:stop] for start, stop in zip([0, *text_ends], [*text_starts, len(probe.ids)])]
        if 1 not in probe.type_ids:
            return runs, None
        return runs, probe.type_ids.index(1) - text_ends[0]

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        rounds = (total // _ROUND_CHARACTERS for total in accumulate(map(len, texts)))
        for _, group in groupby(zip(rounds, texts), key=lambda entry: entry[0]):
            batch = [self._shorten(text.lower() if self._pooling.lowercase else text) for _, text in group]
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):
                yield encoding.ids

    def _shorten(self, text: str) -> str:
        """No more of a long text is encoded than it takes to cut it, or to refuse it."""
        if len(text) <= LONG_TEXT:
            return text
        prefix = self._tokenizer.prefix_over(text, self._truncate_to or self._model_limit)
        if prefix and self._truncate_to is None:
            raise TooManyTokens(self._model_limit)
        return prefix or text


def _truncate_pair(first: int, second: int, budget: int | None) -> tuple[int, int]:
    """The lengths that two texts keep. The longer is cut first, until each has half of the budget."""
    if budget is None or first + second <= budget:
        return first, second
    shorter = min(first, second, budget // 2)
    if first <= second:
        return shorter, budget - shorter
    return budget - shorter, shorter
