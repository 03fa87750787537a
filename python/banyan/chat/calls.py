"""Reads groups of tool calls, in any CallFormat.

A call counts without its opener if it names an offered tool and goes on to its arguments. A bare JSON object counts so
only in a format whose calls have no tag, as Llama 3's.

A call that breaks or is cut off after its name keeps the arguments written so far, and earlier calls are unaffected.
A block that is malformed before its name comes back as text, and one that is cut off there is dropped.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from banyan.chat import arguments
from banyan.chat.call_ids import new_id
from banyan.chat.elements import ElementReader
from banyan.chat.emitter import Emitter
from banyan.chat.formats import CallFormat, Envelope, lead
from banyan.chat.markup import TAG
from banyan.chat.scanner import NAME, SPACE, CutOff, Malformed, Reading, Scanner, Sink, ignore
from banyan.chat.tagged import TaggedReader

_NUMBER = re.compile(r":\d+$")
_NAME_PREFIX = re.compile(r"(?<![\w<|])\w+[.:]$")  # such as "functions.", which runs on into the name
_BARE_KEY = re.compile(r"[\w.$@:-]{0,256}")
_MIN_BARE_LEAD = 4  # characters. A shorter start of a call is too common in prose to be searched for.


@dataclass(frozen=True)
class CallRules:
    """What the calls of one reply may be."""

    format: CallFormat
    tools: Mapping[str, Any] = field(default_factory=dict)  # each tool's parameters, by its name
    earlier_calls: int = 0  # in the conversation
    constrained: bool = False  # a grammar shapes the output, so the parser need not forgive mistakes


class CallReader:
    def __init__(self, rules: CallRules, scanner: Scanner, emitter: Emitter) -> None:
        calls = rules.format
        self._format = calls
        self._tools = rules.tools
        self._constrained = rules.constrained
        self._number = rules.earlier_calls  # of the next call
        self._scanner = scanner
        self._emitter = emitter
        self._arguments: list[str] = []
        self._envelope = calls.envelope or Envelope()
        self._argument_keys = (self._envelope.arguments, "arguments", "parameters")

        call_start = "" if calls.envelope else calls.call_start
        prefix = _NAME_PREFIX.search(call_start)
        self._name_prefix = prefix[0] if prefix else ""
        self._call_start = call_start.removesuffix(self._name_prefix)
        self._closer = calls.closer.strip()

        # A harmony call is found by its header.
        self.opener = "" if calls.frame.header_tags else lead(calls.opener)
        self.bare_lead = self._bare_lead(lead(call_start))  # where to look for a call that lacks its opener
        tags = TAG.findall(call_start)[:1]
        closers = (self._closer, *calls.frame.ends)
        # Markup that cannot stand within arguments, outside a string.
        self._bounds = tuple(filter(None, (self.opener, *tags, *closers, *TAG.findall(calls.call_end))))
        # Where reading goes on after a malformed call.
        self._resumes = tuple(filter(None, (self.opener, *tags, self._closer, "{" if calls.envelope else "")))

    def _bare_lead(self, call_lead: str) -> str:
        calls = self._format
        if not calls.bare:
            may_forget_opener = self._tools and not self._constrained and len(call_lead) >= _MIN_BARE_LEAD
            return call_lead if may_forget_opener else ""
        if calls.bracketed:
            return "["
        return "{" if calls.envelope else call_lead

    def bare_call_is_next(self) -> Reading[bool]:
        """With no opener to tell a call from an answer, it takes a tool's name and the start of its arguments."""
        at = 0
        if self._format.bare and self._format.bracketed:
            at = yield from self._scanner.is_next("[")
            if not at:
                return False
        return (yield from self._call_is_at(at))

    def header_is_next(self) -> Reading[bool]:
        """Whether a message begins with the header of a call. If so, the header is consumed."""
        header = self._format.header
        end = yield from self._scanner.is_next(header)
        if not end or not (yield from self._scanner.is_next(self.opener, end)):
            return False
        self._scanner.take(end)
        yield from self._scanner.skip_space()
        return True

    def group(self, has_opener: bool) -> Reading[None]:
        """Reads from the opener, or from a bare call, to the end of the closer."""
        scanner = self._scanner
        scanner.record = []
        if has_opener and not (yield from scanner.accept(self._format.opener)):
            scanner.drop(self.opener)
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
                more = yield from self._another_call_follows(bracketed)
            scanner.record = []
        scanner.record = None
        self._emitter.end()
        if bracketed:
            yield from scanner.accept("]")
        yield from scanner.accept(self._closer)

    def message(self, name: str) -> Reading[None]:
        """Reads a message that holds only the arguments of a call to `name`."""
        self._start(name)
        try:
            yield from arguments.json_value(self._scanner, self._bounds, self._write)
        except Malformed:
            self._emitter.end(complete=False)
            yield from self._scanner.read_until(self._bounds, ignore)
        else:
            self._emitter.end(arguments.is_object("".join(self._arguments)))

    def _call_is_at(self, at: int) -> Reading[bool]:
        """Whether a call to a known tool starts at the offset. Nothing is consumed."""
        scanner = self._scanner
        try:
            name_start = yield from self._skip_call_start(at)
            if name_start is None:
                return False
            name_start = yield from scanner.span(SPACE, name_start)
            name_end = yield from scanner.span(NAME, name_start)
        except CutOff:
            return False
        name = scanner.peek(name_start, name_end)
        if not self._format.envelope:
            name = self._name_in(name)
        if not name or (self._tools and name not in self._tools):
            return False
        return (yield from self._arguments_are_at(name_end))

    def _skip_call_start(self, at: int) -> Reading[int | None]:
        """The offset after what precedes a call's name, or None if that does not stand at `at`."""
        if self._format.envelope:
            name_key = f'"{self._envelope.name}" : "'
            starts = [f"{{ {name_key}", f'{{ "type" : "function" , {name_key}']
        elif self._call_start:
            starts = [self._call_start]
        else:
            return at
        for start in starts:
            end = yield from self._scanner.lookahead(start, at)
            if end:
                return end
        return None

    def _arguments_are_at(self, at: int) -> Reading[bool]:
        """Whether the end of a name stands at the offset, and then the start of arguments."""
        scanner = self._scanner
        calls = self._format
        if calls.envelope:
            for key in self._argument_keys:
                if (yield from scanner.lookahead(f'" , "{key}"', at)):
                    return True
            return False
        at = yield from scanner.lookahead(calls.name_end, at)
        if not at:
            return False
        if calls.pairs is None:
            return (yield from scanner.next_character(at)) == "{"
        if (yield from scanner.lookahead(calls.arguments_end, at)):
            return True
        if calls.pairs.key_start:
            return (yield from scanner.lookahead(calls.pairs.key_start, at)) > 0
        start = yield from scanner.span(SPACE, at)
        end = yield from scanner.span(_BARE_KEY, start)
        key_end = calls.pairs.key_end.strip()
        if end == start:
            return False
        return key_end in scanner.peek(start, end) or (yield from scanner.next_character(end)) == key_end

    def _name_in(self, word: str) -> str:
        """The tool's name, or "". Its prefix may be cut short only if the rest leaves no doubt."""
        if self._format.ids == "numbered":
            word = _NUMBER.sub("", word)
        prefix = self._name_prefix
        if word.startswith(prefix):
            return word.removeprefix(prefix)
        names = (word.removeprefix(prefix[cut:]) for cut in range(1, len(prefix) + 1))
        return next((name for name in names if name in self._tools), "")

    def _call(self) -> Reading[None]:
        starts_with_brace = (yield from self._scanner.skip_space()) == "{"
        is_envelope = starts_with_brace and not self._call_start.startswith("{")
        if is_envelope:
            yield from self._read_envelope()
        else:
            yield from self._read_named()
        self._emitter.end(arguments.is_object("".join(self._arguments)))
        if not is_envelope:
            yield from self._scanner.accept(self._format.call_end)

    def _another_call_follows(self, bracketed: bool) -> Reading[bool]:
        """Whether the group goes on with a call. If so, the separator is consumed."""
        scanner = self._scanner
        calls = self._format
        at = (yield from scanner.lookahead(",")) or (yield from scanner.lookahead(";"))
        if not at and calls.grouped:
            at = yield from scanner.lookahead(calls.separator or "")
        following = yield from scanner.next_character(at)
        call_lead = lead(self._call_start) or self._name_prefix
        is_delimited = bool(at or calls.closer)  # otherwise what follows may be the answer's own text
        if call_lead:
            more = (yield from scanner.lookahead(call_lead, at)) > 0 and not (
                yield from scanner.lookahead(self._closer)
            )
        elif bracketed:
            more = following != "]" if at else following == "{"
        elif following == "{":
            more = is_delimited
        else:
            more = calls.grouped and not calls.envelope and following.isidentifier() and is_delimited
        if more or bracketed:
            scanner.take(at)
        return more

    def _recover(self) -> Reading[bool]:
        """Skips the rest of a faulty call, which is text if it never got a name. Returns whether the group goes on."""
        scanner = self._scanner
        sink: Sink = ignore
        if scanner.record is None:  # `_start` has ended the recording, so the client has heard of this call
            self._emitter.end(complete=False)
        else:
            sink = self._emitter.prose
            recorded = "".join(scanner.record)
            scanner.record = None
            sink(scanner.markup.plain(recorded) or scanner.take(1))
            if not self._closer:
                return False
        while True:
            found = yield from scanner.read_until(self._resumes, sink)
            if found != "{":
                break
            if (yield from self._call_is_at(0)):
                return True
            sink(scanner.take(1))
        if found == self._closer:
            sink(scanner.drop(found))
        return found not in (self._closer, self.opener)

    def _start(self, name: str) -> None:
        self._scanner.record = None
        self._emitter.start_call(new_id(self._format, name, self._number), name)
        self._number += 1
        self._arguments = []

    def _write(self, text: str) -> None:
        self._arguments.append(text)
        self._emitter.arguments(text)

    def _read_named(self) -> Reading[None]:
        scanner = self._scanner
        calls = self._format
        if calls.envelope:
            raise Malformed
        name = yield from self._read_name()
        if calls.annotated:
            last = calls.name_end.split()[-1]
            yield from scanner.read_until((last, "\n", *self._bounds), ignore)
            yield from scanner.expect(last)
        else:
            yield from scanner.expect(calls.name_end)
        pairs = calls.pairs
        # Where only a pair or the end marks the name off, their absence shows that this is no name.
        if pairs and not calls.name_end.strip():
            has_pair = yield from scanner.lookahead(pairs.key_start)
            if not has_pair and not (yield from scanner.lookahead(calls.arguments_end)):
                raise Malformed
        self._start(name)
        yield from self._read_arguments(self._tools.get(name))

    def _read_arguments(self, parameters: Any) -> Reading[None]:
        scanner = self._scanner
        calls = self._format
        pairs = calls.pairs
        if pairs is None:
            yield from arguments.json_value(scanner, self._bounds, self._write)
        elif pairs.values == "tagged":
            yield from TaggedReader(scanner, calls, pairs, self._constrained).read(parameters, self._write)
        elif pairs.values == "elements":
            yield from ElementReader(scanner, pairs, parameters, self._write, self._constrained).read()
            if not (yield from scanner.lookahead(calls.arguments_end)):
                raise Malformed
        else:
            bracket = calls.arguments_end.strip()[0]
            yield from arguments.literal_pairs(scanner, pairs, bracket, self._bounds, self._write)

    def _read_name(self) -> Reading[str]:
        scanner = self._scanner
        yield from scanner.expect(self._call_start)
        yield from scanner.skip_space()
        end = yield from scanner.span(NAME)
        word = scanner.peek(0, end)
        name_end = self._format.name_end[:1]
        if name_end and name_end in word:  # such as a colon, which a name may hold too
            word = word.rpartition(name_end)[0]
        scanner.take(len(word))
        name = self._name_in(word)
        if not name:
            raise Malformed
        return name

    def _read_envelope(self) -> Reading[None]:
        """The members come in any order. Arguments that precede the name wait for it."""
        scanner = self._scanner
        scanner.take(1)
        early: list[str] = []
        named = has_arguments = False
        while True:
            key = yield from self._string()
            yield from scanner.expect(":")
            if key == self._envelope.name and not named:
                name = yield from self._string()
                self._start(name)
                self._write("".join(early))
                named = True
            elif key in self._argument_keys and not has_arguments:
                yield from arguments.json_value(scanner, self._bounds, self._write if named else early.append)
                has_arguments = True
            elif key in ("type", "id", *self._envelope.others):
                yield from arguments.json_value(scanner, self._bounds, ignore)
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
