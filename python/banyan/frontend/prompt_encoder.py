"""Tokenizes prompts off the event loop. A text is cut into pieces, which are encoded in parallel and remembered.

Cuts are chosen from the left, so prompts with a common prefix have common pieces, and a prompt that
many conversations share is encoded once. The ids are exactly those of a full encode (safe_cuts.py).
"""

import asyncio
from typing import NamedTuple

from cachetools import LRUCache

from banyan.frontend.lanes import lane_for
from banyan.protocol.messages import RequestError
from banyan.text.safe_cuts import find_cuts
from banyan.text.tokenizer import LONG_TEXT, Tokenizer, TooManyTokens, special_tokens_around

PIECE_CHARACTERS = 1024
CACHE_BYTES = 128 << 20
MAX_PIECE_CHARACTERS = 1 << 22  # the tokenizer takes about 200 bytes for each character of a piece
_ROUND_CHARACTERS = 1 << 17  # between rounds other prompts get the threads, and an overlong one is given up
_INLINE_CHARACTERS = 128  # cheaper to encode than to hand to a thread

Key = tuple[str, str]  # the cache salt, which keeps timing from revealing another tenant's prompt, and the piece
Ids = tuple[int, ...]


class _Entry(NamedTuple):
    ids: Ids
    size: int  # an upper bound on the bytes that the entry and its key hold


class PromptTokenizer:
    """Used from one event loop, which alone touches the cache."""

    def __init__(
        self, tokenizer: Tokenizer, piece_characters: int = PIECE_CHARACTERS, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend
        self._piece_characters = piece_characters
        self._cuts = find_cuts(self._backend)
        self._cache: LRUCache[Key, _Entry] = LRUCache(cache_bytes, getsizeof=lambda entry: entry.size)
        self._in_flight: dict[Key, asyncio.Task[dict[Key, Ids]]] = {}
        self.before, self.after = special_tokens_around(self._backend)
        vocabulary = self._backend.get_vocab()
        self._longest_token = max(map(len, vocabulary), default=0)
        # All prompts share one object for each id, so a token costs a pointer and not an integer too.
        self._shared_ids = {token_id: token_id for token_id in vocabulary.values()}

    async def encode(
        self, text: str, add_special_tokens: bool, salt: str, limit: int, usable: int | None = None
    ) -> list[int]:
        """Raises TooManyTokens once it is clear that there are more than `limit`.

        A caller that can use fewer says so with `usable`. Past that, a text is encoded only if that is cheap.
        """
        if len(text) > limit * self._longest_token:
            raise TooManyTokens(limit)
        ids = self.before.copy() if add_special_tokens else []
        start = 0
        while start < len(text):
            if len(ids) > limit:
                raise TooManyTokens(limit)
            pieces = self._short_pieces(text, start)
            if not pieces:
                pieces = [await self._long_piece(text, start)]
                await self._check_long_piece((salt, pieces[0]), len(ids), usable or limit)
            start += sum(map(len, pieces))
            keys = [(salt, piece) for piece in pieces]
            found = await self._look_up(keys)
            for key in keys:
                ids += found[key]
        if add_special_tokens:
            ids += self.after
        return ids

    def forget(self) -> None:
        self._cache.clear()

    def _find_cut(self, text: str, start: int) -> int | None:
        """The first cut among LONG_TEXT characters from `start` on. The text's end is a cut."""
        stop = start + LONG_TEXT
        if self._cuts and (cut := self._cuts.search(text, start, stop)):
            return cut.start()
        return len(text) if len(text) <= stop else None

    def _short_pieces(self, text: str, start: int) -> list[str]:
        """A round's pieces, up to the first long one."""
        pieces = []
        stop = min(start + _ROUND_CHARACTERS, len(text))
        while start < stop:
            cut = self._find_cut(text, start + self._piece_characters)
            if cut is None:
                break
            pieces.append(text[start:cut])
            start = cut
        return pieces

    async def _long_piece(self, text: str, start: int) -> str:
        """The piece that begins at `start`. One that is too long is cut just past MAX_PIECE_CHARACTERS."""
        for searched in range(start + self._piece_characters, start + MAX_PIECE_CHARACTERS + 1, LONG_TEXT):
            cut = self._find_cut(text, searched)
            if cut is not None:
                return text[start:cut]
            await asyncio.sleep(0)
        return text[start : start + MAX_PIECE_CHARACTERS + 1]

    async def _check_long_piece(self, key: Key, tokens_before: int, usable: int) -> None:
        if key in self._cache:
            return
        _, piece = key
        if await lane_for(len(piece)).run(self.tokenizer.prefix_over, piece, usable - tokens_before):
            raise TooManyTokens(usable)
        if len(piece) > MAX_PIECE_CHARACTERS:
            raise RequestError(
                f"The prompt has a run of more than {MAX_PIECE_CHARACTERS:,} characters with no place where its "
                "tokenizer could part it. Shorten the run, or send token ids."
            )

    async def _look_up(self, keys: list[Key]) -> dict[Key, Ids]:
        """Each piece's ids: from the cache, from another prompt that is encoding it now, or else by encoding it."""
        found = {}
        missing = []
        tasks = set()
        for key in dict.fromkeys(keys):
            if entry := self._cache.get(key):
                found[key] = entry.ids
            elif key in self._in_flight:
                tasks.add(self._in_flight[key])
            else:
                missing.append(key)
        characters = sum(len(piece) for _, piece in missing)
        if characters <= _INLINE_CHARACTERS:
            for salt, piece in missing:
                found[salt, piece] = tuple(self._backend.encode(piece, add_special_tokens=False).ids)
        else:
            task = asyncio.create_task(self._encode_missing(missing, characters))
            self._in_flight |= dict.fromkeys(missing, task)
            tasks.add(task)
        for task in tasks:
            found |= await asyncio.shield(task)  # other prompts may be waiting for it too
        return found

    async def _encode_missing(self, keys: list[Key], characters: int) -> dict[Key, Ids]:
        def encode() -> dict[Key, Ids]:
            encodings = self._backend.encode_batch_fast([piece for _, piece in keys], add_special_tokens=False)
            return {key: self._intern(encoding.ids) for key, encoding in zip(keys, encodings)}

        try:
            if characters > _ROUND_CHARACTERS + LONG_TEXT:
                encoded = await lane_for(characters).run(encode)
            else:
                encoded = await asyncio.to_thread(encode)  # it is brief and releases the GIL, so it may use any core
        finally:
            for key in keys:
                del self._in_flight[key]
        for (salt, piece), ids in encoded.items():
            entry = _Entry(ids, 400 + 4 * (len(salt) + len(piece)) + 8 * len(ids))
            if entry.size <= self._cache.maxsize:
                self._cache[salt, piece] = entry
        return encoded

    def _intern(self, ids: list[int]) -> Ids:
        return tuple(map(self._shared_ids.get, ids, ids))  # an id that is not in the vocabulary stays as it is
