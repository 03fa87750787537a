"""The modules that a quantization_config leaves unquantized. They matter only where there are no tensors to tell."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

from banyan.settings.config import StartupError

_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")


def exclusion_test(keys: dict[str, Any]) -> Callable[[str], bool]:
    """Whether a weight is excluded, by the model's name for it."""
    settings = keys.get("quantization_config") or {}
    entries = [str(entry) for name in _LISTS if isinstance(settings.get(name), list) for entry in settings[name]]
    entries = [entry.replace("language_model.", "") for entry in entries]  # the text model's names lack it
    patterns = [entry for entry in entries if entry.startswith("re:") or "*" in entry]
    modules = set(entries).difference(patterns)

    def is_excluded(weight_name: str) -> bool:
        module = weight_name.removesuffix(".weight")
        steps = module.split(".")
        runs = (".".join(steps[start:end]) for end in range(len(steps) + 1) for start in range(end))
        return not modules.isdisjoint(runs) or any(_matches(pattern, module) for pattern in patterns)

    return is_excluded


def _matches(pattern: str, module: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(module, pattern)
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise StartupError(
            f"config.json's quantization_config ignores {pattern!r}, which is no regex: {error}."
        ) from None
