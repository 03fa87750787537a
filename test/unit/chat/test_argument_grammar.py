"""A grammar allows every valid answer, and one that was accepted never fails."""

import json
import random

import jsonschema
import numpy as np
import pytest

from banyan.chat.conversation import OutputFormat, Tool
from banyan.grammar.matcher import GrammarMatcher
from banyan.protocol.messages import Constraint, Finish, RequestError
from chat.support import ask, backend, calls_of, encode, matcher, model, parse, vocabulary
from chat.written import closing_reasoning, written

# One template for each way to write a call.
NOTATIONS = """
    qwen2_5 llama3_1 mistral_medium_3_5 deepseekv3_v5 gptoss inkling qwen3_8 qwen3_coder_v2 nemotron_3_super glm4moe
    glm4_7 deepseekv4_1_flash muse_glimmer gemma4 gemma4_v10 lfm2_2_5 lfm2_2_5_v3 olmo3_instruct
""".split()  # noqa: SIM905
KEYS = ["zone", "alpha", "Max-Age", "type", "a_b", "a", "x.y", "é"]
TEXTS = ["Low tide", "12Gi", "a\nb", "[WIP] x", "<b> & </function>", 'say "hi"', "C:\\new", "雪", " x "]
FORMATS = {"date": "2024-02-29", "uri": "https://example.org/a?b#c", "ipv6": "fe80::1", "duration": "PT5M", "path": "/"}


def draw(rng, depth=0):
    """A schema, and a value that fits it."""
    kind = rng.choice(["string", "string", "number", "word", "union"] + ["array", "object", "map"] * (depth < 2))
    if kind == "string":
        name = rng.choice(list(FORMATS))
        return rng.choice(
            [
                ({"type": "string"}, rng.choice([*TEXTS, "", "007"])),
                ({"type": "string", "minLength": 1, "maxLength": rng.choice([20, 255, 2**53])}, rng.choice(TEXTS)),
                ({"type": "string", "pattern": "^[a-z]+-\\d+$", "maxLength": 64}, "tide-42"),
                ({"type": "string", "format": name}, FORMATS[name]),
            ]
        )
    if kind == "number":
        return rng.choice(
            [
                ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, rng.choice([0, -(2**62), 2**63 - 1])),
                ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1e300),
                ({"type": "number", "exclusiveMinimum": 0, "maximum": 3.4e38}, 2.5),
                ({"type": "integer", "format": "int32"}, -7),
            ]
        )
    if kind == "word":
        choices = rng.sample(["on", "<think>", "a b", 3, True, None], 3)
        return rng.choice([({"type": "boolean"}, rng.random() < 0.5), ({"enum": choices}, choices[0])])
    if kind == "union":
        inner, value = draw(rng, 2)
        return rng.choice(
            [
                ({"type": ["string", "integer"]}, rng.choice(["12Gi", 12])),
                ({"anyOf": [inner, {"type": "null"}]}, rng.choice([value, None])),
                ({"anyOf": [{"type": "string"}, {"type": "array", "items": inner}]}, rng.choice(["[WIP] x", [value]])),
                ({"allOf": [inner], "description": "Wrapped."}, value),
                ({}, rng.choice([1.5, "free", [1, {"a": None}]])),
            ]
        )
    if kind == "object":
        return draw_object(rng, depth + 1)
    inner, value = draw(rng, depth + 1)
    if kind == "array":
        return {"type": "array", "items": inner, "uniqueItems": False, "maxItems": 9}, [value] * rng.randrange(3)
    schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": inner}
    return schema, dict.fromkeys(rng.sample(KEYS, rng.randrange(3)), value)


def draw_object(rng, depth=0):
    drawn = {key: draw(rng, depth) for key in rng.sample(KEYS, rng.randint(0, 4))}
    required = [key for key in drawn if rng.random() < 0.5]
    given = [key for key in drawn if key in required or rng.random() < 0.7]
    schema = {"type": "object", "properties": {key: inner for key, (inner, _) in drawn.items()}, "required": required}
    return schema, {key: drawn[key][1] for key in rng.sample(given, len(given))}


def follows(constraint, text, markers=True):
    """Whether the scheduler's masks let a model write the text, and then stop."""
    eos = backend(markers).token_to_id("</s>")
    state = GrammarMatcher(Constraint(), frozenset([eos]), matcher(constraint, markers), vocabulary(markers))
    pending = text.encode()
    while True:
        mask = np.frombuffer(state.grammar.compute_bitmask(), np.uint32).copy()
        outcome = state.complete_mask(mask)
        if isinstance(outcome, Finish):
            assert outcome.reason == "stop", outcome.message
            return not pending
        if not pending:
            return bool(mask[eos >> 5] >> (eos & 31) & 1)
        candidates = outcome[:1] or [*encode(pending.decode(errors="ignore")[:40], markers)[:1], BYTES[pending[:1]]]
        allowed = [token for token in candidates if mask[token >> 5] >> (token & 31) & 1]
        spellings = [(token, vocabulary(markers).decode_bytes([token]).lstrip(b"\xff")) for token in allowed]
        token, spelling = next(((t, s) for t, s in spellings if pending.startswith(s)), (None, b""))
        if token is None:
            return False
        pending = pending[len(spelling) :]
        if finish := state.advance(token):
            assert finish.reason == "stop", finish.message
            return not pending


BYTES = {vocabulary().decode_bytes([token]): token for token in range(256)}


def check_call(template, schema, arguments, markers=True):
    tools = [Tool("act", None, schema, strict=True)]
    prompt = model(template, "auto", markers).prepare(ask(tools=tools, tool_choice="required"))
    calls = [{"name": "act", "arguments": arguments}]
    text = written(template, [Tool("act", None, {"properties": {}})], calls)
    closer = closing_reasoning(prompt)
    assert follows(prompt.constraint, text if prompt.constraint.reasoning_end else closer + text, markers), (
        schema,
        text,
    )
    assert calls_of(parse(prompt, closer + text, markers)) == calls, (schema, text)


def check_drawn_calls(template, count, markers):
    for seed in range(count):
        schema, arguments = draw_object(random.Random(f"{template} {seed}"))
        jsonschema.validate(arguments, schema)
        check_call(template, schema, arguments, markers)


@pytest.mark.parametrize("template", NOTATIONS)
def test_grammar_allows_valid_arguments_as_the_template_writes_them(template):
    check_drawn_calls(template, 12, markers=True)


@pytest.mark.slow
@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("template", NOTATIONS)
def test_grammar_allows_many_more_valid_arguments(template, markers):
    check_drawn_calls(template, 60, markers)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_8", "gemma4"])
def test_hundreds_of_properties_come_in_any_order(template):
    properties = {f"k{i}": {"type": "string", "maxLength": 255 + i} for i in range(500)}
    check_call(template, {"properties": properties, "required": ["k300"]}, {"k499": "a", "k300": "b", "k2": "c"})
    numbers = {f"k{i:03}": {"type": "integer"} for i in range(100)}
    check_call(template, {"properties": numbers, "required": list(numbers)}, dict.fromkeys(numbers, 1))


@pytest.mark.parametrize(
    ("title", "allowed"),
    [("abc", True), ("a<b>c", True), ("", False), ("ab", False), ("abcdef", False), ("a\n</parameter>\nb", False)],
)
def test_length_of_a_raw_string_is_enforced(title, allowed):
    tools = [Tool("act", None, {"properties": {"title": {"type": "string", "minLength": 3, "maxLength": 5}}}, True)]
    constraint = model("qwen3_coder").prepare(ask(tools=tools, tool_choice="required")).constraint
    assert (
        follows(constraint, written("qwen3_coder", tools, [{"name": "act", "arguments": {"title": title}}])) == allowed
    )


@pytest.mark.parametrize(("body", "allowed"), [("b:1,a:2", True), ("b:1", False), ("a:1,a:2", False), ("a:1,", False)])
def test_required_arguments_are_all_there_and_none_comes_twice(body, allowed):
    schema = {"properties": dict.fromkeys("ab", {"type": "integer"}), "required": ["a"]}
    constraint = model("gemma4").prepare(ask(tools=[Tool("act", None, schema, True)])).constraint
    assert follows(constraint, f"<|tool_call>call:act{{{body}}}<tool_call|>") == allowed


def constrain(*arguments, **fields):
    return Constraint(model("smollm2").constrain(OutputFormat(*arguments, **fields)).build())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("regex", "<think>[a-z]+</think>"), "<think>hm</think>"),
        (("regex", "a[<]think>.*"), "a<think> b"),
        (("choice", ["<think>", "<think>er"]), "<think>"),
        (("choice", ["[ARGS]</s>"]), "[ARGS]</s>"),
        (("json_schema", {"const": {"tag": "<tool_call>"}}), '{"tag": "<tool_call>"}'),
    ],
)
def test_forced_text_may_spell_an_added_token(arguments, text):
    assert follows(constrain(*arguments), text)


@pytest.mark.parametrize(
    "loose",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "not": {"const": []}, "contains": {"type": "integer"}},
        {"oneOf": [{"type": "array"}, {"type": "array", "maxItems": 3}]},
        {"type": ["array", "string"], "pattern": "^(?!a)"},
    ],
)
def test_schema_that_is_not_strict_keeps_what_can_be_enforced(loose):
    properties = {"loose": loose, "n": {"type": "integer", "maximum": 5}}
    schema = {"type": "object", "properties": properties, "required": ["loose", "n"]}
    with pytest.raises(RequestError, match="cannot be enforced"):
        constrain("json_schema", schema)
    answer = constrain("json_schema", schema, strict=False)
    call = model("gemma4").prepare(ask(tools=[Tool("act", None, schema)], tool_choice="required")).constraint
    for n, allowed in (5, True), (6, False):
        assert follows(answer, json.dumps({"loose": [1], "n": n})) == allowed
        assert follows(call, f"<|tool_call>call:act{{loose:[1],n:{n}}}<tool_call|>") == allowed
