"""The values that a flag may take, beyond what its type says."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Range(NamedTuple):
    contains: Callable[[Any], object]
    wording: str  # completes "--flag must be ..."


def at_least(lowest: int) -> Range:
    return Range(lambda value: value >= lowest, f"at least {lowest}")


def between(lowest: int, highest: int) -> Range:
    return Range(lambda value: lowest <= value <= highest, f"from {lowest} to {highest}")


def positive_up_to(highest: int) -> Range:
    return Range(lambda value: 0 < value <= highest, f"greater than 0 and at most {highest}")


def matching(pattern: str, wording: str) -> Range:
    return Range(re.compile(pattern).fullmatch, wording)


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", text)
    return found is not None and 0 < int(found[2]) < 65536


POSITIVE = Range(lambda value: value > 0, "greater than 0")
POSITIVE_OR_UNLIMITED = Range(lambda value: value > 0 or value == -1, "greater than 0, or -1")
POWER_OF_TWO = Range(lambda value: value > 0 and value.bit_count() == 1, "a power of two")
FRACTION = positive_up_to(1)
RANK_COUNT = between(1, 1024)
ADDRESS = Range(_is_address, "HOST:PORT, with a port from 1 to 65535")
