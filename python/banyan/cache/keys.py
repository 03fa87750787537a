"""Token sequences as bytes, so that comparing and hashing long prefixes runs at the speed of memory."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from itertools import count

from cachetools import LRUCache

from banyan.protocol.messages import Span

TOKEN_BYTES = 4
FIRST_MARK = 1 << 31  # above every token id
MAX_MARKS = 1 << 16


class Marks:
    """Numbers the spans. In a key, a span's number takes the place of its first token.

    A token has too few bits for a digest, so the number is looked up by the whole digest and is no part of it. A span
    that was forgotten gets a new number, which costs only a miss.
    """

    def __init__(self) -> None:
        self._numbers: LRUCache[bytes, int] = LRUCache(MAX_MARKS)
        self._serials = count()

    def key(self, prompt: list[int], spans: Sequence[Span]) -> bytes:
        marked = prompt.copy()
        for span in spans:
            name = sha256(encode(prompt[span.start : span.stop])).digest() + bytes([span.whole]) + span.digest
            if name not in self._numbers:
                self._numbers[name] = self._unused()
            marked[span.start] = self._numbers[name]
        return encode(marked)

    def _unused(self) -> int:
        while True:
            laps, serial = divmod(next(self._serials), FIRST_MARK)
            if not laps or FIRST_MARK + serial not in self._numbers.values():
                return FIRST_MARK + serial


def namespace(salt: str, adapter: str) -> str:
    """Requests share pages only within one. No two pairs have the same."""
    return f"{len(adapter)}:{adapter}{salt}" if salt or adapter else ""


def encode(token_ids: list[int]) -> bytes:
    return array("I", token_ids).tobytes()


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the common prefix. Comparing halves keeps the linear part of the work out of Python."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
