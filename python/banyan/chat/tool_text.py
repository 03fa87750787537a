"""Tools, calls and results as plain text, for a chat template that has no place for them."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from banyan.chat.formats import CallFormat, Pairs

_EXAMPLE = ("function_name", {"parameter_name": "value"})


def describe_tools(functions: list[dict[str, Any]], calls: CallFormat, may_call: bool) -> str:
    tools = [{"type": "function", "function": _type_first(function)} for function in functions]
    listing = f"You can use these tools:\n<tools>{_spaced(msgspec.json.encode(tools))}</tools>\n\n"
    if not may_call:
        return listing + "Do not call a tool now. Answer in plain text."
    return (
        f"{listing}To call tools, reply in exactly this format, with nothing else:\n{write_calls(calls, [_EXAMPLE])}\n"
        "If no tool is needed, or once you have the results, answer the user in plain text."
    )


def _type_first(function: dict[str, Any]) -> dict[str, Any]:
    """A small model that sees a schema begin with "properties" wraps its arguments in that key."""
    if "parameters" not in function:
        return function
    return function | {"parameters": {"type": "object", **function["parameters"]}}


@lru_cache(maxsize=32)
def _spaced(compact: bytes) -> str:
    return msgspec.json.format(compact, indent=0).decode()


def write_result(name: str | None, text: str, repeats: bool = False) -> str:
    """A model that never saw results in training copies any tags around them, so there are none.

    Such a model may also make one call for ever. It gets advice once a call `repeats` the last, with the same result.
    """
    advice = "\n\nThat is the same result as before. Do not repeat the call." if repeats else ""
    return f"The call to {name or 'the tool'} returned:\n{text}{advice}"


def write_calls(calls: CallFormat, made: list[tuple[str, dict[str, Any]]]) -> str:
    """The calls, each a name and its arguments, as the model would write them."""
    texts = [_write_call(calls, name, arguments, number) for number, (name, arguments) in enumerate(made)]
    opener = ("" if calls.bare else calls.opener) + "[" * calls.bracketed
    closer = "]" * calls.bracketed + ("" if calls.bare else calls.closer)
    separator = calls.separator or ""
    return opener + (separator if calls.grouped else closer + separator + opener).join(texts) + closer


def _write_call(calls: CallFormat, name: str, arguments: dict[str, Any], number: int) -> str:
    if calls.envelope:
        return json.dumps({"name": name, calls.envelope: arguments}, ensure_ascii=False)
    body = _write_pairs(arguments, calls.pairs) if calls.pairs else json.dumps(arguments, ensure_ascii=False)
    suffix = f":{number}" if calls.ids == "numbered" else ""
    return f"{calls.call_start}{name}{suffix}{calls.name_end}{body}{calls.call_end}"


def _write_pairs(members: dict[str, Any], pairs: Pairs) -> str:
    return pairs.separator.join(
        f"{pairs.key_start}{key}{pairs.key_end}{write_value(value, pairs)}{pairs.value_end}"
        for key, value in members.items()
    )


def write_value(value: Any, pairs: Pairs) -> str:
    if isinstance(value, str) and pairs.values != "python":
        return f"{pairs.quote}{value}{pairs.quote}"
    if pairs.python_words and (value is None or isinstance(value, bool)):
        return str(value)
    if pairs.values == "quoted" and isinstance(value, dict):
        return "{" + _write_pairs(value, pairs) + "}"
    if pairs.values == "quoted" and isinstance(value, list):
        return "[" + ",".join(write_value(item, pairs) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
