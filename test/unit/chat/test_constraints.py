import functools

import pytest

from banyan.chat.conversation import OutputFormat
from banyan.protocol.messages import Constraint, RequestError
from chat.support import allows, model

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
LIST = {"type": "object", "properties": {"next": {"$ref": "#"}, "at": {"$ref": "#/$defs/p"}}, "$defs": {"p": POINT}}
DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})


def constrain(*arguments, **config):
    return Constraint(model("smollm2", **config).constrain(OutputFormat(*arguments)).build())


@pytest.mark.parametrize(
    ("arguments", "allowed", "barred"),
    [
        (("json_object",), ['{"a": [1, "雪"]}', "{}"], ["[]", "{", '{\n"a": 1}']),
        (("json_schema", LIST), ['{"next": {"at": {"x": 1}}}'], ['{"next": {"at": {"x": "1"}}}']),
        (("json_schema", '{"type": "integer"}'), ["-3"], ["3.5"]),
        (
            ("json_schema", {"type": "array", "items": {"type": "string", "format": "date"}}),
            ['["2024-02-29", "2000-02-29", "1999-12-31"]'],
            ['["0000-01-01"]', '["2023-02-29"]', '["1900-02-29"]', '["2024-04-31"]'],
        ),
        (("json_schema", {"format": "date-time"}), ['"2024-01-31T23:59:00.5+01:00"'], ['"2023-02-29T00:00:00Z"']),
        (("json_schema", True), ["null"], ["x"]),
        (("json_schema", POINT, ""), ['{"x":1}'], ['{"x": 1}']),
        (("json_schema", POINT, "[\\n ]{0,3}"), ['{\n  "x": 1\n}', '{"x":1}'], ['{    "x":1}']),
        (("json_schema", POINT, "\\s*"), ['{\t"x":1}'], ['{\u00a0"x":1}']),
        (("regex", "^\\d+/[a-c]\n?$"), ["12/a", "1/c\n"], ["12/", "٣/a"]),
        (("choice", ["yes", "yes, but", 'a"\n雪']), ["yes", "yes, but", 'a"\n雪'], ["yes,", "no"]),
        (("ebnf", '\ufeffroot ::= "(" root ")" | d\r\nd ::= [0-9]\r\n'), ["((3))"], ["(3"]),
        (("ebnf", 'start: "a"+ "b"'), ["aab"], ["b"]),
    ],
)
def test_constraint_allows_exactly_its_language(arguments, allowed, barred):
    constraint = constrain(*arguments)
    assert [text for text in allowed + barred if allows(constraint, text)] == allowed


def test_servers_whitespace_pattern_is_the_default():
    config = {"constrained_json_whitespace_pattern": "\n?"}
    assert allows(constrain("json_schema", POINT, **config), '{\n"x":1}')
    assert not allows(constrain("json_schema", POINT, "", **config), '{\n"x":1}')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("regex", "(ab"), "unclosed group"),
        (("regex", "a(?=b)"), "look-around"),
        (("regex", "a" * 100_001), "at most 100,000 characters"),
        (("json_schema", DEEP), "nested too deeply"),
        (("json_schema", functools.reduce(lambda inner, _: {"items": inner}, range(70), {})), "64 levels"),
        (("json_schema", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (("json_schema", {"$ref": "#/$defs/missing"}), "missing"),
        (("json_schema", {"type": "string", "minLength": 5, "maxLength": 2}), "minLength"),
        (("json_schema", {"$ref": "#"}), "allows no output"),
        (("json_schema", False), "Unsatisfiable"),
        (("json_schema", "{"), "not valid JSON"),
        (("json_schema", [1]), "must be an object"),
        (("json_schema", POINT, "[ -z]"), "only spaces"),
        (("choice", []), "1 to 50,000 strings"),
        (("ebnf", "root ::= missing"), "missing"),
        (("ebnf", "a ::= 'b'"), "not valid GBNF"),
    ],
)
def test_bad_constraint_is_refused_with_its_cause(arguments, message):
    with pytest.raises(RequestError, match=message) as caught:
        constrain(*arguments)
    assert (caught.value.status, caught.value.param) == (400, "response_format")


def test_grammar_that_crashes_the_compiler_is_refused_and_others_go_on():
    chain = {f"a{i}": {"type": "array", "items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(5000)}
    with pytest.raises(RequestError, match="nested too deeply"):
        constrain("json_schema", {"$ref": "#/$defs/a0", "$defs": chain | {"a5000": {}}})
    assert allows(constrain("regex", "after"), "after")


def test_grammar_that_takes_too_long_to_compile_is_refused():
    with pytest.raises(RequestError, match="over 5 s to compile"):
        constrain("regex", "a?" * 49_000)
