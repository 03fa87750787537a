"""/v1/messages through the Anthropic SDK."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from scripted import FAIL

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("note", "ping")]
NOTE = {"text": "Tromsø 雪 </tool_call>", "big": 2**70}
BILLING = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={};"


def asking(text, **fields):
    return {"model": "claude", "max_tokens": 2000, "messages": [{"role": "user", "content": text}], **fields}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


def summary(message):
    blocks = [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence


def prompt_of(server, **fields):
    mirror = {"chat_template_kwargs": {"mirror": True}}
    return server.anthropic().messages.create(**asking("Hi.", **fields), extra_body=mirror).content[0].text


CASES = {
    "text": ("Hello 🧭 there", {}, ([("text", "Hello 🧭 there")], "end_turn", None)),
    "nothing": ("", {}, ([], "end_turn", None)),
    "stop sequence": ("go END!x", {"stop_sequences": ["END!"]}, ([("text", "go ")], "stop_sequence", "END!")),
    "out of tokens": ("a~~~~", {"max_tokens": 1}, ([("text", "a")], "max_tokens", None)),
    "thinking, prose and calls": (
        f"hm</think>On it.{call('note', NOTE)}{call('ping', {})}",
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        ([("thinking", "hm"), ("text", "On it."), ("note", NOTE), ("ping", {})], "tool_use", None),
    ),
}


@pytest.mark.parametrize("width", [1, 3, 1000])
@pytest.mark.parametrize(("script", "fields", "expected"), CASES.values(), ids=CASES)
def test_stream_adds_up_to_the_whole_message(server, script, fields, expected, width):
    client, body = server.anthropic(), asking(f"«{script}»", tools=TOOLS, **fields)
    whole = Message.model_validate(server.post("/v1/messages", **body, priority=width), strict=True)
    assert summary(whole) == expected
    with client.messages.stream(**body, extra_body={"priority": width}) as stream:
        rebuilt = stream.get_final_message()
    assert (summary(rebuilt), rebuilt.usage.to_dict()) == (expected, whole.usage.to_dict())
    signatures = [[b.signature for b in message.content if b.type == "thinking"] for message in (whole, rebuilt)]
    assert signatures[0] == signatures[1] and all(signatures[0])

    raw = client.messages.create(**body, stream=True, extra_body={"priority": width})
    events = [EVENT.validate_python(event.to_dict(), strict=True) for event in raw]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * len(whole.content),
        "message_delta",
        "message_stop",
    ]
    assert events[0].message.usage.input_tokens == whole.usage.input_tokens


def test_unfinished_call_is_not_repaired_and_the_one_before_it_is_kept(server):
    body = asking("«" + call("ping", {}) + '<tool_call>\n{"name": "note", "arguments": {"a": 1, "b": "c»', tools=TOOLS)
    assert summary(server.anthropic().messages.create(**body)) == ([("ping", {})], "tool_use", None)
    events = server.anthropic().messages.create(**body, stream=True)
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta" and event.index == 1]
    assert "".join(pieces) == '{"a": 1, "b": "c'


def test_every_shape_of_content_reaches_the_model(server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    document = {
        "type": "document",
        "title": "Title",
        "source": {"type": "text", "media_type": "text/plain", "data": "Doc."},
    }
    said = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "opaque"},
        text("On it."),
        {"type": "tool_use", "id": "c1", "name": "note", "input": {"a": 1}},
        {"type": "tool_use", "id": "c2", "name": "ping", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [text("saved")]},
        {"type": "tool_result", "tool_use_id": "c2", "content": "timeout", "is_error": True},
        text("Thanks."),
    ]
    turns = [("user", [document]), ("user", "Note it."), ("assistant", said), ("user", results), ("system", "Hurry.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    fields = {"system": [text("Rules."), text("More.")], "tools": TOOLS[:1], "output_config": {"effort": "low"}}
    assert prompt_of(server, messages=messages, **fields) == (
        'TOOL {"name": "note", "parameters": {"type": "object"}}|system: Rules.\n\nMore.|user: Title\nDoc.\n\nNote it.|'
        'assistant: (hm)On it.[c1 note {"a": 1}][c2 ping {}]|tool c1: saved|tool c2: Error: timeout|user: Thanks.|'
        "system: Hurry.|assistant:low"
    )


def test_final_assistant_message_is_continued(server):
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, messages=messages) == "user: Hi.|assistant: Well,"


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ([{"type": "text", "text": BILLING.format(1)}, {"type": "text", "text": "Rules."}], "system: Rules.|"),
        (BILLING.format(1) + "\nRules.", "system: Rules.|"),
        (BILLING.format(1), ""),
        ("Explain " + BILLING.format(1), f"system: Explain {BILLING.format(1)}|"),
    ],
)
def test_only_a_leading_billing_line_is_dropped(server, system, expected):
    assert prompt_of(server, system=system) == expected + "user: Hi.|assistant:"


def test_failure_in_a_stream_raises(server):
    with pytest.raises(anthropic.APIStatusError, match="The script failed"):
        list(server.anthropic().messages.create(**asking(f"«abc{FAIL}»"), stream=True))


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"max_tokens": -1}, "`max_tokens` must be"),
        ({"messages": []}, "`messages` must hold"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "`messages[0].role`"),
        (user(IMAGE), "`messages[0].content[0]` is an image"),
        (user({"type": "tool_use", "id": "c", "name": "f", "input": {}}), "is 'tool_use'"),
        (user({"type": "document", "source": {"type": "file", "file_id": "x"}}), "content[0].source"),
        (user({"type": "text"}), "`messages[0].content[0].text` is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0].type`"),
        ({"tools": [{"name": "f"}]}, "`tools[0].input_schema` is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "`tool_choice.name` is required"),
        ({"tool_choice": {"type": "any"}}, "no tool to call"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "`thinking.budget_tokens`"),
        ({"stop_sequences": ["x"] * 33}, "`stop_sequences`"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "wat"}}}}, "wat"),
    ],
)
def test_bad_request_is_refused_in_anthropics_shape_before_any_stream(server, fields, words):
    status, reply = server.request("/v1/messages", asking("«a»", stream=True) | fields)
    error = ErrorResponse.model_validate(reply, strict=True).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_claude_codes_requests_hit_the_cache_and_are_counted_exactly(smol):
    def request(cch):
        system = [{"type": "text", "text": text} for text in (BILLING.format(cch), "You answer briefly. " * 60)]
        thinking = {"type": "enabled", "budget_tokens": 31999}
        question = [{"role": "user", "content": "What is the capital of France?"}]
        return {"model": "claude", "system": system, "messages": question, "thinking": thinking}

    client, extra = smol.anthropic(), {"temperature": 0, "stop_sequences": ["."]}
    first = client.beta.messages.create(**request("aaaaa"), max_tokens=32000, extra_body=extra)
    with client.beta.messages.stream(**request("bbbbb"), max_tokens=32000, extra_body=extra) as stream:
        second = stream.get_final_message()
    assert "Paris" in first.content[0].text and second.content[0].text == first.content[0].text
    count = client.messages.count_tokens(**request("ccccc")).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == count > 240
    assert second.usage.input_tokens <= 64  # at most the last page


def test_full_context_ends_the_reply_and_a_longer_prompt_is_refused_but_counted(smol):
    client = smol.anthropic()

    def count(words):
        return client.messages.count_tokens(model="claude", messages=asking(" a" * words)["messages"]).input_tokens

    words = 1022 - (count(10) - 10)
    message = client.messages.create(**asking(" a" * words), extra_body={"ignore_eos": True})
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 1032 tokens > 1024 maximum"):
        client.messages.create(**asking(" a" * (words + 10)))
    assert count(words + 10) == 1032


class Capital(pydantic.BaseModel):
    city: Literal["Lyon", "Paris"]


def test_real_model_fills_a_schema_and_makes_a_named_call(smol):
    client, greedy = smol.anthropic(), {"temperature": 0}
    body = asking("What is the capital of France? Answer in JSON.", max_tokens=60)
    assert client.messages.parse(**body, output_format=Capital, extra_body=greedy).parsed_output == Capital(
        city="Paris"
    )
    tools = [*TOOLS, {"name": "capital", "input_schema": Capital.model_json_schema() | {"additionalProperties": False}}]
    message = client.messages.create(
        **body, tools=tools, tool_choice={"type": "tool", "name": "capital"}, extra_body=greedy
    )
    assert summary(message) == ([("capital", {"city": "Paris"})], "tool_use", None)
