"""The formats of random weights that stand in for a checkpoint's, as they do in `banyan check`.

There are no tensors to tell how a module is quantized, so the lists in the quantization_config do.
"""

import fnmatch
import re
from collections.abc import Collection
from typing import Any

import torch

from banyan.settings.config import StartupError
from banyan.weights.files import Stored
from banyan.weights.names import WeightMap, translate
from banyan.weights.quant.encoded import EVERY_LINEAR, FormatByInputs, Scheme

_EXCLUSIONS = "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules"
_TEXT_MODEL = re.compile(r"language_model\\?\.")  # our names lack it


class StandIns:
    def __init__(self, scheme: Scheme, keys: dict[str, Any], rules: WeightMap) -> None:
        settings = keys.get("quantization_config") or {}
        lists = [settings[name] for name in _EXCLUSIONS if isinstance(settings.get(name), list)]
        self._excluded = _Modules([str(entry) for entries in lists for entry in entries], rules)
        self._targets = [(_Modules(target.modules, rules), target.weight_format) for target in scheme.targets()]

    def find(self, piece: str, whole: str | None) -> FormatByInputs | None:
        """For a weight, which a checkpoint may know by its own name or by that of its fused tensor."""
        names = [piece, whole] if whole else [piece]
        if any(name in self._excluded for name in names):
            return None
        for modules, weight_format in self._targets:
            if any(name in modules for name in names):
                return weight_format
        return None


class _Modules:
    """A config's list of modules: names, globs, and regexes after `re:`. A module stands for all that lies under it."""

    def __init__(self, entries: Collection[str], rules: WeightMap) -> None:
        self._has_all = EVERY_LINEAR in entries
        self._regexes = [_compile(entry) for entry in entries if entry.startswith("re:")]
        plain = [entry for entry in entries if not entry.startswith("re:")]
        spellings = {_TEXT_MODEL.sub("", entry) for entry in plain} | _renamed(plain, rules)
        self._globs = [entry for entry in spellings if "*" in entry]
        self._names = spellings.difference(self._globs)

    def __contains__(self, weight_name: str) -> bool:
        module = weight_name.removesuffix(".weight")
        steps = module.split(".")
        runs = (".".join(steps[start:end]) for end in range(len(steps) + 1) for start in range(end))
        return (
            self._has_all
            or not self._names.isdisjoint(runs)
            or any(fnmatch.fnmatchcase(module, glob) for glob in self._globs)
            or any(regex.match(module) for regex in self._regexes)
        )


def _renamed(modules: list[str], rules: WeightMap) -> set[str]:
    """Our names for a checkpoint's modules."""
    weights = dict.fromkeys([f"{module}.weight" for module in modules], Stored.of(torch.empty(0)))
    return {name.removesuffix(".weight") for name in translate(weights, rules)}


def _compile(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(_TEXT_MODEL.sub("", entry.removeprefix("re:")))
    except re.error as error:
        raise StartupError(f"config.json's quantization_config lists {entry!r}, which is no regex: {error}.") from None
