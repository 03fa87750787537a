"""vLLM's way to write a JSON flag one key at a time: `--speculative-config.method mtp`."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from banyan.settings.config import StartupError
from banyan.settings.flags import read_count

# A final + makes the value a list of the texts between its commas.
_DOTTED = re.compile(r"(?P<flag>--?[a-zA-Z][\w-]*)\.(?P<keys>[\w.-]+)(?P<plus>\+?)(=(?P<value>.*))?", re.DOTALL)


def join_dotted(words: Sequence[str], respell: Callable[[str], str]) -> list[str]:
    """The words, with the parts of each JSON flag as one flag at the end. They are laid over its whole form, if any."""
    plain: list[str] = []
    parts: dict[str, list[Any]] = {}  # by flag
    remaining = iter(words)
    for word in remaining:
        dotted = _DOTTED.fullmatch(word)
        if dotted is None:
            plain.append(respell(word))
            continue
        text = dotted["value"] if dotted["value"] is not None else next(remaining, None)
        if text is None or text.startswith("--"):
            raise StartupError(f"{dotted['flag']}.{dotted['keys']} needs a value.")
        part = text.split(",") if dotted["plus"] else _value(text)
        for key in reversed(dotted["keys"].split(".")):
            part = {key: part}
        parts.setdefault(respell(dotted["flag"]), []).append(part)

    joined = []
    for flag, own_parts in parts.items():
        try:
            content = _merged(_take_whole(flag, plain), reduce(_merged, own_parts), extends_lists=False)
            joined.append(f"{flag}={json.dumps(content)}")
        except RecursionError:
            raise StartupError(f"{flag} is nested too deeply.") from None
    return [*plain, *joined]


def _value(text: str) -> Any:
    """JSON, or else a count such as 32k, or else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(argparse.ArgumentTypeError):
        return read_count(text)
    return text


def _take_whole(flag: str, words: list[str]) -> dict[str, Any]:
    """Removes the flag from `words`, and returns its object. As with any flag, the last one counts."""
    indexes = [index for index, word in enumerate(words) if word.partition("=")[0] == flag]
    if not indexes:
        return {}
    index = indexes[-1]
    _, equals, text = words.pop(index).partition("=")
    if not equals and index < len(words):
        text = words.pop(index)
    content = _value(text)
    if not isinstance(content, dict):
        raise StartupError(f"{flag} must be a JSON object.")
    return content


def _merged(earlier: Any, later: Any, extends_lists: bool = True) -> Any:
    """As in vLLM, objects merge key by key, and a list that is given in several parts grows."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merged(earlier.get(key), value, extends_lists) for key, value in later.items()}
    if extends_lists and isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    return later
