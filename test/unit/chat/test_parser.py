import json
import random
import re

import pytest

from banyan.chat.conversation import Conversation, Message, OutputFormat, Tool, ToolCall, ToolResult
from banyan.chat.events import Delta, Start
from banyan.protocol.messages import RequestError
from chat.support import (
    ADD,
    ADDED,
    DS_BEGIN,
    DS_END,
    DS_SEP,
    FORMATS,
    NO_THINKING,
    NOTE,
    NOTE_JSON,
    SAMPLES,
    SPECIAL,
    TOOLS,
    TWO_CALLS,
    ask,
    calls_of,
    encode,
    model,
    parse,
    prepare,
    run,
    say,
    summary,
    units,
)

HARMONY = (
    "<|channel|>analysis<|message|>Need it.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "done"}<|call|>'
)


@pytest.mark.parametrize("markers", [True, False])
def test_every_sample_parses_in_the_format_detected_from_its_template(markers):
    for sample in SAMPLES["samples"]:
        prompt = model(sample["template"], "auto", markers).prepare(ask(tools=TOOLS))
        if sample["template"] == "deepseekv3":  # its prompt opens the reasoning, and the samples begin after it
            sample = sample | {"output": "</think>" + sample["output"]}
        blocks = parse(prompt, sample["output"], markers)
        assert calls_of(blocks) == sample["calls"] and len(blocks) == len(sample["calls"]), sample


def test_every_sample_parses_by_its_parser_name():
    for sample in SAMPLES["samples"]:
        parser = model("smollm2").text_parser(sample["parser"], None, TOOLS)
        assert calls_of(summary(parser.feed(sample["output"]) + parser.finish())) == sample["calls"], sample


@pytest.mark.parametrize("name", TWO_CALLS)
def test_prose_around_parallel_calls(name):
    before, *calls, after = parse(prepare(name), f"Let me see.\n{TWO_CALLS[name]}\nThere.\n")
    assert (before, calls_of(calls), after) == ("Let me see.", [ADD, NOTE], "\n\nThere.\n")


@pytest.mark.parametrize("name", TWO_CALLS)
def test_output_cut_anywhere_keeps_earlier_calls_and_invents_none(name):
    prompt = prepare(name)
    output, counts = units(prompt, encode(TWO_CALLS[name])), []
    for size in range(len(output) + 1):
        blocks = summary(run(prompt, output[:size]))
        calls = calls_of(blocks)
        assert calls == [ADD, NOTE][: len(calls)]
        counts.append(len(calls))
        assert not any(isinstance(block, str) and ("-2" in block or "don" in block) for block in blocks)
    assert counts == sorted(counts) and set(counts) == {0, 1, 2}


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_any_chunking_of_any_damaged_output_gives_the_one_shot_result(name, markers):
    rng, prompt = random.Random(name), prepare(name, markers, template_kwargs={})
    pieces = re.findall(r"<[^<>]+>|\[[A-Z_]+\]|\w+|.", TWO_CALLS.get(name, HARMONY), re.DOTALL)
    junk = [*SPECIAL.split(), *ADDED.split(), *pieces, *"\"'\\\n{}[]<,; 雪", "\\u00e", "\\N{", "None", " " * 300]
    for _ in range(120):
        damaged = rng.choice([[], ["<think>", "hm", "</think>", "\n"], ["</think>"]]) + pieces
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(damaged))
            damaged[place : place + rng.randrange(3)] = rng.choices(junk, k=rng.randrange(3))
        text = "".join(damaged[: rng.choice([None, None, rng.randrange(len(damaged))])])
        whole, output = parse(prompt, text, markers), units(prompt, encode(text, markers), markers)
        cuts = sorted(rng.choices(range(len(output) + 1), k=6))
        assert summary(run(prompt, output, cuts)) == whole, text
        assert all(isinstance(call["arguments"], dict) for call in calls_of(whole)), text


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def coder(name, body):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def note(text):
    return ("note", json.dumps({"text": text}, ensure_ascii=False), True)


PING = ("ping", "{}", True)
CASES = [
    ("qwen25", "so 3 <", ["so 3 <"]),
    ("qwen25", "  indented \n", ["  indented \n"]),
    ("qwen25", " \n", [" \n"]),
    ("qwen25", "", []),
    ("qwen25", hermes('{"name":"ping"}'), [PING]),
    ("qwen25", hermes('{"arguments": {}, "name": "ping"}'), [PING]),
    ("qwen25", hermes('{"name":"note","arguments":{"text":"\\u00f8ø" }}'), [("note", '{"text":"\\u00f8ø" }', True)]),
    ("qwen25", hermes('{"name":"note","arguments":{"text": "use </tool_call> \\\\"}}'), [note("use </tool_call> \\")]),
    ("qwen25", hermes('{"name":"ping"}\n{"name":"ping"}'), [PING, PING]),
    ("qwen25", hermes('{"name":"unknown"}'), [("unknown", "{}", True)]),
    ("qwen25", hermes("not a call"), [hermes("not a call")]),
    ("qwen25", 'Hi<tool_call>\n{"na', ["Hi"]),
    ("qwen25", '<tool_call>{"name": "add", "arguments": {"a": 1', [("add", '{"a": 1', False)]),
    (
        "qwen25",
        hermes('{"name":"add","arguments":{"a":1,}}') + hermes(NOTE_JSON),
        [("add", '{"a":1,}', False), note("done")],
    ),
    (
        "qwen25",
        hermes('{"name":"add","arguments":{"a":1') + hermes(NOTE_JSON),
        [("add", '{"a":1\n', False), note("done")],
    ),
    (
        "qwen25",
        hermes('{"name":"add","arguments":{"a}}') + hermes(NOTE_JSON),
        [("add", '{"a}}\n', False), note("done")],
    ),
    ("qwen25", hermes('{"name":"add","arguments":{"a":NaN}}'), [("add", '{"a":NaN}', False)]),
    ("qwen25", hermes('{"name":"add","arguments":[1]}'), [("add", "[1]", False)]),
    ("qwen25", hermes('{"name":"add","args":{"a":1}}'), [("add", "", False)]),
    ("smollm2", "<tool_call>[]</tool_call>", []),
    ("smollm2", f"<tool_call>{NOTE_JSON}</tool_call>", [note("done")]),
    ("smollm2", f'<tool_call>[{{"name":"add","a":1}}, {NOTE_JSON}]</tool_call>', [("add", "", False), note("done")]),
    ("mistral", f"[TOOL_CALLS] [{NOTE_JSON}]", [note("done")]),
    ("mistral", "[TOOL_CALLS]ping[CALL_ID]abc123def[ARGS]{}", [PING]),
    ("mistral", '[TOOL_CALLS]add[ARGS]{"a": [TOOL_CALLS]ping[ARGS]{}', [("add", '{"a": ', False), PING]),
    ("llama3", '{"x":1}', ['{"x":1}']),
    ("llama3", '{"name": "Ada", "parameters": {}}', ['{"name": "Ada", "parameters": {}}']),
    ("llama3", '{"name": "note", "age": 3}', ['{"name": "note", "age": 3}']),
    ("llama3", '<|python_tag|>{"name":"ping","parameters":{}};{"name":"ping","arguments":{}}', [PING, PING]),
    ("llama3", '{"type": "function", "name": "ping", "parameters": {}}', [PING]),
    ("pythonic", "[1, 2] and [add(x) for x in y] [", ["[1, 2] and [add(x) for x in y] ["]),
    ("pythonic", "[add($a=1)]", [("add", '{"$a": 1}', True)]),
    ("pythonic", "<|python_start|>[ping()]<|python_end|>", [PING]),
    ("pythonic", r"[note(text='it\'s \"\x41\u00f8\101\N{SNOWMAN}\d)]\n',)]", [note("it's \"AøA☃\\d)]\n")]),
    ("pythonic", '[note(text="""a "b"\nc""")]', [note('a "b"\nc')]),
    ("pythonic", "[add(a=(1, None), b={'k': [True,]})]", [("add", '{"a": [1, null], "b": {"k": [true]}}', True)]),
    ("pythonic", "[add(a=x + 1), ping()]", [("add", '{"a": x + 1}', False), PING]),
    ("qwen3_coder", coder("note", "<parameter=text>\n  a\n\n</parameter>\n"), [note("  a\n")]),
    ("qwen3_coder", coder("note", "<parameter=text>\na </parameter> b\n</parameter>\n"), [note("a </parameter> b")]),
    ("qwen3_coder", coder("note", "<parameter=text>null</parameter>"), [note("null")]),
    ("qwen3_coder", coder("add", "<parameter=a>\n1\n<parameter=b>\n2\n"), [("add", '{"a": 1, "b": 2}', True)]),
    ("qwen3_coder", coder("add", "<parameter=a>\none\n</parameter>\n"), [("add", '{"a": "one"}', True)]),
    ("qwen3_coder", "<tool_call>\n<function=note>\n<parameter=text>\nhal", [("note", '{"text": "hal', False)]),
    (
        "qwen3_coder",
        coder("add", '<parameter=a>\n["</parameter></function>"]\n</parameter>\n<parameter=b>["c"]</parameter>\n'),
        [("add", '{"a": ["</parameter></function>"], "b": ["c"]}', True)],
    ),
    ("deepseekv3", f"<｜tool▁calls▁begin｜>{DS_BEGIN}odd", [f"<｜tool▁calls▁begin｜>{DS_BEGIN}odd"]),
    ("glm47", "The <tool_call> tag opens a call.", ["The <tool_call> tag opens a call."]),
    ("gemma4", "<|tool_call>call:add{a:None,b:null}<tool_call|>", [("add", '{"a": null, "b": null}', True)]),
    ("gemma4", '<|tool_call>call:note{text:<|"|>a:\\n,}<|"|>}<tool_call|>', [note("a:\\n,}")]),
    ("gemma4", "<|channel>thought\nhm\n<channel|>Yes", [("hm",), "Yes"]),
    (
        "deepseekv31",
        f"<｜tool▁calls▁begin｜>{DS_BEGIN}add{DS_SEP}{{{DS_END}{DS_BEGIN}ping{DS_SEP}{{}}",
        [("add", "{", False), PING],
    ),
    ("gpt-oss", HARMONY, [("Need it.",), note("done")]),
    ("gpt-oss", "<|channel|>final<|message|>Write to=functions.ping.<|return|>", ["Write to=functions.ping."]),
    (
        "gpt-oss",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + HARMONY,
        ["Wait.", ("Need it.",), note("done")],
    ),
]


def noting(text):
    return coder("note", f"<parameter=text>\n{text}\n</parameter>\n")


FILES = [
    "<library>\n</function>\n</library>",
    "a\n<parameter=other>\nb",
    "a\n<parameter=text>\nb",
    "a\n</function>\n</tool_call>\nb",
    "a\n</parameter>\n</function>\nb",
    f"Write this:\n{coder('add', '<parameter=a>1</parameter><parameter=b>2</parameter>')}\nand wait.",
]
HARMONY_CALL = '<|message|>{"text": "done"}'
CASES += [
    # A value may hold the format's own tags.
    *(("qwen3_coder", noting(text), [note(text)]) for text in FILES),
    (
        "qwen3_coder",
        "<tool_call>\n<function=note>\n<parameter=text>\na\n</function>",
        [("note", '{"text": "a\\n</function>', False)],
    ),
    ("qwen3_coder", coder("note", "<parameter=text>\na\n") + "\nDone.", [note("a"), "Done."]),
    ("qwen3_coder", coder("note", "<parameter=text>\na\n") + noting("b"), [note("a"), note("b")]),
    # A slip is a call if it leaves no doubt.
    ("qwen3_coder", "Look.\n" + noting("a").removeprefix("<tool_call>"), ["Look.", note("a")]),
    ("qwen3_coder", "<function=ping>\n</function>\n<function=ping>\n</function>", [PING, PING]),
    ("qwen3_coder", "Use <function=ping> for that.", ["Use <function=ping> for that."]),
    ("qwen3_coder", "<function=odd>\n</function>", ["<function=odd>\n</function>"]),
    ("gemma4", "<|tool_call>:ping{}<tool_call|><|tool_call>ping{}<tool_call|>call:ping{}", [PING] * 3),
    ("gemma4", "<|tool_call>:odd{}<tool_call|>", ["<|tool_call>:odd{}<tool_call|>"]),
    ("gemma4", "<|tool_call>call:add{og:a:1,b:2}<tool_call|>", [("add", '{"og:a": 1, "b": 2}', True)]),
    ("kimi_k2", TWO_CALLS["kimi_k2"].replace("functions.", ""), [("add", '{"a": 1, "b": -2}', True), note("done")]),
    (
        "qwen3_coder",
        coder("add", "<parameter=a>\n['x', (1, None)]\n</parameter>\n"),
        [("add", '{"a": ["x", [1, null]]}', True)],
    ),
    ("qwen3_coder", coder("add", "<parameter=a>\n['x', y]\n</parameter>\n"), [("add", '{"a": "[\'x\', y]"}', True)]),
    # Headers and stray tags stay out of the content.
    ("gpt-oss", "<|channel|>final <|constrain|>JSON<|message|>{}", ["{}"]),
    (
        "gpt-oss",
        "<|channel|>Analysis<|message|>hm<|end|><|start|>assistant<|channel|>FINAL<|message|>Yes",
        [("hm",), "Yes"],
    ),
    ("gpt-oss", "<|channel|>final Yes", ["Yes"]),
    ("gpt-oss", "<|channel|>commentary to=note" + HARMONY_CALL, [note("done")]),
    ("gpt-oss", "<|channel|>commentary<|channel|>analysis json TO=functions.note" + HARMONY_CALL, [note("done")]),
    ("gpt-oss", "<|constrain|>json to=functions.note<|channel|>commentary" + HARMONY_CALL, [note("done")]),
    ("gpt-oss", "<|channel|>commentary to=functions.no", []),
    ("gemma4", "hm<channel|>Answer", [("hm",), "Answer"]),
    ("gemma4", "thought\n<channel|>Answer", ["Answer"]),
    ("gemma4", "Long " * 9 + "<channel|>Answer", ["Long " * 8 + "Long", "\n\nAnswer"]),
]


@pytest.mark.parametrize(("name", "output", "expected"), CASES)
def test_output_parses_to(name, output, expected):
    assert parse(prepare(name), output) == expected


def test_tagged_values_take_their_types_through_references_and_unions():
    properties = {"a": {"$ref": "#/$defs/code"}, "b": {"type": ["string", "null"]}, "c": {"type": ["string", "null"]}}
    tool = Tool("f", parameters={"properties": properties, "$defs": {"code": {"enum": ["12"]}}})
    body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in zip("abcd", ["12", "None", "nul", "[1]"]))
    [call] = calls_of(parse(prepare("qwen3_coder", tools=[tool]), coder("f", body)))
    assert call["arguments"] == {"a": "12", "b": None, "c": "nul", "d": [1]}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("So:\nCALL\nGood.</think>\n\nCALL", [("So:\nCALL\nGood.",), PING]),
        ("So:\nCALL</think>\n\nCALL", [("So:\nCALL",), PING]),
        ("So:\nCALL</think>No need.", [("So:\nCALL",), "No need."]),
        ("So:\nCALL\nCALL\n</think>\n", [("So:",), PING, PING]),
        ("CALL or CALL", [("CALL or",), PING]),
        ("No <tool_call> is needed.</think>Seven.", [("No <tool_call> is needed.",), "Seven."]),
        (
            "<tool_call>\n<function=note>\n<parameter=text>\nno</think>Hi",
            [("<tool_call>\n<function=note>\n<parameter=text>\nno",), "Hi"],
        ),
    ],
)
def test_calls_in_reasoning_count_only_if_they_end_the_output(output, expected):
    call = coder("ping", "")
    expected = [(block[0].replace("CALL", call),) if len(block) == 1 else block for block in expected]
    assert parse(model("qwen3_8").prepare(ask(tools=TOOLS)), output.replace("CALL", call)) == expected


def test_call_in_reasoning_that_the_token_limit_ends_is_only_a_draft():
    parser = model("qwen3_8", "auto", False).prepare(ask(tools=TOOLS)).new_parser()
    assert summary(parser.feed(coder("ping", "")) + parser.finish(at_limit=True)) == [(coder("ping", ""),)]


@pytest.mark.parametrize(
    ("required", "expected"),
    [(["a", "b"], {"a": "one", "b": "two"}), (["a"], {"a": "one\n<parameter=b>\ntwo"})],
)
def test_line_that_may_begin_an_argument_does_so_only_if_that_is_required_and_missing(required, expected):
    tool = Tool("f", parameters={"properties": dict.fromkeys("ab", {"type": "string"}), "required": required})
    prompt = prepare("qwen3_coder", tools=[tool])
    body = "<parameter=a>\none\n<parameter=b>\ntwo\n</parameter>\n"
    assert calls_of(parse(prompt, coder("f", body)))[0]["arguments"] == expected
    with_b = calls_of(parse(prompt, coder("f", body + "<parameter=b>\nthree\n</parameter>\n")))
    assert with_b[0]["arguments"] == {"a": "one\n<parameter=b>\ntwo", "b": "three"}


def test_marker_spelled_out_in_ordinary_tokens_is_text():
    assert summary(run(prepare("qwen25"), [(hermes(NOTE_JSON), False)])) == [hermes(NOTE_JSON)]


def test_calls_are_text_when_no_tool_is_offered():
    assert parse(prepare("qwen25", tools=[]), hermes(NOTE_JSON)) == [hermes(NOTE_JSON)]


@pytest.mark.parametrize("name", TWO_CALLS)
def test_name_and_arguments_stream_before_the_call_ends(name):
    parser = prepare(name, markers=False).new_parser()
    *_, start, delta = parser.feed(TWO_CALLS[name].partition("done")[0] + "do")
    assert (type(start), start.name, delta) == (Start, "note", Delta(1, "tool_call", '{"text": "do'))


def test_call_ids_have_the_shape_that_the_format_needs():
    def ids(prompt, name):
        return [event.id for event in run(prompt, units(prompt, encode(TWO_CALLS[name]))) if isinstance(event, Start)]

    assert re.fullmatch("call_[0-9a-f]{24}", ids(prepare("qwen25"), "qwen25")[0])
    assert re.fullmatch("[a-zA-Z0-9]{9}", ids(prepare("mistral"), "mistral")[0])
    past = [Message("assistant", [ToolCall("x", "ping", "")]), Message("tool", [ToolResult("x", "ok")])]
    prompt = model(*FORMATS["kimi_k2"]).prepare(Conversation([say("user", "Go."), *past], TOOLS))
    assert ids(prompt, "kimi_k2") == ["functions.add:1", "functions.note:2"]


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize(
    ("template", "fields", "output", "expected"),
    [
        ("qwen3_5_think", {}, "hm</think>Yes", [("hm",), "Yes"]),
        ("qwen3_5_think", {}, "cut off </thi", [("cut off </thi",)]),
        ("qwen3_5_think", {"template_kwargs": NO_THINKING}, "Yes", ["Yes"]),
        ("qwen3", {}, "<think>\nhm\n</think>\n\n  Yes", [("hm",), "  Yes"]),
        ("qwen3", {}, "Yes, <think> is a tag", ["Yes, <think> is a tag"]),
        ("qwen3", {"separate_reasoning": False}, "<think>\nhm\n</think>\n\nYes", ["<think>\nhm\n</think>\n\nYes"]),
        ("qwen3", {"tools": TOOLS}, "<think>hm\n" + hermes(NOTE_JSON), [("hm",), note("done")]),
        ("qwen3", {"tools": TOOLS, "tool_choice": "required"}, "<think>a<tool_call>b", [("a<tool_call>b",)]),
        (
            "qwen3",
            {"tools": TOOLS, "output_format": OutputFormat("json_object")},
            '{"<tool_call>": 1}',
            ['{"<tool_call>": 1}'],
        ),
        ("mistral_medium_3_5", {}, "[THINK]hm[/THINK]Yes", [("hm",), "Yes"]),
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            [("hm",), "Yes"],
        ),
    ],
)
def test_reasoning_starts_from_the_rendered_prompt(template, fields, output, expected, markers):
    assert parse(model(template, "auto", markers).prepare(ask(**fields)), output, markers) == expected


@pytest.mark.parametrize(("begun", "expected"), [("<think>\nSo", [("a",), "b"]), ("Well,", [" a</think>b"])])
def test_continued_message_decides_whether_the_output_starts_in_reasoning(begun, expected):
    conversation = Conversation([say("user", "Go."), say("assistant", begun)], continue_final_message=True)
    assert parse(model("qwen3").prepare(conversation), " a</think>b") == expected


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("deepseek-r1", "hm</think>Yes", [("hm",), "Yes"]),
        ("deepseek_r1", "<think>hm</think>Yes", [("hm",), "Yes"]),
        ("kimi", "◁think▷hm◁/think▷Yes", [("hm",), "Yes"]),
        ("qwen3", "Yes", ["Yes"]),
        ("minimax-append-think", "hm\n</think>\n\nYes", ["<think>hm\n</think>\n\nYes"]),
        ("minimax_m2_append_think", "<think>hm</think>Yes", ["<think>hm</think>Yes"]),
    ],
)
def test_reasoning_parsers_by_name(name, output, expected):
    parser = model("smollm2").text_parser(None, name)
    assert summary(parser.feed(output) + parser.finish()) == expected


def test_unknown_parser_name_lists_the_known_ones():
    with pytest.raises(RequestError, match="'qwen9' is not one of .*hermes"):
        model("smollm2").text_parser("qwen9")
