"""The flags, derived from the fields of settings/config.py: their parser, their checks and their reference table."""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from banyan.settings.config import Config, StartupError
from banyan.settings.peer_flags import OTHER_CHOICES, PEER_FLAGS, PeerFlag

T = TypeVar("T")
SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _spellings(field: Field[Any]) -> list[str]:
    return ["--" + field.name.replace("_", "-"), *field.metadata["aliases"]]


def _value_type(field: Field[Any]) -> Any:
    if isinstance(field.type, UnionType) or NoneType in get_args(field.type):
        return next(member for member in get_args(field.type) if member is not NoneType)
    return field.type


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # refuses NaN and lone surrogates
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def read_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if scaled := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG])", text):
        return round(float(scaled[1]) * _UNITS[scaled[2]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, and is {text!r}") from None


def _or_none(read: Callable[[str], Any], words: tuple[str, ...]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in words else read(text)


def _choice(choices: tuple[str, ...], others: tuple[str, ...]) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices + others:
            if choice.lower() == text.lower():
                return choice
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, and is {text!r}")

    return read


def _choices(field: Field[Any]) -> tuple[str, ...]:
    kind = _value_type(field)
    return get_args(kind) if get_origin(kind) is Literal else ()


def _parsing(field: Field[Any]) -> dict[str, Any]:
    """The arguments that tell argparse how to read this field's value."""
    kind = _value_type(field)
    if kind is bool:
        return {"action": "store_true"}
    if choices := _choices(field):
        return {"type": _choice(choices, OTHER_CHOICES.get(field.name, ())), "metavar": "|".join(choices)}
    if get_origin(kind) is list:
        return {"nargs": "+", "metavar": "TEXT"}
    if get_origin(kind) is dict:
        return {"type": _json_object, "metavar": "JSON"}
    read = read_count if kind is int else kind
    if unset_by := field.metadata["unset_by"]:
        read = _or_none(read, unset_by)
    return {"type": read, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


def _shows_default(field: Field[Any]) -> bool:
    return field.default is not False and field.default not in (None, "")


def add_section(parser: argparse.ArgumentParser, section: Any) -> Iterator[argparse.Action]:
    """Adds a flag for each field of a dataclass, under the heading of its docstring."""
    group = parser.add_argument_group(section.__doc__.rstrip("."))
    for field in fields(section):
        text = field.metadata["help"] + (f" Default: {field.default}." if _shows_default(field) else "")
        yield group.add_argument(
            *_spellings(field), default=field.default, help=text.replace("%", "%%"), **_parsing(field)
        )


def peer_flags() -> Iterator[tuple[list[str], PeerFlag]]:
    """Each of the peers' flags with its spellings, less any spelling that is one of Banyan's own."""
    own = {spelling for group in SECTIONS.values() for field in fields(group) for spelling in _spellings(field)}
    for flag in PEER_FLAGS:
        spellings = [f"--{name}" for name in flag.spellings.split() if f"--{name}" not in own]
        if spellings:
            yield spellings, flag


def _check_range(field: Field[Any], value: Any) -> None:
    name = _spellings(field)[0]
    valid = field.metadata["valid"]
    if valid and value is not None and not valid.contains(value):
        raise StartupError(f"{name} must be {valid.wording}, and is {value}.")
    if isinstance(value, float) and not math.isfinite(value):  # the other processes get the settings as JSON
        raise StartupError(f"{name} must be a finite number, and is {value}.")


def build_section(section: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass of flags, with each value held to its field's range. Other names in `values` are passed over."""
    given = [field for field in fields(cast(Any, section)) if field.name in values]
    for field in given:
        _check_range(field, values[field.name])
    return section(**{field.name: values[field.name] for field in given})


def build_config(values: Mapping[str, Any]) -> Config:
    """The settings for flat field names such as `page_size`."""
    config = Config(**{name: build_section(section, values) for name, section in SECTIONS.items()})
    if not config.model.model_path:
        raise StartupError("There is no model to serve. Give --model-path a checkpoint folder or a hub id.")
    return config


def reference() -> str:
    """The text of docs/flags.md."""
    lines = [
        "# Flags",
        "",
        "`python -m server`, `banyan serve`, `banyan run-batch` and `banyan.Engine` take these flags. The names are",
        "SGLang's, and most other spellings are vLLM's. "
        "`python -m banyan.settings.flags > docs/flags.md` writes this page.",
        "",
        "- The first word may be the model, as in `banyan serve HuggingFaceTB/SmolLM2-135M-Instruct`.",
        "- A flag may have underscores, and may be cut to any start that is unique.",
        "- A count may have a suffix: `32k` is 32,000 and `32K` is 32,768.",
        "- A JSON flag may be given key by key, as in `--speculative-config.method mtp`.",
        "- `--config FILE` reads flags from YAML, one to a line: `context-length: 4096`, `enforce-eager: true`. The",
        "  command line overrules the file.",
    ]
    for group in SECTIONS.values():
        lines += ["", f"## {group.__doc__.rstrip('.')}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for field in fields(group):
            default = f"`{field.default}`" if _shows_default(field) else ""
            meaning = field.metadata["help"]
            if choices := _choices(field):
                meaning += f" One of {_code_list(choices)}."
            lines.append(f"| {_code_list(_spellings(field))} | {default} | {meaning} |")
    return "\n".join(lines + _peer_reference())


def _code_list(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _peer_reference() -> list[str]:
    lines = []
    titles = {"translated": "are translated", "ignored": "are ignored, with a warning", "refused": "stop the start"}
    for outcome, title in titles.items():
        lines += ["", f"## Peers' flags that {title}", "", "| Flag | Passes silently with | Note |", "|---|---|---|"]
        for spellings, flag in peer_flags():
            if flag.outcome == outcome:
                lines.append(f"| {_code_list(spellings)} | {_code_list(flag.values)} | {flag.reason} |")
    lines += ["", "These values are ignored with a warning too, and give the flag's default:", ""]
    return lines + [f"- `--{name.replace('_', '-')}`: {', '.join(others)}" for name, others in OTHER_CHOICES.items()]


if __name__ == "__main__":
    print(reference())
