"""Token sequences as bytes, so that comparing and hashing long prefixes runs at the speed of memory."""

from array import array
from collections.abc import Sequence

TOKEN_BYTES = 4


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
