"""Damaged schemas, grammars and model output."""

import json
import re

import pytest

from banyan.chat.conversation import OutputFormat, Tool
from banyan.protocol.messages import RequestError
from chat.support import ADDED, FORMATS, SPECIAL, calls_of, encode, model, prepare, run, summary, units
from chat.test_parser import HARMONY, TWO_CALLS
from fuzz.damage import ODD, damage_bytes, damage_json

IN_JSON = [value for value in ODD if not isinstance(value, float) or abs(value) <= 1e308]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 1, "maximum": 9},
        "b": {"anyOf": [{"type": "string", "format": "date"}, {"$ref": "#/$defs/word"}, {"type": "null"}]},
        "text": {"type": "string", "minLength": 1, "maxLength": 8, "pattern": "^d"},
        "list": {"type": "array", "items": {"enum": ["x", 1, [2]]}, "minItems": 1, "maxItems": 3},
        "flag": {"type": "boolean", "const": True},
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"word": {"type": ["string"], "enum": ["u", "v"]}},
}
SOURCES = {
    "regex": r"(?:[a-c]{2,5}|\d+\.\w)*é?",
    "ebnf": 'root ::= item ("," item){0,3}\nitem ::= [a-z]+ | "(" root ")" # nested\n',
    "json_schema": json.dumps(SCHEMA),
}
PIECES = [*rb"( ) [ ] { } \ / \x \u \p{ * ? | ^ $ \" ::= %json {99999999999} \ud800 NaN 1e999".split(), b"\n", b"\0"]
JUNK = [
    *SPECIAL.split(), *ADDED.split(), *"\"'\\\n{}[]()<>,;:= 雪\0", "\\u00e", "\\ud83d", "\\N{", "\\U00110000", "None",
    "NaN", "1e999", "9" * 5000, "[" * 1500, " " * 300,
]  # fmt: skip


@pytest.mark.parametrize("name", ["qwen25", "qwen3_coder", "gemma4", "pythonic"])  # one for each notation of arguments
def test_schema_of_a_tool(name, rng, rounds, trials):
    for _ in rounds(40):
        tool = Tool("add", parameters=damage_json(rng, SCHEMA, IN_JSON), strict=rng.random() < 0.7)
        with trials.of(tool.parameters, RequestError):
            summary(run(prompt := prepare(name, tools=[tool]), units(prompt, encode(TWO_CALLS[name]))))
            prepare(name, tools=[tool], tool_choice="required").constraint.grammar.encode()
    trials.check()


@pytest.mark.parametrize("kind", SOURCES)
def test_output_format(kind, rng, rounds, trials):
    for _ in rounds(60):
        spec = damage_bytes(rng, SOURCES[kind].encode(), pieces=PIECES).decode(errors="replace")
        spec = damage_json(rng, SCHEMA, IN_JSON) if kind == "json_schema" and rng.random() < 0.7 else spec
        with trials.of(spec, RequestError):
            model("smollm2").constrain(OutputFormat(kind, spec)).build().encode()
    trials.check()


@pytest.mark.parametrize("name", FORMATS)
def test_output_of_a_model(name, rng, rounds):
    """Any text parses, alike however it is split, and a call that is said to be whole has an object to run with."""
    prompt = prepare(name, template_kwargs={})
    pieces = re.findall(r"<[^<>]+>|\[[A-Z_]+\]|\w+|.", TWO_CALLS.get(name, HARMONY), re.DOTALL)
    for _ in rounds(25):
        text = rng.choice([[], ["<think>", "hm", "</think>"], ["</think>"]]) + pieces
        for _ in range(rng.randrange(1, 8)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randrange(3)] = rng.choices(rng.choice([JUNK, pieces]), k=rng.randrange(3))
        output = units(prompt, encode("".join(text)))
        whole = summary(run(prompt, output))
        assert summary(run(prompt, output, sorted(rng.choices(range(len(output) + 1), k=12)))) == whole, text
        assert all(isinstance(call["arguments"], dict) for call in calls_of(whole)), text
        json.dumps(whole, ensure_ascii=False).encode()
