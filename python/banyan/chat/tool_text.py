"""Tools, calls and results as plain text, for a chat template that has no place for them."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from banyan.chat.formats import ID_HOLE, KEY_HOLE, NAME_HOLE, NUMBER_HOLE, TYPE_HOLE, CallFormat, Pairs
from banyan.chat.schemas import type_of

EXAMPLE_CALL = ("function_name", {"parameter_name": "value"})
_ADVICE = "\n\nThat is the same result as before. Do not repeat the call. Write your answer as a normal sentence."


def describe_tools(functions: list[dict[str, Any]], calls: CallFormat, may_call: bool) -> str:
    """Without the last sentence, SmolLM2-1.7B answers a result with the same call again."""
    tools = [{"type": "function", "function": _type_first(function)} for function in functions]
    listing = f"You can use these tools:\n<tools>{_spaced(msgspec.json.encode(tools))}</tools>\n\n"
    if not may_call:
        return listing + "Do not call a tool now. Answer in plain text."
    example = write_calls(calls, [EXAMPLE_CALL])
    return (
        f"{listing}To call tools, reply in exactly this format, with nothing else:\n{example}\n"
        "If no tool is needed, or once you have the results, answer in normal sentences. Do not repeat a call."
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
    advice = _ADVICE if repeats else ""
    return f"The call to {name or 'the tool'} returned:\n{text}{advice}"


def write_calls(calls: CallFormat, made: list[tuple[str, dict[str, Any]]]) -> str:
    """The calls, each a name and its arguments, as the model would write them."""
    opener = calls.header + ("" if calls.bare else calls.opener) + calls.brackets[0]
    closer = calls.brackets[1] + ("" if calls.bare else calls.closer)
    texts = []
    for number, (name, arguments) in enumerate(made):
        before = opener if number == 0 or not calls.grouped else ""
        after = closer if number == len(made) - 1 or not calls.grouped else ""
        suffix = f":{number}" if calls.ids == "numbered" else ""
        body = _write_pairs(arguments, calls.pairs) if calls.pairs else json.dumps(arguments, ensure_ascii=False)
        head = _filled(f"{before}{calls.call_start}{name}{suffix}{calls.name_end}", name, number)
        texts.append(head + body + _filled(calls.call_end + after, name, number))
    return (calls.separator or "").join(texts)


def _filled(literal: str, name: str, number: int) -> str:
    return literal.replace(NAME_HOLE, name).replace(NUMBER_HOLE, str(number)).replace(ID_HOLE, f"call{number:05}")


def _write_pairs(members: dict[str, Any], pairs: Pairs) -> str:
    written = []
    for key, value in members.items():
        is_json = pairs.json_key_end and (pairs.json_key_end == pairs.key_end or not isinstance(value, str))
        key_end = pairs.json_key_end.replace(TYPE_HOLE, type_of(value)) if is_json else pairs.key_end
        text = json.dumps(value, ensure_ascii=False) if is_json else write_value(value, pairs)
        written.append(f"{pairs.key_start}{key}{key_end}{text}{pairs.value_end.replace(KEY_HOLE, key)}")
    return pairs.separator.join(written)


def write_value(value: Any, pairs: Pairs) -> str:
    if isinstance(value, str) and (pairs.values != "python" or not pairs.escapes):
        return f"{pairs.quote}{value}{pairs.quote}"
    if pairs.values == "python" and (value is None or isinstance(value, bool)):
        return str(value)
    if pairs.item and isinstance(value, dict):
        return _write_pairs(value, pairs)
    if pairs.item and isinstance(value, list):
        return "".join(_write_pairs({pairs.item: item}, pairs) for item in value)
    if pairs.values == "quoted" and isinstance(value, dict):
        return "{" + _write_pairs(value, pairs) + "}"
    if pairs.values == "quoted" and isinstance(value, list):
        return "[" + ",".join(write_value(item, pairs) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
