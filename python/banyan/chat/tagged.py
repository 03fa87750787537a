"""Finds the keys and raw values of a call in a tagged format.

Nothing in such a value is escaped, so a file that an agent writes may hold the format's own tags. A tag counts as
markup only where what follows it confirms that. Where each tag has its own line, a value's end tag may be missing.
"""

from contextlib import suppress
from typing import Any

from banyan.chat import arguments
from banyan.chat.formats import CallFormat, Pairs, lead
from banyan.chat.scanner import NAME, CutOff, Malformed, Reading, Scanner, Sink, ignore
from banyan.chat.tagged_values import Members


class TaggedReader:
    """Reads the arguments of one call. `constrained` output has no mistakes, and no end tag within a value."""

    def __init__(self, scanner: Scanner, calls: CallFormat, pairs: Pairs, constrained: bool) -> None:
        self._scanner = scanner
        self._format = calls
        self._pairs = pairs
        self._constrained = constrained
        self._end = calls.arguments_end
        self._call_leads = tuple(filter(None, (lead(calls.opener), lead(calls.call_start))))
        self._end_tags: tuple[str, ...] = (pairs.value_end.rstrip(),)
        self._stops: tuple[str, ...] = self._end_tags
        if not constrained:
            self._end_tags += (pairs.value_end.strip(),)
            self._stops = (*self._end_tags, *self._call_leads[-1:])
            if pairs.value_end.startswith("\n"):
                self._stops += ("\n" + lead(pairs.key_start), "\n" + lead(self._end))

    def read(self, parameters: Any, sink: Sink) -> Reading[None]:
        """Reads up to the literal that follows the last argument, and leaves that unconsumed."""
        members = Members(self._pairs, parameters, sink)
        sink("{")
        try:
            while (yield from self._scanner.accept(self._pairs.key_start)):
                yield from self._key(members)
                if not (yield from self._value(members)):
                    break
                yield from self._scanner.accept(self._pairs.separator)
        except (CutOff, Malformed):
            members.release()
            raise
        members.close()
        if not (yield from self._scanner.lookahead(self._end)):
            raise Malformed
        sink("}")

    def _key(self, members: Members) -> Reading[None]:
        scanner = self._scanner
        pieces: list[str] = []
        yield from scanner.read_until((scanner.first_word(self._pairs.key_end), "\n", lead(self._end)), pieces.append)
        end, is_json = yield from self._key_end(0)
        if not end:
            raise Malformed
        scanner.take(end)
        members.begin("".join(pieces), is_json)

    def _key_end(self, at: int) -> Reading[tuple[int, bool]]:
        """The offset at which the value starts, or 0, and whether the format says that the value is JSON."""
        pairs = self._pairs
        for literal in filter(None, (pairs.key_end, pairs.json_key_end)):
            end = yield from self._scanner.lookahead(literal, at)
            if end:
                space = literal[len(literal.rstrip()) :]
                if (yield from self._scanner.is_exactly_at(space, end)):
                    end += len(space)
                return end, literal == pairs.json_key_end
        return 0, False

    def _value(self, members: Members) -> Reading[bool]:
        """Returns whether another argument follows."""
        scanner = self._scanner
        if self._constrained and not (members.may_be_text or self._pairs.python_containers):
            yield from arguments.json_value(scanner, (), members.add)
        if self._pairs.guard[0] and members.may_be_text:
            yield from self._guarded_text(members)
        quotes_a_call = False  # the value holds the start of a call, so the tags that follow may be that call's
        while True:
            found = yield from scanner.read_until(self._stops, members.add)
            if found in self._call_leads:
                quotes_a_call = True
                members.add(scanner.drop(found))
                continue
            has_end_tag = found in self._end_tags
            seen = scanner.drop(found if has_end_tag else "\n")
            key_at = yield from scanner.lookahead(self._pairs.separator + self._pairs.key_start)
            if key_at and (not members.may_be_text or (has_end_tag and not quotes_a_call)):
                return True
            if key_at:
                yield from self._offer_next_key(members, seen, key_at, has_end_tag)
            elif not (yield from scanner.lookahead(self._end)):
                members.add(seen)
            elif self._constrained or (yield from self._ends_call(members, seen, has_end_tag, quotes_a_call)):
                return False

    def _guarded_text(self, members: Members) -> Reading[None]:
        """Reads text between the two halves of the guard, if the first comes next."""
        scanner = self._scanner
        opener, closer = self._pairs.guard
        if not (yield from scanner.is_exactly_at(scanner.markup.spell(opener))):
            return
        scanner.drop(opener)
        while True:
            yield from scanner.read_until((closer,), members.add)
            seen = scanner.drop(closer)
            if (yield from scanner.lookahead(self._pairs.value_end)):
                return
            members.add(seen)

    def _offer_next_key(self, members: Members, seen: str, key_at: int, has_end_tag: bool) -> Reading[None]:
        """For a key's tag that may begin the next argument, or may be text of this one. Members decides later."""
        scanner = self._scanner
        key_end = yield from scanner.span(NAME, key_at)
        end, is_json = yield from self._key_end(key_end)
        if end:
            key = scanner.peek(key_at, key_end)
            members.maybe_begin(key, is_json, seen + scanner.take(end), has_end_tag)
        else:
            members.add(seen)

    def _ends_call(self, members: Members, seen: str, has_end_tag: bool, quotes_a_call: bool) -> Reading[bool]:
        """Whether the call's end, which comes next, is markup. If not, the value takes the text that showed that."""
        scanner = self._scanner
        end = yield from scanner.lookahead(self._end)
        is_confirmed = yield from self._group_goes_on(end)
        if has_end_tag and is_confirmed and not quotes_a_call:
            return True
        if not has_end_tag and not is_confirmed:
            members.add(seen)
            return False

        held: list[str] = []
        scanner.record = held
        scanner.take(end)
        value_goes_on = yield from self._reaches_end_tag()
        scanner.record = None
        if value_goes_on or (quotes_a_call and scanner.at_limit):
            members.add(seen + scanner.markup.plain("".join(held)))
            return False
        scanner.put_back("".join(held))
        if not has_end_tag:
            members.lacks_end_tag()
        return True

    def _group_goes_on(self, at: int) -> Reading[bool]:
        """Whether what stands at the offset may follow a call."""
        calls = self._format
        if not calls.call_end or not calls.closer:
            return True
        for literal in calls.closer, calls.call_start:
            if (yield from self._scanner.is_next(literal, at)):
                return True
        return False

    def _reaches_end_tag(self) -> Reading[bool]:
        """Consumes text up to a value's end tag, or else up to the next call or the end of the output."""
        scanner = self._scanner
        with suppress(CutOff):
            while True:
                found = yield from scanner.read_until(self._end_tags + self._call_leads, ignore)
                if found not in self._end_tags:
                    break
                at = yield from scanner.lookahead(found)
                for follower in self._pairs.key_start, self._end:
                    if (yield from scanner.lookahead(follower, at)):
                        return True
                scanner.drop(found)
        return False
