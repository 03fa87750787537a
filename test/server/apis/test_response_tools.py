"""The tools and the reasoning of /v1/responses, in the shapes that Codex and the SDKs use."""

import json

import pytest
from openai.types.responses import Response

from apis.support import ITEM, call, events_of, prompt_of

PING = {"type": "function", "name": "ping", "parameters": {"type": "object"}}
SAIL = {"type": "function", "name": "sail", "description": "Sets sail.", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {"type": "object"}}
QUESTION = {"role": "user", "content": "Go."}
AWKWARD = '*** "a"\n\t\\d é 🧭 </tool_call>'


def grammar(syntax, definition):
    return PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


@pytest.mark.parametrize("width", [1, 1000])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": AWKWARD}), AWKWARD),
        (json.dumps({"input": AWKWARD, "more": "x"}, ensure_ascii=False, indent=1), AWKWARD),
        (json.dumps({"patch": AWKWARD}), AWKWARD),
        ('{"input": "cut \\ud83d!"}', "cut \ufffd!"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_custom_call_streams_its_raw_input(server, arguments, expected, width):
    events = events_of(server, input=f"«{call('patch', arguments)}»", tools=[PATCH], priority=width)
    [item] = events[-1].response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", expected)
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == events[-3].input == expected
    if width == 1 and arguments.startswith('{"input"'):
        assert len(deltas) > 2


def test_custom_call_and_its_output_are_remembered_in_their_namespace(server):
    client = server.openai()
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [grammar("regex", "[a-z]+")]}]
    script = "«" + call("patch", '{"input": "abc"}') + "»"
    first = Response.model_validate(server.post("/v1/responses", instructions=script, input="Go.", tools=tools))
    [made] = first.output
    assert (made.namespace, made.name, made.input) == ("functions", "patch", "abc")
    output = [{"type": "input_text", "text": "done"}, {"type": "input_audio", "audio_url": "data:,"}]
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": output}
    prompt = prompt_of(client, input=[QUESTION, made, result], tools=tools)
    assert "Edits a file.\\n\\n`input` must match this regular expression:\\n[a-z]+" in prompt
    assert f'[{made.call_id} patch {{"input": "abc"}}]|tool {made.call_id}: done\n[input_audio cannot be' in prompt


@pytest.mark.parametrize(
    ("syntax", "definition", "words"),
    [
        ("lark", "start: missing", "does not define 'missing'"),
        ("lark", "%import os.path\nstart: /a/", "'os'"),
        ("lark", 'start: "a" start', "allows no text"),
        ("lark", "start: " + "(" * 5000, "nested too deeply"),
        ("regex", "(?<=a)b", "'patch'"),
        ("regex", None, "definition` is required"),
    ],
)
def test_grammar_that_cannot_be_enforced_is_refused(server, syntax, definition, words):
    status, reply = server.request("/v1/responses", {"input": "a", "tools": [grammar(syntax, definition)]})
    assert status == 400 and words in reply["error"]["message"]


def test_number_of_grammars_is_limited(server):
    tools = [grammar("regex", f"a{number}") | {"name": f"t{number}"} for number in range(65)]
    status, reply = server.request("/v1/responses", {"input": "a", "tools": tools})
    assert status == 400 and "different grammars" in reply["error"]["message"]


def test_grammars_of_stored_turns_count_towards_the_limit(server):
    tools = [grammar("regex", f"a{number}") | {"name": f"t{number}"} for number in range(65)]
    conversation = server.post("/v1/conversations", items=[{"type": "additional_tools", "tools": tools[:64]}])
    items = [{"type": "additional_tools", "tools": tools[64:]}, QUESTION]
    status, reply = server.request("/v1/responses", {"conversation": conversation["id"], "input": items})
    assert status == 400 and "different grammars" in reply["error"]["message"]


def test_output_that_no_call_asked_for_reaches_the_model(server):
    output = {"type": "function_call_output", "name": "tide", "output": "High water."}
    assert "High water." in prompt_of(server.openai(), input=[QUESTION, output])


def test_real_model_is_held_to_a_custom_tools_grammar(smol):
    tool = grammar("lark", 'start: "SET " KEY "=\\"" DIGIT~3 "\\"" LF\nKEY: "tide"\n%import common (DIGIT, LF)')
    choice = {"type": "custom", "name": "patch"}
    response = smol.openai().responses.create(input="Hi.", tools=[tool], tool_choice=choice, max_output_tokens=60)
    [made] = response.output
    assert made.input[:10] + made.input[13:] == 'SET tide=""\n' and made.input[10:13].isdigit()


def test_hosted_tools_and_their_calls_are_left_out(server):
    client = server.openai()
    hosted = [{"type": "web_search_preview"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
    items = [QUESTION, {"type": "web_search_call", "id": "ws_1", "status": "completed"}]
    # Nothing could find a deferred tool, so it is listed.
    given = prompt_of(client, input=items, tools=[*hosted, PING | {"defer_loading": True}])
    assert given == prompt_of(client, input="Go.", tools=[PING])


def test_additional_tools_are_listed_at_first_and_described_in_place_later(server):
    client = server.openai()
    opening = [{"type": "additional_tools", "role": "developer", "tools": [PING]}, QUESTION]
    assert prompt_of(client, input=opening) == prompt_of(client, input="Go.", tools=[PING])
    earlier = [*opening, {"role": "assistant", "content": "Aye."}, QUESTION]
    later = [*earlier, {"type": "additional_tools", "role": "developer", "tools": [SAIL]}]
    before, after = prompt_of(client, input=earlier), prompt_of(client, input=later)
    assert after.startswith(before.removesuffix("assistant:")) and "Sets sail." in after


def test_search_loads_a_tool_without_changing_the_prefix(server):
    client = server.openai()
    boats = {"type": "namespace", "name": "boats", "description": "", "tools": [SAIL | {"defer_loading": True}]}
    tools = [SEARCH, boats]
    before = prompt_of(client, input="Go.", tools=tools)
    assert "tool_search" in before and "sail" not in before
    script = "«" + call("tool_search", '{"query": "boat"}') + "»"
    first = events_of(server, instructions=script, input="Go.", tools=tools)[-1].response
    [search] = first.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "boat"})

    found = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id, "tools": [boats]}
    after = prompt_of(client, previous_response_id=first.id, input=[found], tools=tools)
    assert after.startswith(before) and '{"name": "boats__sail", "description": "Sets sail."' in after
    second = client.responses.create(
        instructions=f"«{call('boats__sail', '{}')}»",
        previous_response_id=first.id,
        input=[found],
        tools=[SEARCH],
        tool_choice={"type": "function", "name": "boats__sail"},
    )
    assert (second.output[0].namespace, second.output[0].name) == ("boats", "sail")
    listed = client.responses.input_items.list(second.id, order="asc")
    kinds = [ITEM.validate_python(item.to_dict(), strict=True).type for item in listed]
    assert kinds == ["message", "tool_search_call", "tool_search_output"]


def test_reasoning_comes_back_through_whichever_field_a_client_keeps(server):
    thought = "Tromsø first."
    body = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "store": False}
    events = events_of(server, input=f"«<think>{thought}</think>Aye.»", **body)
    item = events[-1].response.output[0].to_dict()
    deltas = [event.delta for event in events if event.type == "response.reasoning_summary_text.delta"]
    assert "".join(deltas) == item["summary"][0]["text"] == thought
    for field in ("content", "summary", "encrypted_content"):
        kept = {"type": "reasoning", "summary": [], field: item[field]}
        prompt = prompt_of(server.openai(), input=[QUESTION, kept, {"role": "assistant", "content": "Aye."}, QUESTION])
        assert f"assistant: ({thought})Aye." in prompt, field


def test_agents_messages_and_changes_of_effort_reach_the_model(server):
    content = [{"type": "encrypted_content", "encrypted_content": "Count."}]
    items = [
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ]
    prompt = prompt_of(server.openai(), input=items, reasoning={"effort": "high"})
    assert prompt == "user: Message from /root to /root/a:\nCount.|assistant:low"
