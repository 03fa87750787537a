"""The grammar of a format's literals, and of raw text that only a literal ends."""

from collections.abc import Sequence
from typing import Any

from banyan.chat import schemas
from banyan.chat.formats import HOLE, ID_HOLE, NAME_HOLE, NUMBER_HOLE, TYPE_HOLE
from banyan.chat.markup import Markup
from banyan.grammar import lark
from banyan.grammar.keywords import Schema
from banyan.grammar.lark import Part, Terminal
from banyan.grammar.string_formats import STRING_FORMATS

_HOLES = {
    ID_HOLE: lark.pattern(r"[\w-]{1,64}"),
    NUMBER_HOLE: lark.pattern(r"\d{1,6}"),
    TYPE_HOLE: lark.pattern("(?:int|float|number|bool|null|None|list|array|dict|object)[A-Za-z]{0,4}"),
}


def spelled(literal: str, markup: Markup, name: str = "") -> list[Part]:
    """A literal, with each of its markers as that very token, and its holes filled."""
    parts: list[Part] = []
    for piece in markup.split(literal):
        if piece in markup.marker_ids:
            parts.append(lark.token(markup.marker_ids[piece]))
        else:
            for text in filter(None, HOLE.split(piece)):
                parts.append(name if text == NAME_HOLE else _HOLES.get(text, text))
    return parts


def listed_values(schema: Schema) -> list[Any] | None:
    """The only values that a plain schema allows, if it lists them."""
    if "const" not in schema and "enum" not in schema:
        return None
    choices = schema.get("enum", [schema.get("const")])
    kinds = schemas.own_types({"type": schema.get("type")})
    if "number" in kinds:
        kinds |= {"integer"}
    return [value for value in choices if schemas.type_of(value) in kinds and schema.get("const", value) == value]


def text_limits(schema: Schema) -> list[Terminal]:
    """What a string has to match, all of it, to fit a plain schema."""
    limits = []
    choices = listed_values(schema)
    if choices is not None:
        limits.append(lark.one_of(value for value in choices if isinstance(value, str)))
    if "minLength" in schema or "maxLength" in schema:
        limits.append(lark.pattern(f"(?s:.){lark.counts(schema.get('minLength', 0), schema.get('maxLength'))}"))
    if "pattern" in schema:
        limits.append(lark.pattern(_searching(schema["pattern"])))
    if "format" in schema:
        limits.append(lark.pattern(STRING_FORMATS[schema["format"]]))
    return limits


def closed_text(
    grammar: lark.Grammar, markup: Markup, schema: Schema, end: str, barred_starts: Sequence[str] = ()
) -> list[Part]:
    """A string that fits a plain schema, and then `end`, which it cannot hold. `barred_starts` are regexes."""
    limits = text_limits(schema) or [lark.ANY_TEXT]
    limits += [lark.unlike(f"{start}(?s:.*)") for start in barred_starts]
    tag = end.rstrip()
    if markup.spell(tag) != tag:  # text never holds a marker
        return [lark.intersection(limits), *spelled(end, markup)]
    without_tag = lark.unlike(f"(?s:.*){lark.escape(tag)}(?s:.*)")
    if "minLength" not in schema and "maxLength" not in schema:
        return [lark.intersection([*limits, without_tag]), end]
    # To count characters while looking for the tag takes llguidance more states than it allows. So the terminal
    # stops at the first tag, which leaves only a tag that comes before the string is long enough to be barred.
    if "pattern" in schema:
        limits.append(without_tag)
    closed = lark.joined([lark.intersection(limits), tag])
    least = int(schema.get("minLength", 0))
    if least:
        closed = lark.intersection([closed, lark.unlike(f"(?s:.){{0,{least - 1}}}{lark.escape(tag)}(?s:.*)")])
    return [grammar.shortest(closed), end.removeprefix(tag)]


def _searching(regex: str) -> str:
    """A schema's pattern may match anywhere in a string, except at an end that it anchors."""
    before = "" if "^" in regex.replace("[^", "").replace("\\^", "") else "(?s:.*)"
    after = "" if "$" in regex.replace("\\$", "") else "(?s:.*)"
    return f"{before}(?:{regex}){after}"
