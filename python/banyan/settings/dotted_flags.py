"""vLLM's way to write a JSON flag one key at a time: `--speculative-config.method mtp`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from banyan.settings.config import StartupError

# A final + makes the value a list of the texts between its commas.
_DOTTED = re.compile(r"(?P<flag>--?[a-zA-Z][\w-]*)\.(?P<keys>[\w.-]+)(?P<plus>\+?)(=(?P<value>.*))?", re.DOTALL)


def join_dotted(words: Sequence[str], respell: Callable[[str], str]) -> list[str]:
    """The words, with the parts of each JSON flag as one flag at the end. They are laid over its whole form, if any."""
    plain: list[str] = []
    parts: list[tuple[str, list[str], Any]] = []
    remaining = iter(words)
    for word in remaining:
        dotted = _DOTTED.fullmatch(word)
        if dotted is None:
            plain.append(respell(word))
            continue
        text = dotted["value"] if dotted["value"] is not None else next(remaining, None)
        if text is None or text.startswith("--"):
            raise StartupError(f"{dotted['flag']}.{dotted['keys']} needs a value.")
        value = text.split(",") if dotted["plus"] else _json_or_text(text)
        parts.append((respell(dotted["flag"]), dotted["keys"].split("."), value))

    objects = {flag: _take_whole(flag, plain) for flag in dict.fromkeys(flag for flag, _, _ in parts)}
    for flag, keys, value in parts:
        _put(objects[flag], keys, value)
    return [*plain, *(f"{flag}={json.dumps(content)}" for flag, content in objects.items())]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _take_whole(flag: str, words: list[str]) -> dict[str, Any]:
    """Removes the flag from `words`, and returns its object."""
    index = next((index for index, word in enumerate(words) if word.partition("=")[0] == flag), None)
    if index is None:
        return {}
    _, equals, text = words.pop(index).partition("=")
    if not equals and index < len(words):
        text = words.pop(index)
    content = _json_or_text(text)
    if not isinstance(content, dict):
        raise StartupError(f"{flag} must be a JSON object.")
    return content


def _put(content: dict[str, Any], keys: list[str], value: Any) -> None:
    *outer, last = keys
    for key in outer:
        if not isinstance(content.get(key), dict):
            content[key] = {}
        content = content[key]
    content[last] = value
