"""A custom tool's grammar holds its input in every call format, and its input is read back as it streams."""

import json
import random
import re

import pytest

from banyan.api.openai.responses.custom_input import InputReader
from banyan.api.openai.responses.tools import ResponsesTool
from chat.support import allows, calls_of, parse, prepare

PATCH = r"""
start: begin change+ end
begin: "*** Begin" LF
end: "*** End" LF?
change: "*** File: " /(.+)/ LF line+  // a comment
line: ("+" | "-") /(.*)/ LF -> edit
%import common.LF
"""
SCRIPT = r"""
start: pragma? SOURCE
pragma: /[ \t]*\/\/ @run:[^\r\n]*/ /\r?\n/
SOURCE: /[\s\S]+/
"""
SUMS = r"""
?start: sum
?sum: sum ("+" | "-") sum
    | "-" sum
    | "(" sum ")"
    | NUMBER
%import common.NUMBER
%import common.WS_INLINE -> SPACE
%ignore SPACE
"""
NESTED = r"""
start: value
value: object | "[" [value ("," value)*] "]" | ESCAPED_STRING | "null"i | ("0".."9")~1..3
object: "{" [pair ("," pair)*] "}"
pair.2: ESCAPED_STRING ":" value
%import common (ESCAPED_STRING, WS)
%ignore WS
"""
# Each grammar, with texts that it has and texts that it lacks.
GRAMMARS = {
    "patch": (
        ("lark", PATCH),
        ['*** Begin\n*** File: a "b".py\n-\tx = "\\d"\n+\n+é 雪\n*** End\n'],
        ["*** Begin\n*** End", "*** Begin\n*** File: a\nx\n*** End"],
    ),
    "script": (("lark", SCRIPT), ['// @run: {"a": 1}\nif (a < b) { say("</p>\\n"); }'], [""]),
    "escaped quote": (("lark", r"start: /(?:\s*)[^\s{\"`][\s\S]*/"), ['\n say("a")'], ['"a"', " {}"]),
    "sums": (("lark", SUMS), ["1" + " + 2.5" * 60, "-((((((1 - -2))))))"], ["(1", "1 +", "1 2"]),
    "nested": (("lark", NESTED), ['{"a": [1, NULL,\n {"b\\"": []}]}', "[[[[1]]]]"], ["[1234]", '{"a" 1}', "[[]"]),
    "regex": (("regex", r'^(ebb|flow)/\d{2} "\w+"\\$'), ['flow/07 "a"\\'], ['ebb/7 "a"\\', 'xebb/07 "a"\\']),
}


def quoted(text):
    return json.dumps(text, ensure_ascii=False)


WRITERS = {
    "qwen25": lambda text: f'<tool_call>\n{{"name": "run", "arguments": {{"input": {quoted(text)}}}}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=run>\n<parameter=input>\n{}\n</parameter>\n</function>\n</tool_call>".format,
    "glm47": "<tool_call>run<arg_key>input</arg_key><arg_value>{}</arg_value></tool_call>".format,
    "gemma4": '<|tool_call>call:run{{input:<|"|>{}<|"|>}}<tool_call|>'.format,
}


@pytest.mark.parametrize("grammar", GRAMMARS)
@pytest.mark.parametrize("call_format", WRITERS)
def test_grammar_allows_its_own_texts_and_no_others(call_format, grammar):
    (syntax, definition), good, bad = GRAMMARS[grammar]
    spec = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    prompt = prepare(call_format, tools=[ResponsesTool.model_validate(spec).offer(None, "tools[0]").enforced])
    write = WRITERS[call_format]
    for text in good:
        assert allows(prompt.constraint, write(text)), text
        assert calls_of(parse(prompt, write(text))) == [{"name": "run", "arguments": {"input": text}}]
    assert not any(allows(prompt.constraint, write(text)) for text in bad)


def test_input_does_not_depend_on_how_its_json_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(['"', "\\", "u", "d83d", "\n", "\x01", "é", "🧭", "}", "\ud83d"], k=8))
        arguments = json.dumps({"input": text})
        cuts = sorted(rng.sample(range(len(arguments)), 12))
        reader = InputReader()
        pieces = [reader.feed(arguments[start:end]) for start, end in zip([0, *cuts], [*cuts, None])]
        assert "".join(pieces) + reader.finish() == re.sub("\ud83d", "\ufffd", text)
