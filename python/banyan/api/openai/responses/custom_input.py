"""A custom tool's raw input, taken from the JSON arguments of its function as they stream."""

import json
import re

from banyan.api.openai.responses.tools import INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_MAX_OPENING = 256
# A character or an escape that is whole. An unknown escape stands for itself.
_UNIT = re.compile(
    r"""
    (?P<plain>[^"\\]+)
    |(?P<escape>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
        |\\["\\/bfnrt])
    |(?P<unfinished>\\(?:u[0-9a-fA-F]{0,3}|u[dD][89abAB][0-9a-fA-F]{2}(?:\\(?:u[0-9a-fA-F]{0,3})?)?)?\Z)
    |(?P<surrogate>\\u[0-9a-fA-F]{4})
    |(?P<unknown>\\)
    |(?P<end>")
    """,
    re.VERBOSE,
)


class InputReader:
    def __init__(self) -> None:
        self._held: list[str] = []
        self._held_size = 0
        self._is_open = False
        self._has_ended = False

    def feed(self, piece: str) -> str:
        """The input that this piece of the arguments completes."""
        if self._has_ended:
            return ""
        self._held.append(piece)
        if self._is_open:
            return self._decode("".join(self._held))
        if self._held_size > _MAX_OPENING:
            return ""
        self._held_size += len(piece)
        text = "".join(self._held)
        opening = _OPENING.match(text)
        if opening is None:
            return ""
        self._is_open = True
        return self._decode(text[opening.end() :])

    def finish(self) -> str:
        """The rest. A model with no grammar may give its one string another key, or write something else altogether."""
        if self._is_open:
            return ""
        text = "".join(self._held)
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return text
        if isinstance(arguments, dict):
            strings = [arguments[INPUT]] if INPUT in arguments else list(arguments.values())
            if len(strings) == 1 and isinstance(strings[0], str):
                return self._decode(json.dumps(strings[0])[1:])
        return text

    def _decode(self, text: str) -> str:
        self._held = []
        pieces = []
        for unit in _UNIT.finditer(text):
            match unit.lastgroup:
                case "plain" | "unknown":
                    pieces.append(unit[0])
                case "escape":
                    pieces.append(json.loads(f'"{unit[0]}"'))
                case "surrogate":
                    pieces.append("\ufffd")
                case "unfinished":
                    self._held = [unit[0]]
                case "end":
                    self._has_ended = True
                    break
        return "".join(pieces)
