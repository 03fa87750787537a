"""What Claude Code and other agents add to /v1/messages: deferred tools, built-in tools and richer results."""

import base64

import anthropic
import pytest
from anthropic.types import ModelInfo, ThreadUnsupportedRequestErrorDetails

from apis.support import MIRROR
from banyan.api.anthropic.request import MessagesBody

FIND = {"name": "find", "input_schema": {"type": "object"}}
SAIL = {"name": "sail", "description": "Sets sail.", "input_schema": {"type": "object"}, "defer_loading": True}
QUESTION = {"role": "user", "content": "Go."}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": {}}]}
PDF = {"type": "document", "source": {"type": "base64", "data": base64.b64encode(b"%PDF-1.7").decode()}}


def prompt_of(server, *messages, **fields):
    reply = server.anthropic().messages.create(
        model="claude", max_tokens=4000, messages=list(messages), **fields, extra_body=MIRROR
    )
    return reply.content[0].text


def result(*content, beside=(), **fields):
    block = {"type": "tool_result", "tool_use_id": "c1", "content": list(content), **fields}
    return {"role": "user", "content": [block, *beside]}


def test_referenced_tool_is_described_in_the_result_and_the_prefix_stays(server):
    before = prompt_of(server, QUESTION, tools=[FIND])
    assert prompt_of(server, QUESTION, tools=[FIND, SAIL]) == before
    found = result(*({"type": "tool_reference", "tool_name": name} for name in ("sail", "gone")))
    after = prompt_of(server, QUESTION, CALL, found, tools=[SAIL, FIND])
    assert after.startswith(before)
    assert '{"name": "sail", "description": "Sets sail.", "parameters": {"type": "object"}}' in after
    assert "The tool gone is not available." in after


def test_tool_that_is_found_twice_is_described_once(server):
    found = result({"type": "tool_reference", "tool_name": "sail"})
    prompt = prompt_of(server, QUESTION, CALL, found, CALL, found, tools=[SAIL, FIND])
    assert prompt.count("Sets sail.") == 1 and "sail is available, as described above" in prompt


def test_blocks_of_tools_that_anthropic_ran_are_passed_over(server):
    output = {"type": "code_execution_result", "stdout": "4", "stderr": "", "return_code": 0, "content": []}
    blocks = [
        {"type": "server_tool_use", "id": "s1", "name": "code_execution", "input": {"code": "2 + 2"}},
        {"type": "code_execution_tool_result", "tool_use_id": "s1", "content": output},
        {"type": "mcp_tool_use", "id": "m1", "name": "tide", "server_name": "port", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m1", "content": [{"type": "text", "text": "High."}]},
        {"type": "text", "text": "Done."},
    ]
    prompt = prompt_of(server, QUESTION, {"role": "assistant", "content": blocks}, QUESTION)
    assert prompt == "user: Go.|assistant: Done.|user: Go.|assistant:"


def test_thread_is_not_continued_without_its_history(server):
    create = server.anthropic().beta.messages.create
    body = {"model": "claude", "max_tokens": 5, "messages": [QUESTION]}
    first = create(**body, thread={"type": "create"})
    with pytest.raises(anthropic.BadRequestError, match="whole conversation") as refusal:
        create(**body, thread={"type": "continue", "previous_message_id": first.id})
    ThreadUnsupportedRequestErrorDetails.model_validate(refusal.value.body["error"]["details"])


def test_deferred_tool_is_listed_if_nothing_could_find_it(server):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    plain = prompt_of(server, QUESTION, tools=[FIND, SAIL | {"defer_loading": False}])
    assert "Sets sail." in plain and prompt_of(server, QUESTION, tools=[hosted, FIND, SAIL]) == plain


def test_tools_are_added_and_removed_in_place(server):
    def change(kind, name):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": name}}]}

    before = prompt_of(server, QUESTION, tools=[FIND, SAIL]).removesuffix("assistant:")
    changes = change("tool_addition", "sail"), change("tool_removal", "find")
    after = prompt_of(server, QUESTION, *changes, tools=[FIND, SAIL])
    assert after.startswith(before) and "Sets sail." in after and "find is no longer available" in after
    with pytest.raises(anthropic.BadRequestError, match="names 'find'"):
        prompt_of(server, QUESTION, *changes, tools=[FIND, SAIL], tool_choice={"type": "tool", "name": "find"})


def test_bash_and_the_editor_are_described_to_the_model(server):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": "edit"}]
    prompt = prompt_of(server, QUESTION, tools=tools)
    assert all(f'"{word}"' in prompt for word in ("bash", "restart", "edit", "str_replace", "old_str", "view_range"))
    assert "undo_edit" not in prompt


def test_search_results_and_a_failed_status_reach_the_model(server):
    hit = {"type": "search_result", "title": "Tides", "source": "almanac", "content": [{"type": "text", "text": "4 m"}]}
    prompt = prompt_of(server, {"role": "user", "content": [hit]}, CALL, result(hit, status="failed"))
    shown = "Tides\nSource: almanac\n4 m"
    assert prompt == f"user: {shown}|assistant: [c1 find {{}}]|tool c1: Error: {shown}|assistant:"


def test_pdf_that_a_tool_read_does_not_end_the_conversation(server):
    with pytest.raises(anthropic.BadRequestError, match="is a PDF"):
        prompt_of(server, {"role": "user", "content": [PDF]})
    assert prompt_of(server, QUESTION, CALL, result(PDF, beside=[PDF])).count("cannot be shown") == 2


@pytest.mark.parametrize(
    ("text", "role"),
    [("Tool loaded.", "system"), ("<system-reminder>Hurry.</system-reminder>\n", "system"), ("Stop.", "user")],
)
def test_only_the_users_own_words_beside_a_result_are_a_user_turn(server, text, role):
    prompt = prompt_of(server, QUESTION, CALL, result(beside=[{"type": "text", "text": text}]))
    assert prompt.endswith(f"|{role}: {text}|assistant:")


def test_past_arguments_are_spaced_as_models_write_them():
    call = {"type": "tool_use", "id": "c1", "name": "find", "input": {"at": "Tromsø", "days": [1, 2]}}
    body = MessagesBody.parse({"messages": [QUESTION, {"role": "assistant", "content": [call]}, result()]})
    assert body.conversation().messages[1].blocks[0].arguments == '{"at": "Tromsø", "days": [1, 2]}'


def test_reply_names_the_model_that_was_asked_for(server):
    body = {"model": "claude-opus-5", "max_tokens": 5, "messages": [QUESTION]}
    with server.anthropic().messages.stream(**body) as stream:
        assert stream.get_final_message().model == server.anthropic().messages.create(**body).model == "claude-opus-5"


def test_models_are_listed_with_anthropics_fields(server):
    [model] = server.anthropic().models.list()
    card = ModelInfo.model_validate(server.request("/v1/models")[1]["data"][0])
    assert (card.id, card.display_name, card.max_input_tokens) == (model.id, server.model, 1 << 20)
    assert card.created_at.timestamp() == server.openai().models.list().data[0].created
