"""Writes grammars in llguidance's Lark syntax.

llguidance's lexer is greedy and never goes back, so free text would run on into the literal that ends it. A sequence
therefore joins all neighbouring text and patterns into one terminal.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Terminal:
    """An expression that the lexer matches."""

    source: str


@dataclass(frozen=True)
class Rule:
    """An expression that the parser matches."""

    source: str


Part = str | Terminal | Rule  # a string is literal text


def pattern(regex: str) -> Terminal:
    return Terminal(f"/{regex_to_lark(regex, 'dw')}/")


def escape(text: str) -> str:
    """A regex for exactly `text`."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(texts: Iterable[str]) -> Terminal:
    return Terminal("(" + " | ".join(map(literal, texts)) + ")")


def text_without(regexes: Iterable[str], text: str = ANY_TEXT) -> Terminal:
    barred = "|".join(regexes)
    return Terminal(f"({text} & ~{pattern(f'(?s:.*)(?:{barred})(?s:.*)').source})" if barred else text)


def token(token_id: int) -> Rule:
    return Rule(f"<[{token_id}]>")


def either(options: Iterable[Rule]) -> Rule:
    return Rule("(" + " | ".join(option.source for option in options) + ")")


def optional(rule: Rule) -> Rule:
    return Rule(f"({rule.source})?")


def repeated(rule: Rule) -> Rule:
    return Rule(f"({rule.source})*")


class Grammar:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._declared = 0

    def sequence(self, parts: Iterable[Part]) -> Rule:
        items: list[str] = []
        run: list[str] = []
        for part in (*parts, Rule("")):
            if isinstance(part, Rule):
                items += [self._name("T", " ".join(run)), part.source] if run else [part.source]
                run = []
            elif part:
                run.append(literal(part) if isinstance(part, str) else part.source)
        return Rule(self._name("r", " ".join(items).strip() or '""'))

    def json(self, schema: dict[str, Any]) -> Rule:
        return Rule(self._name("r", f"%json {json.dumps(schema, ensure_ascii=False)}"))

    def declare(self) -> Rule:
        """A rule that can be used before `define` gives its body."""
        self._declared += 1
        return Rule(f"d{self._declared}")

    def define(self, rule: Rule, body: Rule) -> None:
        self._lines.append(f"{rule.source}: {body.source}")

    def source(self, start: Rule) -> str:
        return "\n".join([f"start: {start.source}", *self._lines])

    def _name(self, kind: str, body: str) -> str:
        if (name := self._names.get(kind + body)) is None:
            name = self._names[kind + body] = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return name
