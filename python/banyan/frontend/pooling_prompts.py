"""The token ids of texts that are pooled, alone or in pairs. A text that is cut keeps the special tokens around it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from banyan.protocol.capacity import Pooling
from banyan.text.tokenizer import LONG_TEXT, Tokenizer, TooManyTokens

_ROUND_CHARACTERS = 1 << 18  # tokenized at once, which bounds the memory of their encodings

Prompt = tuple[list[int], int | None]  # the ids, and where their second segment begins


class PoolingPrompts:
    """Its methods block, and release the GIL while they tokenize. `longest` is where prompts are cut, if they are."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, longest: int | None, usable: int) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._pooling = pooling
        self._longest = longest
        self._usable = usable  # the model's limit

    def singles(self, texts: Sequence[str], add_special_tokens: bool = True) -> Iterator[Prompt]:
        before, after = self._frame(pair=False)[0] if add_special_tokens else ([], [])
        room = self._room(before + after)
        for ids in self._encode([self._pooling.prefix + text for text in texts]):
            yield before + ids[:room] + after, None

    def pairs(self, first: str, seconds: Sequence[str]) -> Iterator[Prompt]:
        (before, between, after), second_from = self._frame(pair=True)
        room = self._room(before + between + after)
        [query] = self._encode([self._pooling.prefix + first])
        for ids in self._encode(seconds):
            kept = len(query), len(ids)
            if room is not None and sum(kept) > room:  # the longer one gives way, until both have half
                shorter = min(*kept, room // 2)
                kept = (shorter, room - shorter) if len(query) <= len(ids) else (room - shorter, shorter)
            opening = before + query[: kept[0]]
            second = None if second_from is None else len(opening) + second_from
            yield opening + between + ids[: kept[1]] + after, second

    def _room(self, special: list[int]) -> int | None:
        return None if self._longest is None else max(0, self._longest - len(special))

    def _frame(self, pair: bool) -> tuple[list[list[int]], int | None]:
        """The special tokens around the texts, and how far past the first text the second segment begins."""
        length = len(self._backend.encode("a", add_special_tokens=False))
        probe = self._backend.encode("a", "a" if pair else None)
        own = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        runs, ends = [], [0]
        for first in range(0, len(own), length):
            runs.append(probe.ids[ends[-1] : own[first]])
            ends.append(own[first + length - 1] + 1)
        second_from = probe.type_ids.index(1) - ends[1] if 1 in probe.type_ids else None
        return [*runs, probe.ids[ends[-1] :]], second_from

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
        prefix = self._tokenizer.prefix_over(text, self._longest or self._usable)
        if prefix and self._longest is None:
            raise TooManyTokens(self._usable)
        return prefix or text
