"""Tokenizes prompts off the event loop. A text is cut into pieces, which are encoded in parallel and remembered.

Cuts are chosen from the left, so prompts with a common prefix have common pieces, and a prompt that
many conversations share is encoded once. The ids are exactly those of a full encode (safe_cuts.py).
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from banyan.text.safe_cuts import find_cuts
from banyan.text.tokenizer import Tokenizer

PIECE_CHARACTERS = 1024
CACHE_BYTES = 128 << 20
_ROUND_PIECES = 128  # between rounds other prompts get the threads, and an overlong one is given up
_INLINE_CHARACTERS = 128  # cheaper to encode than to hand to a thread

Key = tuple[str, str]  # the cache salt, which keeps timing from revealing another tenant's prompt, and the piece
Ids = tuple[int, ...]


class PromptEncoder:
    """Used from one event loop, which alone touches the cache."""

    def __init__(
        self, tokenizer: Tokenizer, piece_characters: int = PIECE_CHARACTERS, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._backend = tokenizer.backend
        self._piece_characters, self._free_bytes = piece_characters, cache_bytes
        self._cuts = find_cuts(self._backend)
        self._longest_token = max(map(len, self._backend.get_vocab()), default=0)
        self._cache: OrderedDict[Key, Ids] = OrderedDict()
        self._encoding: dict[Key, asyncio.Task[dict[Key, Ids]]] = {}

        # The post-processor puts the same ids around every text, and marks them as its own.
        probe = self._backend.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe)]
        self._before, self._after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    async def encode(self, text: str, add_special_tokens: bool, salt: str, limit: int) -> list[int] | None:
        """The ids, or None if it became clear early that there are more than `limit`."""
        if len(text) > limit * self._longest_token:
            return None
        ids = self._before.copy() if add_special_tokens else []
        pieces = self._cut(text)
        while keys := [(salt, piece) for piece in islice(pieces, _ROUND_PIECES)]:
            if len(ids) > limit:
                return None
            found = await self._look_up(keys)
            for key in keys:
                ids += found[key]
        if add_special_tokens:
            ids += self._after
        return ids

    def forget(self) -> None:
        self._free_bytes += sum(_size(*entry) for entry in self._cache.items())
        self._cache.clear()

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        while self._cuts and (cut := self._cuts.search(text, start + self._piece_characters)):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    async def _look_up(self, keys: list[Key]) -> dict[Key, Ids]:
        found, missing, tasks = {}, [], set()
        for key in dict.fromkeys(keys):
            if key in self._cache:
                self._cache.move_to_end(key)
                found[key] = self._cache[key]
            elif key in self._encoding:
                tasks.add(self._encoding[key])
            else:
                missing.append(key)
        if sum(len(piece) for _, piece in missing) <= _INLINE_CHARACTERS:
            found |= {key: tuple(self._backend.encode(key[1], add_special_tokens=False).ids) for key in missing}
        else:
            task = asyncio.create_task(self._encode_missing(missing))
            self._encoding |= dict.fromkeys(missing, task)
            tasks.add(task)
        for task in tasks:
            found |= await asyncio.shield(task)  # other prompts may be waiting for it too
        return found

    async def _encode_missing(self, keys: list[Key]) -> dict[Key, Ids]:
        def encode() -> dict[Key, Ids]:
            encodings = self._backend.encode_batch_fast([piece for _, piece in keys], add_special_tokens=False)
            return {key: tuple(encoding.ids) for key, encoding in zip(keys, encodings)}

        try:
            encoded = await asyncio.to_thread(encode)
        finally:
            for key in keys:
                del self._encoding[key]
        self._cache.update(encoded)
        self._free_bytes -= sum(_size(*entry) for entry in encoded.items())
        while self._free_bytes < 0:
            self._free_bytes += _size(*self._cache.popitem(last=False))
        return encoded


def _size(key: Key, ids: Ids) -> int:
    """An upper bound on the bytes that a cache entry holds."""
    return 400 + 4 * (len(key[0]) + len(key[1])) + 40 * len(ids)
