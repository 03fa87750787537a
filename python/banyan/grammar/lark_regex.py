"""Turns a Lark grammar into one regex, so that it can be the `pattern` of a string.

A custom tool's input is a string inside a call. Some formats escape it as JSON, and others end it with a tag that a
greedy terminal would swallow. A pattern is enforced in all of them, and a grammar of its own would be in none.

A rule that names itself at its start or its end becomes a loop, which is exact. Any other recursion is unrolled as deep
as MAX_REGEX_CHARACTERS allows. So every match is in the grammar, and only deeply nested texts are barred.
"""

from collections import Counter

from banyan.grammar.compiler import MAX_SOURCE_CHARACTERS, GrammarError
from banyan.grammar.lark_reader import Alternatives, LarkReader, Name, Node

MAX_REGEX_CHARACTERS = 100_000
MAX_DEPTH = 24  # times that a rule may be open at once
_MAX_NESTING = 200  # of groups, which llguidance limits
_MAX_STEPS = 200_000  # over all depths, which bounds the time
_CHARACTERS_PER_STEP = 2000  # copying so many takes about as long as visiting one node


def lark_to_regex(source: str) -> str:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarError(f"it has over {MAX_SOURCE_CHARACTERS:,} characters.")
    try:
        reader = LarkReader(source.removeprefix("\ufeff").replace("\r\n", "\n"))
    except RecursionError:
        raise GrammarError("it is nested too deeply.") from None
    rules = {name: _with_loops(name, body) for name, body in reader.rules.items()}
    writer = _Writer(rules, reader.ignored)
    best = None
    for depth in range(1, MAX_DEPTH + 1):
        try:
            best = writer.whole(depth)
        except (_TooLarge, RecursionError):
            if best is None:
                raise GrammarError("it is too large, or nested too deeply. Simplify it.") from None
            break
        if not writer.was_cut:
            break
    if best is None:
        raise GrammarError("it allows no text.")
    return best


def _with_loops(name: str, body: Alternatives) -> Alternatives:
    """`a: base | prefix a | a suffix | a infix a` is `operand (infix operand)*`, of `prefix* base suffix*`."""
    itself = Name(name)
    bases = []
    prefixes = []
    suffixes = []
    infixes = []
    for option in body.options:
        starts = option[:1] == [itself]
        ends = option[-1:] == [itself]
        if starts and ends:
            if len(option) > 1:  # `a: a` adds nothing
                infixes.append(option[1:-1])
        elif starts:
            suffixes.append(option[1:])
        elif ends:
            prefixes.append(option[:-1])
        else:
            bases.append(option)
    if len(bases) == len(body.options):
        return body
    operand: list[Node] = [Alternatives(prefixes, "*"), Alternatives(bases), Alternatives(suffixes, "*")]
    return Alternatives([[*operand, Alternatives([[Alternatives(infixes), *operand]], "*")]])


class _TooLarge(Exception):
    pass


class _Writer:
    """Its methods give a regex, or None for what allows no text at this depth."""

    def __init__(self, rules: dict[str, Alternatives], ignored: list[Node]) -> None:
        self.was_cut = False  # whether a greater depth would allow more
        self._rules = rules
        self._depth = 0
        self._open: Counter[str] = Counter()
        self._steps = 0
        self._nesting = 0
        self._ignored = Alternatives([[node] for node in ignored], "*")

    def whole(self, depth: int) -> str | None:
        self._depth = depth
        self.was_cut = False
        gap = self._node(self._ignored, "") or ""
        regex = self._node(Name("start"), gap)
        return None if regex is None else gap + regex

    def _node(self, node: Node, gap: str) -> str | None:
        """`gap` is the ignored text, which may follow each terminal of a rule."""
        if isinstance(node, str):
            return (f"(?:{node})" if "|" in node or "(?" in node else node) + gap
        if isinstance(node, Alternatives):
            return self._group(node, gap)
        if self._open[node.name] == self._depth:
            self.was_cut = True
            return None
        is_terminal = node.name.removeprefix("_")[:1].isupper()
        self._open[node.name] += 1
        regex = self._group(self._rules[node.name], "" if is_terminal else gap)
        self._open[node.name] -= 1
        return regex + gap if is_terminal and regex is not None else regex

    def _group(self, group: Alternatives, gap: str) -> str | None:
        # A group, its options, their sequences and its count each cost a level.
        levels = 4 if group.count or len(group.options) > 1 else 0
        self._nesting += levels
        if self._nesting > _MAX_NESTING:
            raise _TooLarge
        written = (self._sequence(option, gap) for option in group.options)
        options = []
        size = 0
        for option in written:
            if option is not None:
                options.append(option)
                size = _checked(size + len(option))
        self._nesting -= levels
        if not options:
            may_be_absent = group.count in ("?", "*") or group.count.startswith(("{0,", "{0}"))
            return "" if may_be_absent else None
        return f"(?:{'|'.join(options)}){group.count}" if levels else options[0]

    def _sequence(self, nodes: list[Node], gap: str) -> str | None:
        self._spend(1)
        regex = ""
        for node in nodes:
            piece = self._node(node, gap)
            self._spend(1 + len(piece or "") // _CHARACTERS_PER_STEP)
            if piece is None:
                return None
            regex += piece
            _checked(len(regex))
        return regex

    def _spend(self, steps: int) -> None:
        """Work counts even if it adds nothing to the regex, as with an empty string or an option that is then cut."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooLarge


def _checked(size: int) -> int:
    if size > MAX_REGEX_CHARACTERS:
        raise _TooLarge
    return size
