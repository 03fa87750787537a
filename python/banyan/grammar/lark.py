"""Writes grammars in llguidance's Lark syntax.

llguidance's lexer is greedy and never goes back, so free text would run on into the literal that ends it. A sequence
therefore joins all neighbouring text and patterns into one terminal.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

_TRACKED_MEMBERS = 64  # the bits in the parameter of a rule


@dataclass(frozen=True)
class Terminal:
    """An expression that the lexer matches."""

    source: str


@dataclass(frozen=True)
class Nonterminal:
    """An expression that the parser matches."""

    source: str


Part = str | Terminal | Nonterminal  # a string is literal text
ANY_TEXT = Terminal("/(?s:.*)/")


def pattern(regex: str) -> Terminal:
    return Terminal(f"/{regex_to_lark(regex, 'dw')}/")


def escape(text: str) -> str:
    """A regex for exactly `text`."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(texts: Iterable[str]) -> Terminal:
    return Terminal("(" + " | ".join(map(literal, texts)) + ")")


def joined(parts: Iterable[str | Terminal]) -> Terminal:
    return Terminal("(" + " ".join(literal(part) if isinstance(part, str) else part.source for part in parts) + ")")


def intersection(terminals: Iterable[Terminal]) -> Terminal:
    return Terminal("(" + " & ".join(terminal.source for terminal in terminals) + ")")


def unlike(regex: str) -> Terminal:
    """All that does not match. It serves only in an intersection, since it holds bytes that are not text."""
    return Terminal(f"~{pattern(regex).source}")


def without(terminal: Terminal, texts: Sequence[str]) -> Terminal:
    return Terminal(f"({terminal.source} & ~{one_of(texts).source})") if texts else terminal


def text_without(regexes: Iterable[str]) -> Terminal:
    barred = "|".join(regexes)
    return intersection([ANY_TEXT, unlike(f"(?s:.*)(?:{barred})(?s:.*)")]) if barred else ANY_TEXT


def counts(least: int, most: int | None) -> str:
    """A quantifier, for a regex or a rule."""
    return f"{{{int(least)},{'' if most is None else int(most)}}}"


def token(token_id: int) -> Nonterminal:
    return Nonterminal(f"<[{token_id}]>")


def either(options: Iterable[Nonterminal]) -> Nonterminal:
    return Nonterminal("(" + " | ".join(option.source for option in options) + ")")


def optional(rule: Nonterminal) -> Nonterminal:
    return Nonterminal(f"({rule.source})?")


def repeated(rule: Nonterminal, least: int = 0, most: int | None = None) -> Nonterminal:
    return Nonterminal(f"({rule.source}){counts(least, most)}")


class Grammar:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._declared = 0

    def sequence(self, parts: Iterable[Part]) -> Nonterminal:
        items: list[str] = []
        run: list[str] = []  # of neighbouring text and patterns, which become one terminal
        for part in (*parts, Nonterminal("")):  # the empty one ends the last run
            if isinstance(part, Nonterminal):
                if run:
                    items.append(self._name("T", " ".join(run)))
                items.append(part.source)
                run = []
            elif part:
                run.append(literal(part) if isinstance(part, str) else part.source)
        return Nonterminal(self._name("r", " ".join(items).strip() or '""'))

    def json(self, schema: dict[str, Any]) -> Nonterminal:
        text = msgspec.json.encode(schema).decode()  # json.dumps would hold the GIL ten times as long
        return Nonterminal(self._name("r", f"%json {text}"))

    def shortest(self, terminal: Terminal) -> Nonterminal:
        """Ends as soon as it matches."""
        name = self._names.get("lazy" + terminal.source)
        if name is None:
            name = f"lazy{len(self._names)}"
            self._names["lazy" + terminal.source] = name
            self._lines.append(f"{name}[lazy]: {self._name('T', terminal.source)}")
        return Nonterminal(name)

    def any_order(
        self, required: list[Nonterminal], optional: list[Nonterminal], repeatable: list[Nonterminal], separator: Part
    ) -> Nonterminal:
        """Members with separators between them. A rule's parameter has a bit for each member that has been written.

        Beyond that many bits, optional members may repeat, and the first required ones keep their order.
        """
        if len(required) > _TRACKED_MEMBERS:
            rest = self.any_order(required[-_TRACKED_MEMBERS:], optional, repeatable, separator)
            ordered = [part for member in required[:-_TRACKED_MEMBERS] for part in (member, separator)]
            return self.sequence([*ordered, rest])
        members = required + optional
        if not members and repeatable:
            member = either(repeatable)
            return Nonterminal(f"({member.source} {repeated(self.sequence([separator, member])).source})?")
        if len(members) < 2 and not repeatable:
            only = self.sequence(members)
            return only if required or not optional else Nonterminal(f"({only.source})?")
        tracked = members[:_TRACKED_MEMBERS]
        untracked = members[_TRACKED_MEMBERS:] + repeatable
        next_member = self.declare().source
        after_member = self.declare().source
        options = [
            f"{member.source} {after_member}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)
        ]
        if untracked:
            options.append(f"{self.sequence([either(untracked)]).source} {after_member}::_")
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        self._lines.append(f"{next_member}::_ : " + "\n | ".join(options))
        going_on = f"{self.sequence([separator]).source} {next_member}::_{may_go_on}"
        self._lines.append(f'{after_member}::_ : ""{may_end}\n | {going_on}')
        first = self.sequence([Nonterminal(f"{next_member}::0x0")])
        return first if required else Nonterminal(f"({first.source})?")

    def declare(self) -> Nonterminal:
        """A rule that can be used before `define` gives its body."""
        self._declared += 1
        return Nonterminal(f"d{self._declared}")

    def define(self, rule: Nonterminal, body: Nonterminal) -> None:
        self._lines.append(f"{rule.source}: {body.source}")

    def source(self, start: Nonterminal) -> str:
        return "\n".join([f"start: {start.source}", *self._lines])

    def _name(self, kind: str, body: str) -> str:
        """Defines the body once, and returns its name. `kind` is "T" for a terminal, or "r" for a rule."""
        name = self._names.get(kind + body)
        if name is None:
            name = f"{kind}{len(self._names)}"
            self._names[kind + body] = name
            self._lines.append(f"{name}: {body}")
        return name
