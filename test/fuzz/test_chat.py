"""Damaged schemas, grammars, patterns, call formats and model output."""

import json
import re

import pytest

from banyan.api.openai.responses.custom_input import InputReader
from banyan.api.openai.responses.tools import ResponsesTool
from banyan.chat.conversation import Conversation, OutputFormat, Tool
from banyan.protocol.messages import RequestError
from banyan.settings.config import StartupError
from banyan.text.stop_regex import StopSearch, TooSlow, compile_stops
from chat.support import ADDED, FORMATS, SPECIAL, ask, calls_of, encode, model, prepare, run, summary, units
from chat.test_custom_tools import GRAMMARS
from chat.test_history import Client
from chat.test_learning import CALLS, MADE_UP, TOOLS
from chat.test_parser import HARMONY, TWO_CALLS
from chat.written import written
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


def test_grammar_of_a_custom_tool(rng, rounds, trials):
    pieces = [*PIECES, *b'~ .. -> %ignore %import start "" "i /x ! # [] {,} {2,1} ~3..1 (?i) (?x) \\b'.split()]
    for _ in rounds(60):
        (syntax, sound), _, _ = GRAMMARS[rng.choice(["patch", "script", "regex", "escaped quote"] * 4 + ["sums"])]
        definition = damage_bytes(rng, sound.encode(), pieces=pieces).decode(errors="replace")
        grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
        with trials.of(definition, RequestError):
            offer = ResponsesTool(type="custom", name="run", format=grammar).offer(None, "tools[0]")
            prepare(rng.choice(["qwen25", "qwen3_coder"]), tools=[offer.enforced]).constraint.grammar.encode()
    trials.check()


def test_input_of_a_custom_tool(rng, rounds):
    """Any arguments give text, which is the same however they are split."""
    sound = json.dumps({"input": 'a "b"\n\\ 🧭 雪', "more": 1}).encode()
    for _ in rounds(300):
        arguments = damage_bytes(rng, sound, pieces=PIECES).decode(errors="replace")
        whole, piecewise = InputReader(), InputReader()
        text = whole.feed(arguments) + whole.finish()
        assert "".join(map(piecewise.feed, arguments)) + piecewise.finish() == text, arguments
        text.encode()


def test_stop_regex(rng, rounds, trials):
    """Patterns that are searched together find a match if and only if one of them finds it alone."""
    sound = [rb"\d+\.\d", rb"(?i)(?P<name>end)\b", rb"\Qa.b\E$", "[雪é]{2,3}".encode()]
    pieces = [*PIECES, *rb"\Q \E \C \B (?s) (?U) (?i".split()]
    for _ in rounds(200):
        patterns = [damage_bytes(rng, each, pieces=pieces).decode(errors="replace") for each in rng.sample(sound, 2)]
        text = "".join(rng.choices(["1.5", "END", "a.b", "雪é", " ", "\n", "x"], k=2))
        with trials.of((patterns, text), TooSlow):
            try:
                compile_stops(tuple(patterns))
            except ValueError:
                with pytest.raises(ValueError):
                    [compile_stops((pattern,)) for pattern in patterns]
                trials.refused += 1
                continue
            alone = [StopSearch([pattern]).feed(text) for pattern in patterns]
            assert (StopSearch(patterns).feed(text) is not None) == any(alone)
    trials.check()


def check_damaged_output(rng, prompt, sound):
    """Any text parses, alike however it is split, and a call that is said to be whole has an object to run with."""
    pieces = re.findall(r"<[^<>]+>|\[[A-Z_]+\]|\w+|.", sound, re.DOTALL)
    text = rng.choice([[], ["<think>", "hm", "</think>"], ["</think>"]]) + pieces
    for _ in range(rng.randrange(1, 8)):
        at = rng.randrange(len(text) + 1)
        text[at : at + rng.randrange(3)] = rng.choices(rng.choice([JUNK, pieces]), k=rng.randrange(3))
    output = units(prompt, encode("".join(text)))
    whole = summary(run(prompt, output))
    assert summary(run(prompt, output, sorted(rng.choices(range(len(output) + 1), k=12)))) == whole, text
    assert all(isinstance(call["arguments"], dict) for call in calls_of(whole)), text
    json.dumps(whole, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", FORMATS)
def test_output_of_a_model(name, rng, rounds):
    prompt = prepare(name, template_kwargs={})
    for _ in rounds(25):
        check_damaged_output(rng, prompt, TWO_CALLS.get(name, HARMONY))


@pytest.mark.parametrize("name", ["attributes", "typed values", "keys as tags", "nested elements", "guarded text"])
def test_output_with_tagged_values(name, rng, rounds):
    prompt = model(MADE_UP[name]).prepare(ask(tools=TOOLS))
    for _ in rounds(25):
        check_damaged_output(rng, prompt, written(MADE_UP[name], TOOLS, rng.sample(CALLS, 2)))


def test_format_that_is_learned_from_a_damaged_template(rng, rounds, trials):
    """Whatever is learned must serve: for a history, for a grammar, and to parse."""
    pieces = [*b'{{f.name}} {{c.id}} {{k}} {{v}} {{m.content}} {{f|tojson}} < > " , <think> </s> { ]'.split(), b" "]
    for _ in rounds(25):
        sound = rng.choice(list(MADE_UP.values()))
        # The damage goes between the template's own tags, since damage within them seldom compiles.
        parts = re.split(r"(\{[{%].*?[%}]\})", sound)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(0, len(parts), 2)
            parts[at] = rng.choice(["", damage_bytes(rng, parts[at].encode(), pieces=pieces).decode(errors="replace")])
        with trials.of(template := "".join(parts), (StartupError, RequestError)):
            chat = model(template)
            chat.prepare(Conversation(Client(rng).messages, TOOLS))
            check_damaged_output(rng, chat.prepare(ask(tools=TOOLS)), written(sound, TOOLS, CALLS[1:3]))
            chat.prepare(ask(tools=TOOLS, tool_choice="required")).constraint.grammar.encode()
    trials.check()
