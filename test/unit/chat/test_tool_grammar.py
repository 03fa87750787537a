import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from banyan.chat.conversation import OutputFormat, Tool
from banyan.protocol.messages import Constraint, RequestError
from chat.support import (
    FORMATS,
    NO_THINKING,
    SAMPLES,
    TOOLS,
    allows,
    ask,
    backend,
    calls_of,
    encode,
    matcher,
    model,
    prepare,
    run,
    summary,
    units,
)

TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
RICH = {
    "$defs": {"tree": TREE | {"additionalProperties": False}, "unit": {"enum": ["c", "cm", "7", "true"]}},
    "type": "object",
    "properties": {
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "mixed": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 10}]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
        "short": {"type": "string", "minLength": 2, "maxLength": 4},
        "day": {"type": "string", "format": "date"},
        "flag": {"type": "boolean", "const": True},
        "pair": {"type": "array", "items": {"type": "number", "maximum": 0}, "minItems": 2, "maxItems": 3},
        "tree": {"$ref": "#/$defs/tree"},
        "anything": {},
    },
    "required": ["unit", "short"],
}
MAP = {"type": "object", "additionalProperties": {"type": "integer"}}
STRICT = [replace(t, strict=True) for t in [*TOOLS, Tool("add.more", None, RICH), Tool("count", None, MAP)]]
SCHEMAS = {tool.name: tool.parameters for tool in STRICT}
TEMPTING = [
    '"',
    "}",
    "]",
    ")",
    ",",
    "null",
    "None",
    "\n",
    "\\",
    '{"name": "note", "parameters": ',
    "[note(",
    "[add.more(",
]
TEMPTING += ['{"name":"add","arguments":{}}', "</think>", "<think>", "<|end|>", "<|channel>thought\n", "<channel|>"]


def sample(prompt, markers, rng):
    """A walk through the grammar that often tries markup, as a marker or spelled out. None if it grows too long."""
    state, token_ids = matcher(prompt.constraint, markers), []
    literals = [*prompt.new_parser.args[0].calls.format.literals, *TEMPTING]
    while len(token_ids) < 500:
        if state.is_stopped() or (state.is_accepting() and rng.random() < 0.1):
            assert not state.is_error(), state.get_error()
            return token_ids
        tried = encode(rng.choice(literals), markers and rng.random() < 0.9)
        step = tried[: state.validate_tokens(tried)] if rng.random() < 0.85 else []
        if not step:
            allowed = np.frombuffer(state.compute_logit_bias(), np.uint8).nonzero()[0]
            step = [int(rng.choice(allowed))]
        state.consume_tokens(step)
        token_ids += [token for token in step if token != backend(markers).token_to_id("</s>")]
    return None


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_grammar_allows_parses_to_valid_calls(name, markers):
    rng, seen = random.Random(name), 0
    for fields, names, least, most in [
        ({"tool_choice": "required"}, SCHEMAS, 1, 999),
        ({"tool_choice": "required", "allowed_tools": ["add.more"], "parallel_tool_calls": False}, ["add.more"], 1, 1),
        ({"parallel_tool_calls": False}, SCHEMAS, 0, 1),
    ]:
        prompt = prepare(name, markers, tools=STRICT, **fields)
        for token_ids in filter(None, (sample(prompt, markers, rng) for _ in range(14))):
            output = units(prompt, token_ids, markers)
            blocks, text = summary(run(prompt, output)), "".join(piece for piece, _ in output)
            calls = calls_of(blocks)
            assert least <= len(calls) <= most, text
            assert len(calls) == sum(isinstance(block, tuple) and len(block) == 3 for block in blocks), text
            assert not (least and any(isinstance(block, str) for block in blocks)), text
            for call in calls:
                assert call["name"] in names, text
                jsonschema.validate(call["arguments"], SCHEMAS[call["name"]], format_checker=jsonschema.FormatChecker())
            seen += len(calls)
    assert seen >= 10


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_grammars_allow_what_the_models_write(choice, markers):
    for sample in SAMPLES["samples"]:
        output, template = sample["output"].removesuffix("<|call|>"), sample["template"]
        template = "deepseekv3_v3" if template == "deepseekv3" else template
        prompt = model(template, "auto", markers).prepare(ask(tools=STRICT, tool_choice=choice))
        output = output.removeprefix("</think>") if prompt.constraint.reasoning_end else output
        assert allows(prompt.constraint, output, markers), sample


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen25", '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'),
        ("smollm2", '<tool_call>[{"name": "ping", "arguments": {}}]</tool_call>'),
        ("llama3", '{"name": "ping", "parameters": {}}'),
        ("pythonic", "[ping()]"),
    ],
)
def test_tool_choice_decides_between_prose_and_calls(name, call):
    def verdicts(**fields):
        constraint = prepare(name, **fields).constraint
        return [allows(constraint, text) for text in ("Hello {x} [y].", call, "Well.\n" + call)]

    assert prepare(name).constraint is None
    assert verdicts(tool_choice="none") == [True, False, False]
    assert verdicts(tool_choice="required") == [False, True, False]
    assert verdicts(parallel_tool_calls=False) == [True, True, True]
    assert verdicts(allowed_tools=["add"])[:2] == [True, False]


@pytest.mark.parametrize(("pattern", "expected"), [("b", "yyyn"), ("^b", "nyyn"), ("b$", "nnyn"), ("^(b|x)$", "nnyy")])
def test_pattern_of_a_raw_string_matches_anywhere_unless_anchored(pattern, expected):
    tool = Tool("f", None, {"properties": {"v": {"type": "string", "pattern": pattern}}}, strict=True)
    constraint = prepare("glm47", tools=[tool], tool_choice="required").constraint
    call = "<tool_call>f<arg_key>v</arg_key><arg_value>{}</arg_value></tool_call>"
    assert "".join("ny"[allows(constraint, call.format(text))] for text in ["abc", "bc", "b", "x"]) == expected


def test_reply_with_tools_and_a_format_is_a_call_or_an_answer():
    constraint = prepare("qwen25", output_format=OutputFormat("json_object")).constraint
    texts = ['{"a": 1}', '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>', "Hello"]
    assert [allows(constraint, text) for text in texts] == [True, True, False]


@pytest.mark.parametrize("name", ["qwen25", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "value",
    [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "a(?=b)"}, {"$ref": "#/no"}, {"enum": 3}, 7],
)
def test_unenforceable_schema_is_refused_only_for_a_strict_tool(name, value):
    tool = Tool("odd", None, {"type": "object", "properties": {"v": value}, "required": ["v"]})
    assert prepare(name, tools=[*TOOLS, tool], tool_choice="required").constraint.grammar
    with pytest.raises(RequestError, match="tool 'odd' cannot be enforced"):
        prepare(name, tools=[*TOOLS, replace(tool, strict=True)]).grammar.build()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [], "tool_choice": "required"}, "no tool to call"),
        ({"allowed_tools": ["nope"]}, "'nope', which is not in"),
        ({"tools": TOOLS * 2}, "Two tools are named 'ping'"),
        ({"tools": [Tool('a"b')]}, "letters, digits"),
        ({"tools": [Tool(f"t{i}") for i in range(1025)]}, "limit is 1,024"),
        ({"tools": [Tool("t", None, {"type": "array"}, True)]}, "object schema"),
    ],
)
def test_bad_tools_are_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        prepare("qwen25", **fields).grammar.build()


JSON_MODE = {"output_format": OutputFormat("json_object")}


def test_grammar_waits_for_the_closer_when_the_prompt_opens_the_reasoning():
    constraint = model("qwen3_5_think").prepare(ask(**JSON_MODE, reasoning_budget=9)).constraint
    assert (list(constraint.reasoning_end), constraint.reasoning_budget) == (encode("</think>"), 9)
    assert allows(constraint, "\n\n{}") and not allows(constraint, "hm")


def test_grammar_binds_at_once_when_thinking_is_off():
    prompt = model("qwen3").prepare(ask(**JSON_MODE, reasoning_budget=9, template_kwargs=NO_THINKING))
    assert (prompt.constraint.reasoning_end, prompt.constraint.reasoning_budget) == ((), None)
    assert allows(prompt.constraint, "{}") and not allows(prompt.constraint, "<think></think>{}")


@pytest.mark.parametrize("markers", [True, False])
def test_model_that_opens_its_own_reasoning_may_reason_before_the_grammar(markers):
    constraint = model("qwen3", "auto", markers).prepare(ask(**JSON_MODE)).constraint
    texts = ["{}", "<think>\nhm <\n</think>\n\n{}", "<think>hm</think>hm", "<think>{}"]
    assert [allows(constraint, text, markers) for text in texts] == [True, True, False, False]


def test_structured_answer_goes_to_the_final_channel():
    constraint = model("gptoss").prepare(ask(**JSON_MODE)).constraint
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    assert allows(constraint, thought + "<|channel|>final<|message|>{}") and not allows(constraint, thought + "{}")


def test_budget_opens_the_reasoning_in_the_prompt():
    prompt = model("qwen3").prepare(ask(reasoning_budget=5))
    assert prompt.text.endswith("assistant\n<think>") and prompt.new_parser().in_reasoning
    assert prompt.constraint == Constraint(None, tuple(encode("</think>")), 5)
    assert model("gemma4").prepare(ask(reasoning_budget=5)).constraint is None
    with pytest.raises(RequestError, match="no single token for </think>"):
        model("qwen3", "auto", False).prepare(ask(**JSON_MODE, reasoning_budget=5))
