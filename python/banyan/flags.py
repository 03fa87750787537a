"""The flags, derived from the fields of config.py: their parser, their checks and their reference table."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from banyan.config import Config, StartupError

Rule = tuple[Callable[[Any], bool], str]
_POSITIVE: Rule = (lambda value: value > 0, "greater than 0")
_RULES: dict[str, Rule] = {
    "context_length": (lambda value: value > 1, "at least 2"),
    "chunked_prefill_size": (lambda value: value > 0 or value == -1, "greater than 0, or -1"),
    "max_running_requests": _POSITIVE,
    "watchdog_timeout": _POSITIVE,
    "decode_log_interval": _POSITIVE,
    "mem_fraction_static": (lambda value: 0 < value <= 1, "greater than 0 and at most 1"),
    "max_total_tokens": _POSITIVE,
    "page_size": (lambda value: value > 0 and value.bit_count() == 1, "a power of two"),
    "cuda_graph_max_bs": _POSITIVE,
    "stream_interval": _POSITIVE,
    "port": (lambda value: 0 <= value < 65536, "from 0 to 65535"),
    "max_body_bytes": _POSITIVE,
    "max_queued_requests": (lambda value: value >= 0, "at least 0"),
    "timeout_keep_alive": _POSITIVE,
    "log_requests_level": (lambda value: 0 <= value <= 3, "from 0 to 3"),
    "shutdown_delay": (lambda value: value >= 0, "at least 0"),
    "shutdown_timeout": (lambda value: value >= 0, "at least 0"),
    "max_file_bytes": _POSITIVE,
    "response_ttl": (lambda value: value >= 0, "at least 0"),
    "batch_lease_seconds": (lambda value: 1 <= value <= 3600, "from 1 to 3600"),
}


def _groups() -> Iterator[tuple[str, Any]]:
    return ((group.name, group.type) for group in fields(Config))


def _spellings(field: Field[Any]) -> list[str]:
    return ["--" + field.name.replace("_", "-"), *field.metadata["aliases"]]


def _value_type(field: Field[Any]) -> Any:
    if isinstance(field.type, UnionType) or NoneType in get_args(field.type):
        return next(member for member in get_args(field.type) if member is not NoneType)
    return field.type


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _parsing(field: Field[Any]) -> dict[str, Any]:
    kind = _value_type(field)
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is dict:
        return {"type": _json_object, "metavar": "JSON"}
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


def _shows_default(field: Field[Any]) -> bool:
    return field.default is not False and field.default not in (None, "")


def add_flags(parser: argparse.ArgumentParser) -> None:
    for _, group in _groups():
        section = parser.add_argument_group(group.__doc__.rstrip("."))
        for field in fields(group):
            text = field.metadata["help"] + (f" Default: {field.default}." if _shows_default(field) else "")
            section.add_argument(
                *_spellings(field), default=field.default, help=text.replace("%", "%%"), **_parsing(field)
            )


def build_config(values: Mapping[str, Any]) -> Config:
    """The settings for flat field names such as `page_size`. Names that are no setting are passed over."""
    for name, (holds, expectation) in _RULES.items():
        if values.get(name) is not None and not holds(values[name]):
            raise StartupError(f"--{name.replace('_', '-')} must be {expectation}, and is {values[name]}.")
    if not values.get("model_path"):
        raise StartupError("There is no model to serve. Give --model-path a checkpoint folder or a hub id.")
    return Config(
        **{
            name: group(**{field.name: values[field.name] for field in fields(group) if field.name in values})
            for name, group in _groups()
        }
    )


def config_from_settings(settings: Mapping[str, Any], **defaults: Any) -> Config:
    """The settings for keyword arguments, which are flags with underscores."""
    parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False, add_help=False)
    add_flags(parser)
    parser.set_defaults(**defaults)
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    try:
        values, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise StartupError(str(error)) from None
    if unknown:
        raise StartupError(f"There is no flag {unknown[0]}.")
    return build_config(vars(values))


def reference() -> str:
    """The text of docs/flags.md."""
    lines = [
        "# Flags",
        "",
        "`python -m server` and `banyan serve` take these flags. The names are SGLang's, and most other spellings are",
        "vLLM's. `python -m banyan.flags > docs/flags.md` writes this page from `banyan/config.py`.",
    ]
    for _, group in _groups():
        lines += ["", f"## {group.__doc__.rstrip('.')}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for field in fields(group):
            names = ", ".join(f"`{name}`" for name in _spellings(field))
            default = f"`{field.default}`" if _shows_default(field) else ""
            choices = ", ".join(f"`{choice}`" for choice in _parsing(field).get("choices", ()))
            lines.append(f"| {names} | {default} | {field.metadata['help']}{choices and f' One of {choices}.'} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
