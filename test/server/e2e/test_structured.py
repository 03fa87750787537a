"""Constraints on the whole server. A random model wants nothing valid, so only the masks can make its output so."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from serving import ROOT, Server

ASK = [{"role": "user", "content": "Say hello."}]
WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -20, "maximum": 300}


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(optional="abc", a=WORD, b=SMALL, c={"type": "boolean"}),
    record(**{'雪 "key"': {"const": "Tromsø\n🧭"}, "": {"type": "null"}}),
    record(value={"type": ["string", "null", "boolean"], "maxLength": 3}),
    record(inner=record(deeper=record(flags=array({"type": "boolean"}, 2, 4)))),
    record(at={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=SMALL, y=SMALL)}},
    record(optional=["next"], n=SMALL, next={"$ref": "#"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    record(step={"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 1000}),
    {"enum": ["red", "green", 3, None, [1, 2], {"a": True}]},
    {"anyOf": [record(cat=WORD), record(dog=SMALL), array(SMALL)]},
    {"oneOf": [record(kind={"const": "a"}, text=WORD), record(kind={"const": "b"}, count=SMALL)]},
    {"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 4}]},
    {"type": "array", "prefixItems": [WORD, SMALL, {"type": "boolean"}], "items": False, "minItems": 2},
    array(record(id=SMALL, tags=array({"enum": ["x", "xy"]})), 1, 2),
    {"type": "object", "patternProperties": {"^k[0-9]$": SMALL}, "additionalProperties": False, "maxProperties": 1},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    record(text={"type": "string"}),
]
PARAMETERS = {"ping": record(), "note": record(text=WORD), "add": record(a=SMALL, b=SMALL)}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in PARAMETERS.items()]


@pytest.fixture(scope="module")
def client(tiny):
    return tiny.openai()


def chat(client, **fields):
    fields = {"messages": ASK, "temperature": 1, "seed": 1, "max_tokens": 150} | fields
    return client.chat.completions.create(model="org/tiny", **fields).choices


def test_two_hundred_samples_of_twenty_schemas_validate_or_run_out(client):
    def sample(schema):
        return chat(
            client, n=10, response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        )

    with ThreadPoolExecutor(2) as pool:
        samples = list(pool.map(sample, SCHEMAS))
    assert sum(map(len, samples)) == 200
    for schema, choices in zip(SCHEMAS, samples):
        assert {choice.finish_reason for choice in choices} <= {"stop", "length"}
        finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        assert finished, schema
        for text in finished:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"regex": r"\d{3}-[a-c]雪"}, r"[0-9]{3}-[a-c]雪"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"ebnf": 'root ::= "(" [xy] ")" [!?]'}, r"\([xy]\)[!?]"),
        ({"structured_outputs": {"json": record(a={"const": 1}), "disable_any_whitespace": True}}, r'\{"a":1\}'),
    ],
)
def test_other_constraints_hold_in_chat_and_completions(client, fields, expected):
    texts = [choice.message.content for choice in chat(client, n=3, extra_body=fields)]
    texts.append(client.completions.create(model="org/tiny", prompt="Hi", extra_body=fields).choices[0].text)
    assert all(re.fullmatch(expected, text) for text in texts), texts


def names_of_valid_calls(choice):
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
    return [call.function.name for call in choice.message.tool_calls]


def test_required_gives_calls_and_no_parallel_calls_gives_one(client):
    fields = {"tools": TOOLS, "tool_choice": "required", "n": 12, "max_tokens": 600}
    assert max(len(names_of_valid_calls(choice)) for choice in chat(client, **fields)) > 1
    assert {len(names_of_valid_calls(choice)) for choice in chat(client, **fields, parallel_tool_calls=False)} == {1}


def test_named_call_streams_to_the_same_message(client):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}, "temperature": 0}
    [whole] = chat(client, **fields)
    with client.chat.completions.stream(model="org/tiny", messages=ASK, **fields) as stream:
        [streamed] = stream.get_final_completion().choices
    assert names_of_valid_calls(whole) == names_of_valid_calls(streamed) == ["add"]
    assert streamed.message.tool_calls[0].function.arguments == whole.message.tool_calls[0].function.arguments


def test_none_gives_no_call(client):
    for choice in chat(client, tools=TOOLS, tool_choice="none", n=4, max_tokens=20):
        assert choice.message.tool_calls is None and choice.finish_reason in ("stop", "length")


def test_call_that_runs_out_of_tokens_is_not_reported_as_finished(client):
    [choice] = chat(client, tools=TOOLS, tool_choice="required", max_tokens=25)
    assert choice.finish_reason == "length" and not choice.message.content


def test_forced_tokens_have_logprobs_that_spell_the_output(client):
    [choice] = chat(client, logprobs=True, extra_body={"regex": "Tromsø 🧭 is [ab]"})
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    assert all(-9999 < entry.logprob < 0 for entry in entries)


def test_unenforceable_constraint_is_a_400_and_the_server_goes_on(client):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        chat(client, stream=True, extra_body={"regex": "(ab"})
    assert chat(client, extra_body={"regex": "ab"})[0].message.content == "ab"


def test_budget_ends_the_reasoning_and_the_grammar_binds_after_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "thinker")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|im_start|>", "</think>"))
    template = ROOT / "test/data/templates/qwen3_5_think.jinja"
    flags = ("--device", "cpu", "--served-model-name", "org/tiny", "--max-total-tokens", 8000)
    with Server(folder, *flags, "--chat-template", template) as server:
        client, budget = server.openai(), {"thinking_token_budget": 12}
        answers = chat(client, n=4, extra_body=budget | {"regex": "yes|no"})
        calls = chat(client, n=4, extra_body=budget, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        [direct] = chat(client, extra_body={"regex": "yes|no", "chat_template_kwargs": {"enable_thinking": False}})
    assert all(choice.message.reasoning_content for choice in answers + calls)
    assert {choice.message.content for choice in [*answers, direct]} <= {"yes", "no"}
    assert [len(names_of_valid_calls(choice)) for choice in calls] == [1] * 4
    assert not direct.message.model_extra.get("reasoning_content")
