"""Compares renderings by whole tags and words, so that what two of them share never ends inside a tag."""

import re

from banyan.chat.markup import TAG

# A tag that holds a name is cut off where that name stands, and so may lack its end.
_UNIT = re.compile(rf"{TAG.pattern[1:-1]}|<[^<>\n]*>?|\w+|.", re.DOTALL)


def units(text: str) -> list[str]:
    return _UNIT.findall(text)


def is_tag(unit: str) -> bool:
    return bool(TAG.fullmatch(unit)) or (len(unit) > 2 and unit[0] == "<" and unit[-1] == ">")


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(units(first), units(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(units(first)[::-1], units(second)[::-1])))


def segments(text: str, *landmarks: str) -> list[str]:
    """The text before, between and after the landmarks. LookupError if they are not all there, in this order."""
    found = []
    for landmark in landmarks:
        before, seen, text = text.partition(landmark)
        if not seen:
            raise LookupError(landmark)
        found.append(before)
    return [*found, text]


def _shared(first: list[str], second: list[str]) -> list[str]:
    for count, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return first[:count]
    return min(first, second, key=len)
