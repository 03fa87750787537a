"""Spares a template from listing the same tools for every request, which takes some templates milliseconds.

The conversation is rendered with one stand-in tool, whose text is then swapped for that of the real tools. Both texts
are learnt from the first request that brings those tools, as the place where its two renderings differ.
"""

import hashlib
import threading
from os.path import commonprefix

import msgspec
from cachetools import LRUCache

from banyan.chat.learning.support import ToolSupport
from banyan.chat.template import Json, Template
from banyan.protocol.messages import RequestError

_CACHED_LISTINGS = 128
_MAX_CACHED = 1 << 20
_STAND_IN = "0_stand_in_0"


class ToolListingCache:
    """Any thread may call it."""

    def __init__(self, template: Template, support: ToolSupport) -> None:
        self._template = template
        self._stand_in = {"tools": [support.wrap({"name": _STAND_IN})]}
        self._swaps: LRUCache[bytes, tuple[str, str]] = LRUCache(_CACHED_LISTINGS)
        self._lock = threading.Lock()

    def render(self, messages: list[Json], variables: Json) -> str:
        """What the template gives, provided that it uses its tools only to list them."""
        try:
            key = hashlib.sha256(msgspec.json.encode(variables)).digest()
            with_stand_in = self._template.render(messages, variables | self._stand_in)
        except (RequestError, RecursionError, ValueError):
            return self._template.render(messages, variables)
        with self._lock:
            swap = self._swaps.get(key)
        if swap and with_stand_in.count(swap[0]) == 1:
            return with_stand_in.replace(*swap)
        text = self._template.render(messages, variables)
        swap = _difference(with_stand_in, text)
        if _STAND_IN in swap[0] and sum(map(len, swap)) <= _MAX_CACHED:
            with self._lock:
                self._swaps[key] = swap
        return text


def _difference(with_stand_in: str, text: str) -> tuple[str, str]:
    """The two texts without what they share before and after the stand-in."""
    head = len(commonprefix([with_stand_in.partition(_STAND_IN)[0], text]))
    tail = len(commonprefix([with_stand_in.rpartition(_STAND_IN)[2][::-1], text[head:][::-1]]))
    return with_stand_in[head : len(with_stand_in) - tail], text[head : len(text) - tail]
