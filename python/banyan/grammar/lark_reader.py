"""Reads a grammar in Lark's syntax, as OpenAI's custom tools give it. Only its language is kept."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from banyan.grammar.compiler import GrammarError
from banyan.grammar.lark import escape

_TOKEN = re.compile(
    r"""
    (?P<space>[ \t]+|(?://|\#)[^\n]*)
    |(?P<newline>\n)
    |(?P<string>"(?:[^"\\\n]|\\.)*"i?)
    |(?P<regex>/(?:[^/\\\n]|\\.)+/[imsux]*)
    |(?P<count>\{\s*+\d*\s*(?:,\s*+\d*\s*)?\}|~\s*\d+(?:\s*\.\.\s*\d+)?)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<mark>%\w+|->|\.\.|\.-?\d+|[:|()\[\]?*+!,.])
    """,
    re.VERBOSE | re.ASCII,
)
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
# The terminals of `%import common`.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Alternatives:
    options: list[list["Node"]]
    count: str = ""  # a regex's quantifier


Node = str | Name | Alternatives  # a string is a regex


class _Lexeme(NamedTuple):
    kind: str  # the name of its group in _TOKEN
    text: str


_END_OF_LINE = _Lexeme("newline", "\n")


class LarkReader:
    def __init__(self, source: str) -> None:
        self.rules: dict[str, Alternatives] = {}
        self.ignored: list[Node] = []
        self._tokens = _tokenize(source)[::-1]  # the next one is last
        self._named = {"start"}
        while self._tokens:
            if not self._accept("\n"):
                self._statement()
        if missing := sorted(self._named - self.rules.keys()):
            raise GrammarError(f"it does not define {missing[0][:80]!r}.")

    def _peek(self) -> _Lexeme:
        return self._tokens[-1] if self._tokens else _END_OF_LINE

    def _accept(self, *texts: str) -> str:
        return self._tokens.pop().text if self._tokens and self._peek().text in texts else ""

    def _expect(self, kind: str, text: str | None = None) -> str:
        found_kind, found = self._peek()
        if found_kind != kind or text not in (None, found):
            raise GrammarError(f"it has {found[:80]!r} where {repr(text) if text else 'a ' + kind} belongs.")
        return self._tokens.pop().text

    def _statement(self) -> None:
        if self._accept("%import"):
            self._import()
        elif self._accept("%ignore"):
            self.ignored.append(self._options())
        else:
            self._accept("?", "!")  # these shape a parse tree, as a priority does, and not the language
            name = self._expect("name")
            if re.fullmatch(r"\.-?\d+", self._peek().text):
                self._tokens.pop()
            self._expect("mark", ":")
            self._define(name, self._options())
        self._expect("newline")

    def _define(self, name: str, body: Alternatives) -> None:
        if self.rules.setdefault(name, body) != body:
            raise GrammarError(f"it defines {name[:80]!r} twice.")

    def _import(self) -> None:
        self._expect("name", "common")
        is_list = self._accept("(")
        if not is_list:
            self._expect("mark", ".")
        while True:
            name = self._expect("name")
            if name not in _COMMON:
                raise GrammarError(f"`common` has no terminal {name[:80]!r}.")
            alias = self._expect("name") if self._accept("->") else name
            self._define(alias, Alternatives([[_COMMON[name]]]))
            if not self._accept(","):
                break
        if is_list:
            self._expect("mark", ")")

    def _options(self) -> Alternatives:
        options = [self._sequence()]
        while self._accept("|"):
            options.append(self._sequence())
        return Alternatives(options)

    def _sequence(self) -> list[Node]:
        nodes = []
        while self._peek().text not in ("\n", "|", ")", "]", "->"):
            node = self._atom()
            count = self._count()
            nodes.append(Alternatives([[node]], count) if count else node)
        if self._accept("->"):
            self._expect("name")
        return nodes

    def _count(self) -> str:
        """The quantifier that comes next, in a regex's syntax, or ""."""
        if self._peek().kind == "count":
            return _quantifier(self._tokens.pop().text)
        return self._accept("?", "*", "+")

    def _atom(self) -> Node:
        if opener := self._accept("(", "["):
            group = self._options()
            self._expect("mark", ")" if opener == "(" else "]")
            return group if opener == "(" else Alternatives(group.options, "?")
        kind, text = self._peek()
        if kind == "regex":
            pattern, _, flags = self._tokens.pop().text[1:].rpartition("/")
            return f"(?{flags}:{pattern})" if flags else pattern
        if kind == "string":
            literal = _literal(self._tokens.pop().text)
            if self._accept(".."):
                return f"[{literal}-{_literal(self._expect('string'))}]"
            return f"(?i:{literal})" if text.endswith("i") else literal
        name = self._expect("name")
        self._named.add(name)
        return Name(name)


def _tokenize(source: str) -> list[_Lexeme]:
    """A line that starts with | goes on from the one before."""
    tokens: list[_Lexeme] = []
    position = 0
    while position < len(source):
        match = _TOKEN.match(source, position)
        if match is None:
            raise GrammarError(f"it is not valid Lark at {source[position : position + 30]!r}.")
        position = match.end()
        while match[0] == "|" and tokens and tokens[-1].kind == "newline":
            tokens.pop()
        if match.lastgroup != "space":
            tokens.append(_Lexeme(match.lastgroup or "", match[0]))
    return [*tokens, _END_OF_LINE]


def _literal(token: str) -> str:
    as_json = re.sub(r"\\x(\w\w)|\\.", lambda match: f"\\u00{match[1]}" if match[1] else match[0], token.rstrip("i"))
    try:
        return escape(json.loads(as_json, strict=False))
    except ValueError:
        raise GrammarError(f"the string {token[:80]} has an unknown escape.") from None


def _quantifier(token: str) -> str:
    """For {2}, {2,}, {,5}, ~2 or ~2..5."""
    bounds = re.sub(r"[{}~\s]", "", token).replace("..", ",")
    return "{0" + bounds + "}" if bounds.startswith(",") else "{" + bounds + "}"
