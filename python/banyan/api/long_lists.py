"""Long lists in a reply, such as logprobs and vectors, which are serialized a slice at a time while they are sent.

As Python objects, they would take ten times the memory of their JSON, and writing them at once would stop the event
loop. So a reply is first written with a mark in the place of each.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import count, islice
from typing import Any

import orjson

SLICE_VALUES = 2048
PIECE_BYTES = 1 << 18
TURN_SECONDS = 0.002  # the longest that one reply keeps the event loop

_MARK = b"\0"  # serialized JSON never holds this byte


class LongLists:
    """The long lists of one reply."""

    def __init__(self) -> None:
        self.pending: dict[bytes, tuple[Iterable[Any], int]] = {}  # by number: the items, and how many make a slice
        self._numbers = count()

    def defer(self, items: Iterable[Any], width: int) -> orjson.Fragment:
        """What orjson writes as the list's mark. An item has about `width` values, and may hold marks itself."""
        number = b"%d" % next(self._numbers)
        self.pending[number] = items, max(1, SLICE_VALUES // width)
        return orjson.Fragment(_MARK + number + _MARK)

    async def fill(self, text: bytes) -> AsyncGenerator[bytes, None]:
        """The text in pieces, with each list in the place of its mark."""
        piece = bytearray()
        deadline = time.monotonic() + TURN_SECONDS
        for part in self._parts(text):
            piece += part
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
            if time.monotonic() > deadline:
                await asyncio.sleep(0)
                deadline = time.monotonic() + TURN_SECONDS
        yield bytes(piece)

    async def fill_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        """For a caller that needs the reply whole. Each field that has long lists becomes JSON text."""
        filled = dict(body)
        for name, value in body.items():
            if not self.pending:
                break
            text = orjson.dumps(value)
            if _MARK in text:
                pieces = [piece async for piece in self.fill(text)]
                filled[name] = orjson.Fragment(b"".join(pieces))
        return filled

    def _parts(self, text: bytes) -> Iterator[bytes]:
        first, *rest = text.split(_MARK)  # text, a list's number, text, and so on
        yield first
        for number, following in zip(rest[::2], rest[1::2]):
            yield from self._list_parts(*self.pending.pop(number))
            yield following

    def _list_parts(self, items: Iterable[Any], slice_length: int) -> Iterator[bytes]:
        remaining = iter(items)
        separator = b""
        yield b"["
        while some := list(islice(remaining, slice_length)):
            yield from self._parts(separator + orjson.dumps(some)[1:-1])
            separator = b","
        yield b"]"
