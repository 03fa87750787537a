"""Derives a CallFormat from the text that a template writes for trial calls.

The trial's names, keys and values are landmarks, and the text between them is the format's markup. What two such
stretches share tells apart the markup that belongs to a value, to a call and to a group of calls.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from banyan.chat.formats import (
    ID_HOLE,
    KEY_HOLE,
    NAME_HOLE,
    NUMBER_HOLE,
    TYPE_HOLE,
    CallFormat,
    Envelope,
    Frame,
    Pairs,
    lead,
)
from banyan.chat.learning.differences import is_tag, segments, shared_end, shared_start, units
from banyan.chat.learning.trials import TOOL
from banyan.chat.template import Json

TrialCall = tuple[str, Json]  # a name and its arguments
CallWriter = Callable[[list[TrialCall]], str]

OTHER_TOOL = "other_tool"
TRIAL_ID = re.compile(r"trialid\d\d")
# In alphabetical order, since a template may sort them.
FIRST_KEY = "trial_key_a"
SECOND_KEY = "trial_key_b"
_FIRST = "trial_value_a"
_SECOND = "trial_value_b"
_STRINGS = {FIRST_KEY: _FIRST, SECOND_KEY: _SECOND}
_NUMBER = 7331
_SPECIAL = "<\n&"
_COUNTER = re.compile(r"(?<![^\W_])\d(?![^\W_])(?![^<>\s]*>)")  # a digit on its own, outside a tag
_JSON_KEY = re.compile(r'"(\w+)"\s*:')


def derive_format(write: CallWriter, frame: Frame, parallel: bool) -> CallFormat:
    """LookupError if the text fits no CallFormat. The result is a guess until it has read trial calls back."""
    calls = [(TOOL, _STRINGS)]
    if parallel:
        calls.append((OTHER_TOOL, _STRINGS))
    text = _with_names_first(write(calls))
    text = TRIAL_ID.sub(ID_HOLE, text)
    text = _COUNTER.sub(NUMBER_HOLE, text)
    leading_space = text[:1].isspace() and not frame.start
    header, text = _split_header(text if frame.start else text.lstrip(), frame)
    landmarks = [landmark for name, _ in calls for landmark in (name, FIRST_KEY, _FIRST, SECOND_KEY, _SECOND)]
    stretches = [_with_holes(stretch) for stretch in segments(text, *landmarks)]
    head, before_key, key_end, between_pairs = stretches[:4]
    tail = stretches[-1]

    pairs, name_end, last_value_end = _notation(write, _ArgumentMarkup(before_key, key_end, between_pairs, tail))
    tail = tail.removeprefix(last_value_end)
    between_calls = stretches[5].removeprefix(last_value_end) if parallel else None
    calls_format = CallFormat(
        "", name_end=name_end, pairs=pairs, header=header, leading_space=leading_space, frame=frame
    )
    calls_format = _with_groups(calls_format, head, between_calls, tail)
    if name_end.startswith(":" + NUMBER_HOLE):
        calls_format = replace(calls_format, name_end=name_end[2:], ids="numbered")
    elif any(ID_HOLE in literal for literal in calls_format.literals):
        calls_format = replace(calls_format, ids="mistral")  # short, like those that such a model writes
    return _with_envelope(calls_format)


def _with_holes(markup: str) -> str:
    """For end tags that repeat a name or a key."""
    markup = markup.replace(TOOL, NAME_HOLE).replace(OTHER_TOOL, NAME_HOLE)
    return markup.replace(FIRST_KEY, KEY_HOLE).replace(SECOND_KEY, KEY_HOLE)


def _with_names_first(text: str) -> str:
    """A template that sorts an envelope's keys puts the arguments before the name."""
    decoder = json.JSONDecoder()
    for brace in reversed([match.start() for match in re.finditer(r'\{\s*"\w+"\s*:\s*\{', text)]):
        try:
            envelope, end = decoder.raw_decode(text, brace)
        except ValueError:
            continue
        members = sorted(envelope.items(), key=lambda member: member[1] == _STRINGS)
        if next(iter(envelope.values())) == _STRINGS and any(value in (TOOL, OTHER_TOOL) for _, value in members):
            text = text[:brace] + json.dumps(dict(members)) + text[end:]
    return text


def _split_header(text: str, frame: Frame) -> tuple[str, str]:
    """A message that is a call may start with its recipient, or as an answer does. Returns that, and the calls."""
    if frame.answer and text.startswith(frame.answer):
        return frame.answer, text.removeprefix(frame.answer)
    head = segments(text, FIRST_KEY)[0]
    if not frame.start or head.count(TOOL) < 2:
        return "", text
    before, between, *_ = head.split(TOOL)
    after = units(frame.answer)[-1] if between.startswith(units(frame.answer)[-1]) else ""
    for name in TOOL, OTHER_TOOL:
        text = text.replace(before + name + after, "", 1)
    return before + NAME_HOLE + after, text


class _Notation(NamedTuple):
    pairs: Pairs | None  # None for JSON
    name_end: str
    last_value_end: str  # the markup that closes the last value


class _ArgumentMarkup(NamedTuple):
    """What a template wrote around the two string arguments of a trial call."""

    before_key: str  # from the name to the first key
    key_end: str  # from the first key to its value
    between: str  # from the first value to the second key
    tail: str  # after the last value


ValueWriter = Callable[[Any], str]  # what a template writes from the first key to the second, for a first value


def _notation(write: CallWriter, markup: _ArgumentMarkup) -> _Notation:
    """How arguments are written: as JSON, as literals with bare keys, or between tags."""

    def written(value: Any) -> str:
        text = write([(TOOL, {FIRST_KEY: value, SECOND_KEY: _SECOND})])
        return segments(text, FIRST_KEY, SECOND_KEY)[1]

    if as_json := _json_notation(markup):
        return as_json
    number_key_end = segments(written(_NUMBER), str(_NUMBER))[0]
    return _literal_notation(written, markup) or _tagged_notation(written, markup, number_key_end)


def _json_notation(markup: _ArgumentMarkup) -> _Notation | None:
    opening = re.search(r'\{\s*"\Z', markup.before_key)
    closing = re.match(r'"\s*\}', markup.tail)
    if opening and closing and re.fullmatch(r'"\s*:\s*"', markup.key_end):
        return _Notation(None, markup.before_key[: opening.start()], closing[0])
    return None


def _last_unit(text: str) -> str:
    return units(text)[-1] if text else ""


def _literal_notation(written: ValueWriter, markup: _ArgumentMarkup) -> _Notation | None:
    """Python's keyword arguments, or Gemma's, whose quote is a tag."""
    before_key, key_end, between, tail = markup
    quote = _last_unit(key_end)
    is_quoted = (quote in ("'", '"') or is_tag(quote)) and between.startswith(quote) and tail.startswith(quote)
    separator = between.removeprefix(quote)
    ends_with_bracket = tail.removeprefix(quote).lstrip()[:1] in (")", "}")
    if not (is_quoted and separator.strip() == "," and ends_with_bracket):
        return None
    key_end = key_end.removesuffix(quote)
    if is_tag(quote):
        pairs = Pairs("quoted", key_end, separator=separator, quote=quote)
    else:
        pairs = Pairs("python", key_end, separator=separator, quote=quote, escapes="\\\\" in written("\\"))
    return _Notation(pairs, before_key, quote)


def _tagged_notation(written: ValueWriter, markup: _ArgumentMarkup, number_key_end: str) -> _Notation:
    """Raw values between tags. `number_key_end` is what follows a key whose value is a number."""
    before_key, key_end, between, tail = markup
    json_key_end = ""
    if key_end == number_key_end + '"':  # strings are JSON too
        between = between.removeprefix(_last_unit(key_end))
        key_end = json_key_end = number_key_end
    elif key_end != number_key_end:  # the tag names the value's type
        list_key_end = segments(written([]), "[]")[0]
        json_key_end = _with_type_hole(number_key_end, list_key_end)
    closing_quote = '"' if json_key_end == key_end else ""
    key_start = shared_end(before_key, between).lstrip()
    after_value = between.removesuffix(key_start)
    value_end = shared_start(after_value, tail.removeprefix(closing_quote))
    if not (key_start and key_end.strip() and value_end.strip()):
        raise LookupError("A value has no tags around it.")
    pairs = Pairs(
        "tagged",
        key_start=key_start,
        key_end=key_end,
        value_end=value_end,
        separator=after_value.removeprefix(value_end),
        json_key_end=json_key_end,
        python_containers="['" in written([_FIRST]),
    )
    before, found, after = written(_SPECIAL).partition(_SPECIAL)
    guard = (before.removeprefix(key_end), after.partition(lead(value_end))[0])
    if found and all(guard) and not json_key_end:
        pairs = replace(pairs, guard=guard)
    if KEY_HOLE in value_end:
        item = re.match(rf"{re.escape(key_end)}\s*{re.escape(key_start)}(\w+)", written([_FIRST]))
        pairs = replace(pairs, values="elements", item=item[1] if item else "")
    return _Notation(pairs, before_key.removesuffix(key_start), closing_quote + value_end)


def _with_type_hole(for_number: str, for_list: str) -> str:
    """The literal with a hole for the word in which its two forms differ."""
    pieces = zip(re.split(r"(\w+)", for_number), re.split(r"(\w+)", for_list))
    return "".join(one if one == other else TYPE_HOLE for one, other in pieces)


def _with_groups(calls: CallFormat, head: str, between: str | None, tail: str) -> CallFormat:
    """`head` precedes the first name, `between` follows the first arguments, and `tail` follows the last."""
    call_start = head if between is None else shared_end(head, between)
    call_end = tail if between is None else shared_start(tail, between.removesuffix(call_start))
    opener = head.removesuffix(call_start)
    closer = tail.removeprefix(call_end)
    grouped = bool(opener.strip())
    if grouped:
        opener += call_start[: len(call_start) - len(call_start.lstrip())]
        call_start = call_start.lstrip()
    else:
        opener, call_start = _split_opener(head)
        call_end, closer = _split_closer(call_end.rstrip())
    closer = call_end[len(call_end.rstrip()) :] + closer.rstrip()
    call_end = call_end.rstrip()

    separator = None
    if between is not None:
        before = call_end if grouped else call_end + closer
        after = call_start if grouped else opener + call_start
        separator = between.removeprefix(before).removesuffix(after)
    brackets = ("", "")
    opening = re.search(r"\[\s*\Z", opener)
    closing = re.match(r"\s*\]", closer)
    if opening and closing:
        brackets = (opening[0], closing[0])
        opener = opener.removesuffix(opening[0])
        closer = closer.removeprefix(closing[0])
    return replace(
        calls,
        opener=opener,
        closer=closer,
        call_start=call_start,
        call_end=call_end,
        separator=separator,
        grouped=grouped,
        brackets=brackets,
        bare=not opener.strip(),
    )


def _split_opener(head: str) -> tuple[str, str]:
    """For a call that is a group of its own: the opener runs up to a JSON object, or else is the first tag."""
    if "{" in head:
        return head[: head.index("{")], head[head.index("{") :]
    first, *others = units(head) or [""]
    if not is_tag(first):
        return head, ""
    call_start = "".join(others).lstrip()
    return head.removesuffix(call_start), call_start


def _split_closer(tail: str) -> tuple[str, str]:
    """For a call that is a group of its own: the closer follows a closing brace, or else is the last tag."""
    if braces := re.match(r"\s*[})](?:\s*\})*", tail):
        return braces[0], tail[braces.end() :]
    *others, last = units(tail) or [""]
    if not is_tag(last):
        return tail, ""
    call_end = "".join(others).rstrip()
    return call_end, tail.removeprefix(call_end)


def _with_envelope(calls: CallFormat) -> CallFormat:
    """Notes the keys of the envelope, if each call is one JSON object that holds its name and arguments."""
    whole = calls.call_start + calls.name_end + calls.call_end
    before = _JSON_KEY.findall(calls.call_start)
    after = _JSON_KEY.findall(calls.name_end)
    is_one_object = calls.call_start.startswith("{") and whole.count("{") == 1
    if calls.pairs or not (is_one_object and before and after):
        return calls
    others = (*before[:-1], *after[:-1], *_JSON_KEY.findall(calls.call_end))
    return replace(calls, envelope=Envelope(before[-1], after[-1], others))
