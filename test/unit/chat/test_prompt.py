import json
import re

import pytest

from banyan.chat.conversation import Conversation, Message, Reasoning, Text, Tool, ToolCall, ToolResult
from banyan.chat.model import ChatModel
from banyan.protocol.messages import RequestError
from banyan.settings.config import ChatConfig, StartupError
from chat.support import PUBLISHED, SAMPLES, TOOLS, ask, backend, model, say, template_source, tokenizer

CHAT = [("system", "Be brief."), ("user", "Hi ø"), ("assistant", "Hello."), ("user", "Add.")]
CALL = ToolCall("abc123def", "add", '{"a": 1, "b": -2}')
LOOP = [say("user", "Add."), Message("assistant", [CALL]), Message("tool", [ToolResult(CALL.id, "-1")])]


def reference(template, messages, **options):
    from transformers import PreTrainedTokenizerFast

    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    oracle = PreTrainedTokenizerFast(tokenizer_object=backend(), bos_token="<s>", eos_token="</s>")
    return oracle.apply_chat_template(messages, chat_template=template_source(template), tokenize=False, **options)


def plain(chat):
    return [{"role": role, "content": text} for role, text in chat]


def render(template, messages, tools=(), **fields):
    return model(template).prepare(Conversation(messages, list(tools), **fields)).text


@pytest.mark.parametrize("template", PUBLISHED)
def test_plain_chat_renders_as_in_transformers(template):
    chat = CHAT[1:] if template == "gemma" else CHAT  # it refuses a system message
    messages = plain(chat)
    if template == "smolvlm":
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for arguments in {}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}:
        ours = render(template, [say(*turn) for turn in chat], template_kwargs=arguments)
        assert ours == reference(template, messages, **arguments)


@pytest.mark.parametrize(
    ("template", "key"),
    [
        *((name, "reasoning_content") for name in ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1"]),
        *((name, "reasoning_content") for name in ["mistral_medium_3_5", "glm4moe", "glm4_7", "gemma4"]),
        ("gptoss", "thinking"),
    ],
)
def test_tool_loop_renders_as_in_transformers(template, key):
    call = {"id": CALL.id, "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": -2}}}
    messages = [
        *plain(CHAT),
        {"role": "assistant", "content": "", key: "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "-1", "tool_call_id": CALL.id, "name": "add"},
    ]
    ours = [*(say(*turn) for turn in CHAT), Message("assistant", [Reasoning("Hm."), CALL]), LOOP[-1]]
    for count in 4, 4, 2:  # again with the same tools, and then with others
        assert render(template, ours, TOOLS[:count]) == reference(template, messages, tools=SAMPLES["tools"][:count])
        assert render(template, LOOP[:1], TOOLS[:count]) == reference(
            template, plain(CHAT[-1:]), tools=SAMPLES["tools"][:count]
        )


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "smollm2", "gptoss", "mistral"])
def test_continued_message_renders_as_in_transformers(template):
    chat = [("user", "Count."), ("assistant", "One, ")]
    ours = render(template, [say(*turn) for turn in chat], continue_final_message=True)
    assert ours == reference(template, plain(chat), continue_final_message=True)


@pytest.mark.parametrize("template", [*PUBLISHED, "flat"])
def test_everything_in_a_conversation_reaches_the_model(template):
    calls = [ToolCall(f"call_{i}", "note", json.dumps({"text": f"W{i}W"})) for i in (5, 6)]
    messages = [
        say("developer", "W0W"),
        say("system", "W1W"),
        say("user", "W2W"),
        say("user", "W3W"),
        Message("assistant", [Text("W4W"), *calls]),
        Message("user", [ToolResult("call_6", "W7W"), ToolResult("call_5", "W8W")]),
        say("assistant", "W9W"),
        say("user", "W10W"),
        say("system", "W11W"),
    ]
    text = render(template, messages, [*TOOLS, Tool("undescribed"), Tool("described", "W12W")])
    wanted = set(range(13)) - ({4} if template == "gptoss" else set())  # to it, that is reasoning of an earlier turn
    assert sorted(map(int, re.findall(r"W(\d+)W", text))) == sorted(wanted)
    assert "seats" in text and "undescribed" in text


def test_template_with_no_place_for_tools_gets_them_as_text():
    text = render("smollm2", [say("system", "Be brief."), *LOOP], TOOLS)
    system, rest = text.split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.loads(re.search("<tools>(.*)</tools>", system)[1]) == SAMPLES["tools"]
    assert rest.startswith(
        "<|im_start|>user\nAdd.<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>[{"name": "add", "arguments": {"a": 1, "b": -2}}]</tool_call><|im_end|>\n'
        "<|im_start|>user\nThe call to add returned:\n-1<|im_end|>"
    )


def test_described_schema_begins_with_its_type():
    text = render("smollm2", LOOP[:1], [Tool("f", None, {"properties": {}, "type": "object"})])
    assert '"parameters": {"type": "object", "properties": {}}' in text


def test_template_that_shows_calls_but_no_tools_keeps_its_own_format():
    text = render("deepseekv3_v3", LOOP, TOOLS)
    assert "<tools>" in text and "<tool_call>" not in text
    assert f"<｜tool▁sep｜>add\n```json\n{CALL.arguments}\n```" in text


def test_template_that_looks_up_a_calls_tool_always_gets_the_real_tools():
    render("looks_up", LOOP[:1], TOOLS)
    assert render("looks_up", LOOP, TOOLS).endswith("-1 is known")


def test_developer_is_system_unless_the_template_names_it():
    assert render("qwen3", [say("developer", "A"), *LOOP]) == render("qwen3", [say("system", "A"), *LOOP])


def test_past_ids_take_the_shape_that_mistral_needs():
    messages = [
        LOOP[0],
        Message("assistant", [ToolCall("call_x", "ping", "")]),
        Message("tool", [ToolResult("call_x", "")]),
    ]
    source = "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]"
    source += (
        "{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    text = ChatModel(ChatConfig(), tokenizer(source=source), 0).prepare(Conversation(messages)).text
    assert re.search(r"\[CALL_ID\]([a-zA-Z0-9]{9})\[ARGS\]\{\}\1 ", text)


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (Conversation([]), "at least one message"),
        (Conversation(LOOP[:2], continue_final_message=True), "cannot be continued"),
        (ask(template_kwargs={"chat_template": "x"}), "cannot be a template argument"),
        (ask(template_kwargs={"reasoning_effort": "odd"}), "template refused this conversation: reasoning_effort"),
    ],
)
def test_bad_conversations_are_refused(conversation, message):
    with pytest.raises(RequestError, match=message):
        model("mistral_medium_3_5").prepare(conversation)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"),
        ("llama-2", "<s>[INST] <<SYS>>\nA\n<</SYS>>\n\nB [/INST]"),
        ("mistral", "<s>[INST] A\n\nB [/INST]"),
        (
            "llama-3",
            "<s><|start_header_id|>system<|end_header_id|>\n\nA<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
            "B<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_built_in_templates(name, expected):
    prompt = model("qwen3", chat_template=name).prepare(Conversation([say("system", "A"), say("user", "B")]))
    assert prompt.text == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_template_file_as_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "template.jinja"
    path.write_text(template_source("qwen3"), encoding, newline="\r\n")
    chosen = model("smollm2", chat_template=str(path))
    assert chosen.prepare(Conversation(LOOP, TOOLS)).text == render("qwen3", LOOP, TOOLS)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"tool_call_parser": "odd"}, "--tool-call-parser: 'odd' is not one of"),
        ({"reasoning_parser": "odd"}, "--reasoning-parser: 'odd' is not one of"),
        ({"chat_template": "odd"}, "neither a file"),
        ({"constrained_json_whitespace_pattern": "x"}, "only spaces"),
    ],
)
def test_bad_settings_stop_the_start(setting, message):
    with pytest.raises(StartupError, match=message):
        ChatModel(ChatConfig(**setting), tokenizer(), 0)
