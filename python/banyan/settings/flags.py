"""The flags, derived from the fields of settings/config.py: their parser, their checks and their reference table."""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from banyan.settings.config import Config, StartupError
from banyan.settings.peer_flags import OTHER_CHOICES, PEER_FLAGS, PeerFlag


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", text)
    return found is not None and 0 < int(found[2]) < 65536


Rule = tuple[Callable[[Any], object], str]
_RANKS: Rule = (lambda value: 1 <= value <= 1024, "from 1 to 1024")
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
    "swa_full_tokens_ratio": (lambda value: 0 < value <= 1, "greater than 0 and at most 1"),
    "max_mamba_cache_size": _POSITIVE,
    "speculative_num_steps": _POSITIVE,
    "speculative_eagle_topk": _POSITIVE,
    "speculative_num_draft_tokens": (lambda value: 2 <= value <= 64, "from 2 to 64"),
    "hicache_ratio": (lambda value: 0 < value <= 1e6, "greater than 0 and at most a million"),
    "hicache_size": (lambda value: 0 <= value <= 1e6, "from 0 to a million"),
    "disaggregation_bootstrap_port": (lambda value: 0 < value < 65536, "from 1 to 65535"),
    "disaggregation_timeout": (lambda value: 0 < value <= 86400, "greater than 0 and at most 86400"),
    "max_lora_rank": (lambda value: 1 <= value <= 1024, "from 1 to 1024"),
    "max_device_loras": (lambda value: 1 <= value <= 1024, "from 1 to 1024"),
    **dict.fromkeys(["tp_size", "pp_size", "dp_size", "ep_size", "attn_dp_size", "nnodes"], _RANKS),
    **dict.fromkeys(["node_rank", "base_gpu_id", "gpu_id_step"], (lambda value: value >= 0, "at least 0")),
    "pp_layer_partition": (re.compile(r" *[1-9][0-9]*( *, *[1-9][0-9]*)* *").fullmatch, "counts such as 42,38"),
    "dist_init_addr": (_is_address, "HOST:PORT, with a port from 1 to 65535"),
    "dist_timeout": (lambda value: 5 <= value <= 86400, "from 5 to 86400"),
    "stream_interval": _POSITIVE,
    "port": (lambda value: 0 <= value < 65536, "from 0 to 65535"),
    "max_body_bytes": _POSITIVE,
    "max_queued_requests": (lambda value: value >= 0, "at least 0"),
    "timeout_keep_alive": (lambda value: 1 <= value <= 86400, "from 1 to 86400"),
    "log_requests_level": (lambda value: 0 <= value <= 3, "from 0 to 3"),
    "shutdown_delay": (lambda value: value >= 0, "at least 0"),
    "shutdown_timeout": (lambda value: value >= 0, "at least 0"),
    "max_file_bytes": _POSITIVE,
    "media_fetch_timeout": _POSITIVE,
    "max_fetched_bytes": _POSITIVE,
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
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if scaled := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG])", text):
        unit = (1024 if scaled[2].isupper() else 1000) ** ("kmg".index(scaled[2].lower()) + 1)
        return round(float(scaled[1]) * unit)
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, and is {text!r}") from None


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
    kind = _value_type(field)
    if kind is bool:
        return {"action": "store_true"}
    if choices := _choices(field):
        return {"type": _choice(choices, OTHER_CHOICES.get(field.name, ())), "metavar": "|".join(choices)}
    if get_origin(kind) is list:
        return {"nargs": "+", "metavar": "TEXT"}
    if get_origin(kind) is dict:
        return {"type": _json_object, "metavar": "JSON"}
    return {"type": _count if kind is int else kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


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


def peer_flags() -> Iterator[tuple[list[str], PeerFlag]]:
    """Each with its spellings, less any that is one of Banyan's own."""
    own = {spelling for _, group in _groups() for field in fields(group) for spelling in _spellings(field)}
    for flag in PEER_FLAGS:
        if spellings := [f"--{name}" for name in flag.spellings.split() if f"--{name}" not in own]:
            yield spellings, flag


def build_config(values: Mapping[str, Any]) -> Config:
    """The settings for flat field names such as `page_size`. Names that are no setting are passed over."""
    for name, (holds, expectation) in _RULES.items():
        if values.get(name) is not None and not holds(values[name]):
            raise StartupError(f"--{name.replace('_', '-')} must be {expectation}, and is {values[name]}.")
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):  # the other processes get the settings as JSON
            raise StartupError(f"--{name.replace('_', '-')} must be a finite number, and is {value}.")
    if not values.get("model_path"):
        raise StartupError("There is no model to serve. Give --model-path a checkpoint folder or a hub id.")
    return Config(
        **{
            name: group(**{field.name: values[field.name] for field in fields(group) if field.name in values})
            for name, group in _groups()
        }
    )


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
        "- `--config FILE` reads flags from YAML, one to a line: `context-length: 4096`, `enforce-eager: true`. The",
        "  command line overrules the file.",
    ]
    for _, group in _groups():
        lines += ["", f"## {group.__doc__.rstrip('.')}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for field in fields(group):
            names = ", ".join(f"`{name}`" for name in _spellings(field))
            default = f"`{field.default}`" if _shows_default(field) else ""
            choices = ", ".join(f"`{choice}`" for choice in _choices(field))
            lines.append(f"| {names} | {default} | {field.metadata['help']}{choices and f' One of {choices}.'} |")
    return "\n".join(lines + _peer_reference())


def _peer_reference() -> list[str]:
    lines = []
    titles = {"translated": "are translated", "ignored": "are ignored, with a warning", "refused": "stop the start"}
    for outcome, title in titles.items():
        lines += ["", f"## Peers' flags that {title}", "", "| Flag | Passes silently with | Note |", "|---|---|---|"]
        for spellings, flag in peer_flags():
            if flag.outcome == outcome:
                names, values = (", ".join(f"`{word}`" for word in words) for words in (spellings, flag.values))
                lines.append(f"| {names} | {values} | {flag.reason} |")
    lines += ["", "These values are ignored with a warning too, and give the flag's default:", ""]
    return lines + [f"- `--{name.replace('_', '-')}`: {', '.join(others)}" for name, others in OTHER_CHOICES.items()]


if __name__ == "__main__":
    print(reference())
