"""Reads arguments that are XML elements: each key is a tag's name, and lists and objects are elements within."""

from typing import Any

from banyan.chat import schemas
from banyan.chat.arguments import quote
from banyan.chat.formats import KEY_HOLE, Pairs, lead
from banyan.chat.scanner import NAME, Malformed, Reading, Scanner, Sink
from banyan.chat.tagged_values import new_value

_MAX_DEPTH = 32


class ElementReader:
    """Reads the arguments of one call.

    A grammar cannot make an undeclared key's end tag repeat it. So in `constrained` output, any end tag closes it.
    """

    def __init__(self, scanner: Scanner, pairs: Pairs, parameters: Any, sink: Sink, constrained: bool) -> None:
        self._scanner = scanner
        self._pairs = pairs
        self._root = parameters
        self._sink = sink
        self._constrained = constrained
        self._end_lead = lead(pairs.value_end)
        self._end_rest = pairs.value_end.partition(KEY_HOLE)[2]

    def read(self) -> Reading[None]:
        yield from self._children(self._root, is_list=False, depth=0)

    def _next_key(self) -> Reading[tuple[str, int]]:
        """The key of the element that starts next, or "", and the offset after its start tag."""
        scanner = self._scanner
        if (yield from scanner.lookahead(self._end_lead)):
            return "", 0
        at = yield from scanner.lookahead(self._pairs.key_start)
        if not at:
            return "", 0
        end = yield from scanner.span(NAME, at)
        after = yield from scanner.lookahead(self._pairs.key_end, end)
        return scanner.peek(at, end) if after else "", after

    def _children(self, schema: Any, is_list: bool, depth: int) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise Malformed
        self._sink("[" if is_list else "{")
        declared = schemas.property_names(schema, self._root, "properties")
        comma = ""
        while True:
            key, after = yield from self._next_key()
            if not key:
                break
            self._scanner.take(after)
            self._sink(comma if is_list else f"{comma}{quote(key)}: ")
            comma = ", "
            inner = schemas.item(schema, self._root) if is_list else schemas.member(schema, self._root, key)
            takes_any_end_tag = self._constrained and not is_list and key not in declared
            yield from self._element(inner, "" if takes_any_end_tag else key, depth)
        self._sink("]" if is_list else "}")

    def _element(self, schema: Any, key: str, depth: int) -> Reading[None]:
        """Reads from after the start tag to after the end tag, which names `key` unless that is empty."""
        scanner = self._scanner
        allowed = schemas.types(schema, self._root)
        if self._pairs.item and not allowed.isdisjoint(("array", "object")):
            first, _ = yield from self._next_key()
            is_empty = "string" not in allowed and (yield from self._end_tag(key)) > 0
            if first or is_empty:
                is_list = "array" in allowed and (first in ("", self._pairs.item) or "object" not in allowed)
                yield from self._children(schema, is_list, depth + 1)
                end = yield from self._end_tag(key)
                if not end:
                    raise Malformed
                scanner.take(end)
                return
        value = new_value(self._sink, schema, self._root, allowed)
        while True:
            yield from scanner.read_until((self._end_lead,), value.add)
            end = yield from self._end_tag(key)
            if end:
                scanner.take(end)
                value.close()
                return
            value.add(scanner.drop(self._end_lead))

    def _end_tag(self, key: str) -> Reading[int]:
        """The offset after the end tag of `key`, if that comes next, or 0. An empty `key` takes any end tag."""
        scanner = self._scanner
        at = yield from scanner.lookahead(self._end_lead)
        if not at:
            return 0
        end = yield from scanner.span(NAME, at)
        if key and scanner.peek(at, end) != key:
            return 0
        return (yield from scanner.lookahead(self._end_rest, end))
