"""Spells a format's literals for one tokenizer, so that a special token is matched by its id and not by its text.

Each such token, a marker, becomes one surrogate code point. Decoded text never holds surrogates, so no run of ordinary
tokens can pass for a marker.
"""

import re
from collections.abc import Iterable, Mapping

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷]+▷)")
_SINGLE = re.compile(r"([{}\ud800-\udfff\ue010-\ue014])")  # a brace, a marker or a hole
# Some tokenizers add runs of whitespace, digits or plain words, which are text.
_MARKER = re.compile(r"(?=.*\W)\S{3,}")
_FIRST_SURROGATE = 0xD800


def words(literal: str) -> list[str]:
    """The parts of a literal, between which a model may put any whitespace or none."""
    pieces = [piece for run in literal.split() for piece in _SINGLE.split(run)]
    return [word for piece in pieces for word in TAG.split(piece) if word]


class Stops:
    """Finds the first of some literals. A search of unfinished text also finds the start of one, at the text's end."""

    def __init__(self, spelled: Mapping[str, str]) -> None:
        self.literals = spelled
        whole = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True))) or "(?!)"
        prefixes = {spelling[:size] for spelling in spelled for size in range(1, len(spelling))}
        partial = "|".join(map(re.escape, sorted(prefixes))) or "(?!)"
        initials = re.escape("".join({spelling[0] for spelling in spelled}))
        guard = f"(?=[{initials}])" if initials else ""
        self.in_finished = re.compile(whole).search
        self.in_unfinished = re.compile(rf"{guard}(?:(?P<partial>{partial})\Z|{whole})").search


class Markup:
    """Shared by all parsers of the same formats. `tokens` are the tokenizer's added tokens, by their text."""

    def __init__(self, literals: Iterable[str], tokens: Mapping[str, int]) -> None:
        written = "\n".join(literals)
        found = [token for token in tokens if token in written and _MARKER.fullmatch(token)]
        markers = sorted(found, key=len)[::-1]  # the longest first, since one may hold another
        self.marker_ids = {marker: tokens[marker] for marker in markers}
        self._markers = re.compile("(" + ("|".join(map(re.escape, markers)) or "(?!)") + ")")
        self._codes = {marker: chr(_FIRST_SURROGATE + i) for i, marker in enumerate(markers)}
        self._tags = {ord(code): marker for marker, code in self._codes.items()}
        self._stops: dict[tuple[str, ...], Stops] = {}
        self._words: dict[str, list[str]] = {}

    def split(self, literal: str) -> list[str]:
        """The literal's markers, and the text between them."""
        return [piece for piece in self._markers.split(literal) if piece]

    def spell(self, literal: str) -> str:
        """The literal with each marker as its one character."""
        return self._markers.sub(lambda marker: self._codes[marker[0]], literal)

    def mark(self, text: str, markers: list[int]) -> str:
        """Spells the markers of an output, which begin at the offsets `markers`."""
        pieces = []
        done = 0
        for start in markers:
            if marker := self._markers.match(text, start):
                pieces += [text[done:start], self._codes[marker[0]]]
                done = marker.end()
        return "".join(pieces) + text[done:]

    def plain(self, spelled: str) -> str:
        """The inverse of `spell`."""
        return spelled.translate(self._tags) if self._tags and not spelled.isascii() else spelled

    def stops(self, literals: tuple[str, ...]) -> Stops:
        stops = self._stops.get(literals)
        if stops is None:
            stops = Stops({self.spell(literal): literal for literal in literals if literal})
            self._stops[literals] = stops
        return stops

    def words(self, literal: str) -> list[str]:
        spelled = self._words.get(literal)
        if spelled is None:
            spelled = words(self.spell(literal))
            self._words[literal] = spelled
        return spelled


NO_MARKUP = Markup((), {})
