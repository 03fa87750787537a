"""Half of a surrogate pair, which a JavaScript client writes when it cuts a string in the middle of an emoji."""

import re

_ANY_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?:
        [89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])                # a first half with no second
        |(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2}     # a second half with no first
    )""",
    re.VERBOSE,
)
_SEARCHED_BYTES = 1 << 17  # at a time, since a search holds the GIL
_PAIR_BYTES = len(rb"\ud83d\ude00")


def mask_escaped_backslashes(json_text: bytes) -> bytes:
    """A text of the same length, in which every backslash starts an escape."""
    return json_text.replace(rb"\\", b"__")


def replace_lone_surrogates(json_text: bytes) -> bytes:
    """The JSON with U+FFFD for each escape of a lone surrogate."""
    if not _ANY_SURROGATE.search(json_text):
        return json_text
    unambiguous = mask_escaped_backslashes(json_text)
    repaired = None  # most texts with surrogates have only whole pairs, and need no copy
    for start in range(0, len(json_text), _SEARCHED_BYTES):
        stop = start + _SEARCHED_BYTES
        for found in _LONE_SURROGATE.finditer(unambiguous, start, stop + _PAIR_BYTES):
            if found.start() < stop:
                repaired = repaired or bytearray(json_text)
                repaired[found.start() : found.end()] = rb"\ufffd"
    return bytes(repaired) if repaired else json_text
