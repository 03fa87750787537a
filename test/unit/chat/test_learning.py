"""Formats, reasoning tags and efforts, as they are learned from a template with no flag."""

import logging
import re

import pytest

from banyan.chat.conversation import Tool
from banyan.chat.model import ChatModel
from banyan.settings.config import ChatConfig, StartupError
from chat.support import PUBLISHED, allows, ask, calls_of, model, parse, summary, template_source, tokenizer
from chat.written import closing_reasoning, written

STRING = {"type": "string"}
EDIT = {
    "file-path": STRING,
    "text": STRING,
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "rows": {"type": "array"},
    "options": {"type": "object"},
}
TOOLS = [Tool("fs.edit", None, {"type": "object", "properties": EDIT}), Tool("ping", None, {"properties": {}})]
TEXTS = ["def f(x):\n    return \"a\\n\" + 'b'  # 雪 <b> & {1: [2]}\n", "", "007", "true", '{"a": 1}', " padded "]
CALLS = [
    {"name": "ping", "arguments": {}},
    {"name": "fs.edit", "arguments": {"file-path": "C:\\new", "count": -3, "ratio": 1.5e-07, "force": False}},
    {"name": "fs.edit", "arguments": {"rows": [1, "a, b", [2], {"k": None}], "options": {"Max-Age": "5s", "on": True}}},
    *({"name": "fs.edit", "arguments": {"text": text, "count": 0}} for text in TEXTS),
]


def read_back(template):
    """Checks every call alone, and two together. Returns whether the template writes calls."""
    prompt = model(template).prepare(ask(tools=TOOLS))
    for calls in [*([call] for call in CALLS), CALLS[1::-1]]:
        text = written(template, TOOLS, calls)
        if text is None:
            return len(calls) > 1
        blocks = parse(prompt, closing_reasoning(prompt) + text)
        assert calls_of(blocks) == calls and len(blocks) == len(calls), text
    return True


@pytest.mark.parametrize("template", PUBLISHED)
def test_published_template_reads_back_its_calls(template):
    assert read_back(template) == (not re.fullmatch(r"cohere2|gemma3?|mistral|smol\w+", template))


@pytest.mark.slow
def test_every_template_of_trl_reads_back_its_calls(trl_templates):
    assert sum(map(read_back, trl_templates.values())) == 147


def made_up(call, before="", between="", after="", opens="", answer="{{ m.content }}", thought=""):
    """A template of no published model."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        f"{{% endif %}}<|stop|>{{% endfor %}}{{% if add_generation_prompt %}}<|assistant|>{opens}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def each(pair, between=""):
    return (
        "{% for k, v in f.arguments | items %}" + pair + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    )


NAME, ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
RAW = "{{ v if v is string else v | tojson }}"
GUARDED = "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v if v is string else v | tojson }}"
NEEDS_REASONING = "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content + '' }}{% endfor %}"
TYPE = "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number else 'object' }}"
NESTING = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v | items %}¤<{{ k }}>{{ xml(x) }}¤</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}¤<li>{{ xml(x) }}¤</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
MADE_UP = {
    "name in a tag": made_up(f"<function={NAME}>{ARGUMENTS}</function>"),
    "name as the key": made_up(f"{{{{ '{{\"' }}}}{NAME}\": {ARGUMENTS}}}", "<|calls|>[", ", ", "]<|done|>"),
    "plain word before a list": made_up("{{ f | tojson }}", " invoke[", ", ", "]"),
    "sorted envelope": made_up("<call>{{ f | tojson(sort_keys=true) }}</call>"),
    "nested envelope": made_up("<call>{{ c | tojson }}</call>"),
    "envelope with its own keys": made_up(
        f'\n    {{"step": "{{{{ loop.index0 }}}}", "action": "{NAME}", "input": {ARGUMENTS}}}',
        "<|ACT|>[",
        ",",
        "\n]<|END|>",
    ),
    "id after the arguments": made_up(
        f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}', "[RUN][", ", ", "]"
    ),
    "id before the name": made_up(
        f"<|call:begin|>{{{{ c.id }}}}<|name|>{NAME}<|args|>{ARGUMENTS}<|call:end|>", "<|calls|>"
    ),
    "lines of JSON": made_up("{{ f | tojson }}\n", "<calls>\n", "", "</calls>"),
    "fenced": made_up(f"<call>{NAME}\n```json\n{ARGUMENTS}\n```</call>", "<calls>", "\n", "</calls>"),
    "prose": made_up(f"Action: {NAME}\nAction Input: {ARGUMENTS}", "", "\n"),
    "attributes": made_up(
        f'<invoke name="{NAME}">\n' + each(f'<parameter name="{{{{ k }}}}">{RAW}</parameter>\n') + "</invoke>\n",
        "\n<x:calls>\n",
        "",
        "</x:calls>",
    ),
    "no group": made_up(f'<function name="{NAME}">' + each(f'<param name="{{{{ k }}}}">{RAW}</param>') + "</function>"),
    "typed values": made_up(
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + each(f'<|open|>argument key="{{{{ k }}}}" type="{TYPE}"<|sep|>{RAW}<|close|>argument<|sep|>')
        + "<|close|>call<|sep|>",
        "<|open|>tools<|sep|>",
        "",
        "<|close|>tools<|sep|>",
    ),
    "JSON values in tags": made_up(
        f"<call>{NAME}<sep>" + each("<k>{{ k }}</k><v>{{ v | tojson }}</v>", "\n") + "</call>"
    ),
    "keys as tags": made_up(
        f"<{NAME}>\n" + each(f"<{{{{ k }}}}>{RAW}</{{{{ k }}}}>\n") + f"</{NAME}>", "<use>", "", "</use>"
    ),
    "nested elements": NESTING
    + made_up(f'¤<run name="{NAME}">{{{{ xml(f.arguments) }}}}¤</run>\n', "¤<use>\n", "", "¤</use>"),
    "guarded text": made_up(f'<run name="{NAME}">' + each(f'<arg name="{{{{ k }}}}">{GUARDED}</arg>') + "</run>"),
    "tools that must be a list": "{% for t in tools %}{% endfor %}" + made_up("<call>{{ f | tojson }}</call>"),
    "reasoning that must be given": NEEDS_REASONING + made_up("<call>{{ f | tojson }}</call>"),
    "generation prompt unasked": made_up("<call>{{ f | tojson }}</call>").replace(
        "if add_generation_prompt", "if true"
    ),
    "bare Python": made_up(f"{NAME}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", "[", ", ", "]"),
    "name in the closing tag": made_up(f"<use:{NAME}>{ARGUMENTS}</use:{NAME}>", "<uses>", "", "</uses>"),
    "recipients": made_up(f"{NAME}\n{ARGUMENTS}", "{{ '>>>' if m.content }}", ">>>", answer="all\n{{ m.content }}")
    .replace("<|{{ m.role }}|>", "<|{{ m.role }}|>{{ '>>>' if m.role == 'assistant' }}")
    .replace("<|assistant|>", "<|assistant|>>>>"),
}


@pytest.mark.parametrize("name", MADE_UP)
def test_format_of_an_unknown_model_is_learned_and_enforced(name):
    template = MADE_UP[name]
    assert read_back(template)
    constraint = model(template).prepare(ask(tools=TOOLS, tool_choice="required")).constraint
    text = written(template, TOOLS, CALLS[1::-1])
    if name == "sorted envelope":  # a grammar puts the name first, which says whose arguments follow
        text = written(template.replace("sort_keys=true", ""), TOOLS, CALLS[1::-1])
    assert allows(constraint, text), text
    assert not allows(constraint, text.replace("-3", "3.5"))


@pytest.mark.parametrize(
    ("template", "output"),
    [
        (made_up("", thought="<x:mull>{{ m.reasoning_content }}</x:mull>\n"), "<x:mull>hm</x:mull>\nYes"),
        (made_up("", thought="<mull>{{ m.reasoning_content }}</mull>", opens="<mull>"), "hm</mull>Yes"),
        (made_up("", opens="<ponder>\n"), "hm</ponder>Yes"),
        (
            made_up("", thought="<|A|>{{ m.reasoning_content }}<|B|>", answer="<|C|>{{ m.content }}<|D|>"),
            "<|A|>hm<|B|><|C|>Yes<|D|>",
        ),
        (
            template_source("inkling").replace("if add_generation_prompt", "if false"),
            "<|message_model|><|content_thinking|>hm<|end_message|><|message_model|><|content_text|>Yes",
        ),
        ("muse_glimmer", " to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>Yes"),
        ("inkling", "<|content_thinking|>hm<|end_message|><|message_model|><|content_text|>Yes<|end_message|>"),
    ],
    ids=range(7),
)
def test_reasoning_tags_and_frames_are_learned(template, output):
    assert parse(model(template).prepare(ask(tools=TOOLS)), output) == [("hm",), "Yes"]


@pytest.mark.parametrize(
    ("template", "fields", "variables"),
    [
        ("qwen3_8", {"reasoning_effort": "high"}, {"reasoning_effort": "xhigh"}),
        ("qwen3_8", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("qwen3_8", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("qwen3_8", {"reasoning_effort": "high", "thinking": False}, {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ("gptoss", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("glm5_2", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"reasoning_effort": "minimal"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"thinking": True}, {"reasoning_effort": "high"}),
        ("muse_glimmer", {"reasoning_effort": "low"}, {"reasoning_strength": "low"}),
        ("nemotron_3_super", {"reasoning_effort": "minimal"}, {"low_effort": True}),
        ("gemma4", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, {"thinking": True}),
        ("deepseekv3_v5", {"thinking": True}, {"thinking": True}),
        ("deepseekv4_1_flash", {"reasoning_effort": "none"}, {"thinking_mode": "chat"}),
    ],
)
def test_effort_takes_the_nearest_level_and_switches_thinking(template, fields, variables):
    def prompt(**fields):
        return model(template).prepare(ask(**fields)).text

    assert prompt(**fields) == prompt(template_kwargs=variables)
    assert prompt(**fields) != prompt() or fields == {"reasoning_effort": "high"}  # which is Qwen3.8's default


def test_request_overrules_the_default_template_variables_and_its_own_overrule_its_effort():
    config = ChatConfig(default_chat_template_kwargs={"enable_thinking": False})
    chat = ChatModel(config, tokenizer(source=template_source("qwen3_8")), 0)

    def thinks(**fields):
        return chat.prepare(ask(**fields)).new_parser().in_reasoning

    assert not thinks()
    assert thinks(template_kwargs={"enable_thinking": True}) and thinks(reasoning_effort="low")
    assert not thinks(reasoning_effort="low", template_kwargs={"enable_thinking": False})
    with pytest.raises(StartupError, match="cannot set `messages`"):
        ChatModel(ChatConfig(default_chat_template_kwargs={"messages": []}), tokenizer(), 0)


def test_log_says_what_was_found_and_warns_when_nothing_was(caplog):
    caplog.set_level(logging.INFO, "banyan.chat.findings")
    model("qwen3_8").findings.log()
    assert "qwen3_coder format, learned from the chat template, and read back" in caplog.text
    assert "between '<think>' and '</think>'. Switches: enable_thinking. Efforts: low, medium, xhigh." in caplog.text
    assert "WARNING" not in caplog.text

    unreadable = model(made_up("<tool_call>{{ f.name }}: " + each("{{ v }}", " ")))
    unreadable.findings.log()
    assert "WARNING" in caplog.text and "no tool-call format that can be read" in caplog.text
    assert "<tools>" in unreadable.prepare(ask(tools=TOOLS)).text


def invocation(group, prefix, attribute=""):
    parameter = f'<{prefix}parameter name="count"{attribute}>6</{prefix}parameter>'
    return f'<{group}>\n<{prefix}invoke name="fs.edit">\n{parameter}\n</{prefix}invoke>\n</{group}>'


@pytest.mark.parametrize(
    ("names", "output"),
    [
        ("deepseekv32 deepseek_v32", invocation("｜DSML｜function_calls", "｜DSML｜", ' string="false"')),
        ("deepseekv4 deepseek_v4", invocation("｜DSML｜tool_calls", "｜DSML｜", ' string="false"')),
        ("deepseekv41 deepseek_v41", invocation("｜DSML｜ calls", "｜DSML｜ ", ' string="false"')),
        ("minimax-m2 minimax_m2", invocation("minimax:tool_call", "")),
        ("muse muse_glimmer", invocation("atem:function_calls", "atem:")),
        ("muse", "<|start|>assistant to=fs.edit<|message|>" + invocation("atem:function_calls", "atem:") + "<|eot|>"),
        (
            "minimax-m3 minimax_m3",
            '<tool_call>\n<invoke name="fs.edit"><count>6</count></invoke>\n</tool_call>'.replace(
                "<", "]<]minimax[>[<"
            ),
        ),
        ("lfm2", "<|tool_call_start|>[fs.edit(count=6)]<|tool_call_end|>"),
        ("lfm2", '<|tool_call_start|>[{"name": "fs.edit", "arguments": {"count": 6}}]<|tool_call_end|>'),
        ("olmo3", "<function_calls>fs.edit(count=6)</function_calls>"),
        ("inkling", 'fs.edit<|content_invoke_tool_json|>{"name":"fs.edit","args":{"count":6}}<|end_message|>'),
        ("apertus", '<|tools_prefix|>[{"fs.edit": {"count": 6}}]<|tools_suffix|>'),
        ("granite", '<|tool_call|>[{"name": "fs.edit", "arguments": {"count": 6}}]'),
        ("phi4_mini_json", 'functools[{"name": "fs.edit", "arguments": {"count": 6}}]'),
        (
            "seed_oss",
            "<seed:tool_call>\n<function=fs.edit>\n<parameter=count>6</parameter>\n</function>\n</seed:tool_call>",
        ),
        (
            "cohere_command4",
            '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "fs.edit", "parameters": {"count": 6}}]<|END_ACTION|>',
        ),
    ],
)
def test_peers_parser_names_read_their_formats(names, output):
    for name in names.split():
        parser = model("smollm2").text_parser(name, None, TOOLS)
        blocks = summary(parser.feed(output) + parser.finish())
        assert calls_of(blocks) == [{"name": "fs.edit", "arguments": {"count": 6}}] and len(blocks) == 1
