"""Spares a template from listing the same tools for every request, which takes some templates milliseconds.

The conversation is rendered with one stand-in tool, whose text is then swapped for that of the real tools. Both texts
are learnt from the first request that brings those tools, as the place where its two renderings differ.
"""

import hashlib
import threading
from os.path import commonprefix

import msgspec
from cachetools import LRUCache

from banyan.chat.learning.shapes import ToolShape
from banyan.chat.template import Json, Template
from banyan.protocol.messages import RequestError

_CACHED_LISTINGS = 128
_LONGEST_CACHED = 1 << 20
_STAND_IN = "0_stand_in_0"


class Listings:
    """Any thread may call it."""

    def __init__(self, template: Template, shape: ToolShape) -> None:
        self._template = template
        self._stand_in = {"tools": [shape.wrap({"name": _STAND_IN})]}
        self._swaps: LRUCache[bytes, tuple[str, str]] = LRUCache(_CACHED_LISTINGS)
        self._lock = threading.Lock()

    def render(self, messages: list[Json], variables: Json) -> str:
        """What the template gives, provided that it uses its tools only to list them."""
        try:
            key = hashlib.sha256(msgspec.json.encode(variables)).digest()
            short = self._template.render(messages, variables | self._stand_in)
        except (RequestError, RecursionError, ValueError):
            return self._template.render(messages, variables)
        with self._lock:
            swap = self._swaps.get(key)
        if swap and short.count(swap[0]) == 1:
            return short.replace(*swap)
        text = self._template.render(messages, variables)
        swap = _difference(short, text)
        if _STAND_IN in swap[0] and sum(map(len, swap)) <= _LONGEST_CACHED:
            with self._lock:
                self._swaps[key] = swap
        return text


def _difference(short: str, text: str) -> tuple[str, str]:
    """The two texts without what they share before and after the stand-in."""
    head = len(commonprefix([short.partition(_STAND_IN)[0], text]))
    tail = len(commonprefix([short.rpartition(_STAND_IN)[2][::-1], text[head:][::-1]]))
    return short[head : len(short) - tail], text[head : len(text) - tail]
