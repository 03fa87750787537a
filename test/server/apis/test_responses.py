"""/v1/responses through the OpenAI SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response

from apis.support import ITEM, call, events_of, prompt_of
from scripted import FAIL
from serving import Server, wait_until

TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("note", "ping")]
NOTE = '{"text": "Tromsø 雪 </tool_call>"}'


def summary(items):
    return [
        (item.type, item.status, (item.name, item.arguments) if item.type == "function_call" else item.content[0].text)
        for item in items
    ]


CASES = {
    "text": ("Hello 🧭 there", {}, "completed", [("message", "completed", "Hello 🧭 there")]),
    "nothing": ("", {}, "completed", []),
    "reasoning, prose and calls": (
        f"<think>hm</think>On it.{call('note', NOTE)}{call('ping', '{}')}",
        {},
        "completed",
        [
            ("reasoning", "completed", "hm"),
            ("message", "completed", "On it."),
            ("function_call", "completed", ("note", NOTE)),
            ("function_call", "completed", ("ping", "{}")),
        ],
    ),
    "unfinished call": (
        call("ping", "{}") + '<tool_call>\n{"name": "note", "arguments": {"text": "a',
        {},
        "completed",
        [("function_call", "completed", ("ping", "{}")), ("function_call", "incomplete", ("note", '{"text": "a'))],
    ),
    "out of tokens": (
        "<think>a</think>b~~~~~~",
        {"max_output_tokens": 4},
        "incomplete",
        [("reasoning", "completed", "a"), ("message", "incomplete", "b")],
    ),
}


@pytest.mark.parametrize("width", [1, 3, 1000])
@pytest.mark.parametrize(("script", "fields", "status", "expected"), CASES.values(), ids=CASES)
def test_stream_adds_up_to_the_whole_response(server, script, fields, status, expected, width):
    client, body = server.openai(), {"model": "m", "input": f"«{script}»", "tools": TOOLS, **fields}
    whole = Response.model_validate(server.post("/v1/responses", **body, priority=width), strict=True)
    assert (whole.status, summary(whole.output)) == (status, expected)
    assert (whole.incomplete_details is not None) == (status == "incomplete")

    *events, last = events_of(server, **body, priority=width)
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert (last.type, summary(last.response.output), last.response.usage) == (
        f"response.{status}",
        expected,
        whole.usage,
    )
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.response.output
    for item, (_, _, text) in zip(last.response.output, expected):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (text if isinstance(text, str) else text[1])
    assert client.responses.retrieve(last.response.id).to_dict() == last.response.to_dict()

    with client.responses.stream(**body, extra_body={"priority": width}) as stream:
        snapshots = {event.output_index: event.snapshot for event in stream if hasattr(event, "snapshot")}
        if status == "completed":
            assert summary(stream.get_final_response().output) == expected
    assert snapshots == {
        index: text if kind == "message" else text[1]
        for index, (kind, _, text) in enumerate(expected)
        if kind != "reasoning"
    }


def test_usage_counts_reasoning_and_the_stop_token(server):
    usage = server.openai().responses.create(input="«<think>a</think>b»").usage
    prompt = server.post("/tokenize", messages=[{"role": "user", "content": "«<think>a</think>b»"}])["count"]
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 5, prompt + 5)
    assert usage.output_tokens_details.reasoning_tokens == 3


def test_every_shape_of_input_reaches_the_model(server):
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Note it."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it.", "annotations": []}]},
        {"type": "function_call", "call_id": "c1", "name": "note", "arguments": '{"a":1}'},
        {"type": "function_call", "call_id": "c2", "name": "ping", "arguments": ""},
        {"type": "function_call_output", "call_id": "c1", "output": "saved"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "pong"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"role": "user", "content": "Thanks."},
    ]
    assert prompt_of(
        server.openai(), instructions="Rules.", input=items, tools=TOOLS[:1], reasoning={"effort": "low"}
    ) == (
        'TOOL {"name": "note", "parameters": {"type": "object"}}|system: Rules.|system: Be kind.|user: Note it.|'
        'assistant: (hm)On it.[c1 note {"a": 1}][c2 ping {}]|tool c1: saved|tool c2: pong|user: Thanks.|assistant:low'
    )


def test_three_ways_to_go_on_from_a_response_give_one_prompt(server):
    client, question = server.openai(), {"role": "user", "content": "Go."}
    script = f"«<think>hm</think>{call('ping', '{}')}" + '<tool_call>\n{"name": "note", "arguments": {"te»'
    first = client.responses.create(instructions=script, input=[question], tools=TOOLS)
    call_id = first.output[1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "pong"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    # The instructions are not carried over, and the unfinished call is no part of the history.
    expected = f"user: Go.|assistant: (hm)[{call_id} ping {{}}]|tool {call_id}: pong|assistant:"
    assert prompt_of(client, previous_response_id=first.id, input=[result]) == expected
    assert prompt_of(client, input=[question, *first.output, result]) == expected
    assert prompt_of(client, input=[question, *references, result]) == expected


def test_stored_response_lists_its_input_and_outlives_the_one_before_it(server):
    client = server.openai()
    first = client.responses.create(input=f"«<think>a</think>b{call('ping', '{}')}»", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "pong"}
    twins = [{"id": "same", "role": "user", "content": text} for text in ("x", "«y»")]
    second = client.responses.create(previous_response_id=first.id, input=[result, *twins], metadata={"k": "v"})
    client.responses.delete(first.id)
    for attempt in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=first.id):
            attempt(first.id)

    stored = client.responses.retrieve(second.id)
    assert (stored.output_text, stored.previous_response_id, stored.metadata) == ("y", first.id, {"k": "v"})
    listed = client.responses.input_items.list(second.id, order="asc", limit=2)
    items = [ITEM.validate_python(item.to_dict(), strict=True) for item in listed]
    assert [item.type for item in items] == [
        *("message", "reasoning", "message", "function_call", "function_call_output", "message", "message")
    ]
    assert [item.id for item in items[1:4]] == [item.id for item in first.output]
    assert [item.id for item in client.responses.input_items.list(second.id, limit=3)] == [
        item.id for item in items[::-1]
    ]
    assert client.responses.create(previous_response_id=second.id, input="«z»").output_text == "z"


def test_response_that_is_not_stored_cannot_be_continued(server):
    response = server.openai().responses.create(input="«a»", store=False)
    with pytest.raises(openai.NotFoundError, match="store set to false") as refusal:
        server.openai().responses.create(input="b", previous_response_id=response.id, stream=True)
    assert refusal.value.param == "previous_response_id"


def test_function_in_a_namespace_is_called_and_remembered_by_it(server):
    client, tools = server.openai(), [{"type": "namespace", "name": "crm", "description": "", "tools": TOOLS[1:]}]
    body = {"instructions": f"«{call('crm__ping', '{}')}»", "input": "Go.", "tools": tools}
    first = Response.model_validate(server.post("/v1/responses", **body), strict=True)
    assert (first.output[0].namespace, first.output[0].name) == ("crm", "ping")
    assert prompt_of(client, previous_response_id=first.id, tools=tools).count("crm__ping") == 2


def test_failure_in_a_stream_is_told_both_ways(server):
    failed, error = events_of(server, input=f"«abc{FAIL}»")[-2:]
    assert (failed.response.status, failed.response.error.message) == ("failed", "The script failed.")
    assert error.type == "error"
    with pytest.raises(openai.APIError, match="The script failed"):
        list(server.openai().responses.create(input=f"«abc{FAIL}»", stream=True))


def nested(depth):
    return json.loads('{"type": "object", "properties": {"a": ' * depth + "{}" + "}}" * depth)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": "compaction", "id": "x"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "custom_tool_call_output", "output": "x"}]}, "input[0].call_id"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"conversation": "conv_1", "previous_response_id": "resp_1"}, "conversation"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tools": [{"type": "function", "name": "f", "parameters": nested(200)}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "wat"}}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": nested(200)}}}, "text.format"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"metadata": {str(i): "" for i in range(17)}}, "metadata"),
    ],
)
def test_bad_request_names_its_field_before_any_stream(server, fields, param):
    status, reply = server.request("/v1/responses", {"input": "«a»", "stream": True} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_unusable_data_folder_stops_only_what_needs_it(server, tmp_path):
    model, obstacle = server.model, tmp_path / "data"
    obstacle.touch()
    with Server(model, "--file-storage-path", obstacle, scripted=True) as server:
        status, reply = server.request("/v1/responses", {"input": "«a»", "stream": True})
        assert status == 503 and "--file-storage-path" in reply["error"]["message"]
        assert server.openai().responses.create(input="«a»", store=False).output_text == "a"
        obstacle.unlink()
        assert server.openai().responses.create(input="«a»").output_text == "a"


def test_responses_expire_and_a_time_of_zero_stores_none(server, tmp_path):
    with Server(server.model, "--file-storage-path", tmp_path / "a", "--response-ttl", 0.5, scripted=True) as brief:
        response = brief.post("/v1/responses", input="«a»")
        assert response["store"]
        wait_until(lambda: brief.request(f"/v1/responses/{response['id']}")[0] == 404)
    with Server(server.model, "--file-storage-path", tmp_path / "b", "--response-ttl", 0, scripted=True) as forgetful:
        assert not forgetful.post("/v1/responses", input="«a»")["store"]
    assert [folder.name for folder in tmp_path.iterdir()] == ["a"]


class Capital(pydantic.BaseModel):
    city: Literal["Lyon", "Paris"]
    is_big: bool


def test_real_model_fills_a_schema(smol):
    question = "What is the capital of France? Answer in JSON."
    response = smol.openai().responses.parse(input=question, text_format=Capital, temperature=0, max_output_tokens=60)
    assert response.output_parsed.city == "Paris"
    assert Response.model_validate(smol.request(f"/v1/responses/{response.id}")[1]).text.format.name == "Capital"


def test_real_model_makes_a_named_call_and_its_next_turn_is_cached(smol):
    client, tools = smol.openai(), [*TOOLS, openai.pydantic_function_tool(Capital)["function"] | {"type": "function"}]
    settings = {"model": "m", "tools": tools, "temperature": 0, "max_output_tokens": 60}
    with client.responses.stream(
        input="Say hello.", tool_choice={"type": "function", "name": "Capital"}, **settings
    ) as stream:
        first = stream.get_final_response()
    (made,) = first.output
    assert made.name == "Capital" and Capital.model_validate_json(made.arguments)
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "ok"}
    second = client.responses.create(
        previous_response_id=first.id, input=[result], **settings | {"max_output_tokens": 1}
    )
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 64
