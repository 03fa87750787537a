"""Reads groups of tool calls, in any CallFormat."""

import re
from collections.abc import Mapping
from typing import Any

from banyan.chat import arguments
from banyan.chat.call_ids import new_id
from banyan.chat.emitter import Emitter
from banyan.chat.formats import CallFormat
from banyan.chat.markup import TAG, words
from banyan.chat.scanner import NAME, SPACE, CutOff, Malformed, Reading, Scanner, Sink, ignore

ARGUMENT_KEYS = ("arguments", "parameters")
_NUMBER = re.compile(r":\d+$")


class CallReader:
    """`tools` gives each tool's parameters by its name. `number` is the count of the conversation's earlier calls."""

    def __init__(
        self, calls: CallFormat, tools: Mapping[str, Any], number: int, scanner: Scanner, emitter: Emitter
    ) -> None:
        self._format, self._tools, self._number = calls, tools, number
        self._scanner, self._emitter = scanner, emitter
        self._arguments: list[str] = []
        self.openers = (calls.opener.strip(), *calls.other_openers)
        tags = TAG.findall(calls.call_start)[:1]
        self._closer = calls.closer.strip()
        self._bounds = tuple(filter(None, (*self.openers, *tags, self._closer, *TAG.findall(calls.call_end))))
        self._resumes = tuple(filter(None, (*self.openers, *tags, self._closer, calls.envelope and "{")))

    def bare_call_is_next(self) -> Reading[bool]:
        """With no opener to tell a call from an answer, it takes a tool's name and the start of its arguments."""
        scanner = self._scanner
        try:
            if self._format.envelope:
                at = (yield from scanner.ahead('{ "name" : "')) or (
                    yield from scanner.ahead('{ "type" : "function" , "name" : "')
                )
            else:
                at = yield from scanner.span(SPACE, 1)
            end = at and (yield from scanner.span(NAME, at))
        except CutOff:
            return False
        if end == at or (self._tools and scanner.peek(at, end) not in self._tools):
            return False
        if self._format.envelope:
            for key in ARGUMENT_KEYS:
                if (yield from scanner.ahead(f'" , "{key}"', end)):
                    return True
            return False
        if not (at := (yield from scanner.ahead(self._format.name_end, end))):
            return False
        end = yield from scanner.span(NAME, (yield from scanner.span(SPACE, at)))
        return (yield from scanner.next_character(end)) == ("=" if scanner.peek(at, end).strip() else ")")

    def group(self, opener: str) -> Reading[None]:
        """Reads from `opener`, which is "" for a bare call, to the end of the closer."""
        scanner = self._scanner
        scanner.record = []
        scanner.drop(opener)
        bracketed = yield from scanner.accept("[")
        more = not bracketed or (yield from scanner.next_character()) != "]"
        while more:
            try:
                yield from self._call()
            except Malformed:
                more = yield from self._recover()
                if not more:
                    return
            else:
                more = yield from self._another(bracketed)
            scanner.record = []
        scanner.record = None
        self._emitter.end()
        if bracketed:
            yield from scanner.accept("]")
        yield from scanner.accept(self._closer)

    def _call(self) -> Reading[None]:
        is_envelope = (yield from self._scanner.skip_space()) == "{"
        yield from self._envelope() if is_envelope else self._named()
        self._emitter.end(arguments.is_object("".join(self._arguments)))
        if not is_envelope:
            yield from self._scanner.accept(self._format.call_end)

    def _another(self, bracketed: bool) -> Reading[bool]:
        """Whether the group goes on with a call. If so, the separator is consumed."""
        scanner, calls = self._scanner, self._format
        at = (yield from scanner.ahead(",")) or (yield from scanner.ahead(";"))
        following = yield from scanner.next_character(at)
        if calls.call_start:
            more = (yield from scanner.ahead(words(calls.call_start)[0], at)) > 0
        elif bracketed:
            more = following != "]" if at else following == "{"
        else:
            more = following == "{" and bool(at or calls.closer)
        if more or bracketed:
            scanner.take(at)
        return more

    def _recover(self) -> Reading[bool]:
        """Skips the rest of a faulty call, which is text if it never got a name. Returns whether the group goes on."""
        scanner, emitter = self._scanner, self._emitter
        sink: Sink = ignore
        if scanner.record is None:
            emitter.end(complete=False)
        else:
            sink = emitter.prose
            sink("".join(scanner.record))
            scanner.record = None
            if not self._closer:
                return False
        while (found := (yield from scanner.before(self._resumes, sink))) == "{":
            if (yield from self.bare_call_is_next()):
                return True
            sink(scanner.take(1))
        if found == self._closer:
            sink(scanner.drop(found))
        return found != self._closer and found not in self.openers

    def _start(self, name: str) -> None:
        self._scanner.record = None
        self._emitter.start_call(new_id(self._format, name, self._number), name)
        self._number += 1
        self._arguments = []

    def _write(self, text: str) -> None:
        self._arguments.append(text)
        self._emitter.arguments(text)

    def _named(self) -> Reading[None]:
        scanner, calls = self._scanner, self._format
        if not calls.name_end and not calls.pairs:
            raise Malformed
        for word in words(calls.call_start):  # one at a time, so that recovery never stops here again
            yield from scanner.expect(word)
        yield from scanner.skip_space()
        name = scanner.take((yield from scanner.span(NAME)))
        if calls.ids == "numbered":
            name = _NUMBER.sub("", name)
        if not name:
            raise Malformed
        if calls.annotated:
            last = words(calls.name_end)[-1]
            yield from scanner.before((last, "\n", *self._bounds), ignore)
            yield from scanner.expect(last)
        else:
            yield from scanner.expect(calls.name_end)
        pairs, end = calls.pairs, calls.call_end or self._closer
        # Where only a pair or the end marks the name off, its absence shows that this is no name.
        follower = pairs.key_start if pairs and not calls.name_end.strip() else ""
        if follower and not ((yield from scanner.ahead(follower)) or (yield from scanner.ahead(end))):
            raise Malformed
        self._start(name)
        if pairs is None:
            yield from arguments.json_value(scanner, self._bounds, self._write)
        elif pairs.values == "tagged":
            yield from arguments.tagged_pairs(scanner, pairs, end, self._tools.get(name), self._write)
        else:
            yield from arguments.literal_pairs(scanner, pairs, end, self._bounds, self._write)

    def _envelope(self) -> Reading[None]:
        """The members come in any order. Arguments that precede the name wait for it."""
        scanner = self._scanner
        scanner.take(1)
        early: list[str] = []
        named = has_arguments = False
        while True:
            key = yield from self._string()
            yield from scanner.expect(":")
            if key == "name" and not named:
                self._start((yield from self._string()))
                self._write("".join(early))
                named = True
            elif key in ARGUMENT_KEYS and not has_arguments:
                yield from arguments.json_value(scanner, self._bounds, self._write if named else early.append)
                has_arguments = True
            elif key in ("type", "id"):
                yield from self._string()
            else:  # to ignore it could drop arguments
                raise Malformed
            if not (yield from scanner.accept(",")):
                break
        yield from scanner.expect("}")
        if not named:
            raise Malformed
        if not has_arguments:
            self._write("{}")

    def _string(self) -> Reading[str]:
        pieces: list[str] = []
        yield from arguments.json_value(self._scanner, self._bounds, pieces.append)
        try:
            value = arguments.decode("".join(pieces))
        except ValueError as error:
            raise Malformed from error
        if not isinstance(value, str) or not value or not value.isprintable():
            raise Malformed
        return value
