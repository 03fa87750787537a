"""/v1/conversations, counting a response's input, and cutting it to fit, through the OpenAI SDK."""

import openai
import pydantic
import pytest
from openai.types.conversations import ConversationItem

from apis.support import call, prompt_of
from serving import Server

ITEM = pydantic.TypeAdapter(ConversationItem)
PING = {"type": "function", "name": "ping", "parameters": {"type": "object"}}


def user(text, **fields):
    return {"type": "message", "role": "user", "content": text, **fields}


def test_responses_read_a_conversation_and_add_to_it(server):
    client = server.openai()
    conversation = client.conversations.create(items=[user("One.")], metadata={"k": "v"})
    script = f"«<think>hm</think>{call('ping', '{}')}»"
    first = client.responses.create(conversation=conversation.id, instructions=script, input="Two.", tools=[PING])
    assert first.conversation.id == conversation.id
    call_id = first.output[1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "pong"}
    client.conversations.items.create(conversation.id, items=[result])
    listed = client.conversations.items.list(conversation.id, order="asc", limit=2)
    items = [ITEM.validate_python(item.to_dict(), strict=True) for item in listed]
    assert [item.type for item in items] == ["message", "message", "reasoning", "function_call", "function_call_output"]

    assert client.conversations.items.retrieve(items[0].id, conversation_id=conversation.id).content[0].text == "One."
    assert client.conversations.items.delete(items[0].id, conversation_id=conversation.id) == conversation
    assert prompt_of(client, conversation={"id": conversation.id}, store=False) == (
        f"user: Two.|assistant: (hm)[{call_id} ping {{}}]|tool {call_id}: pong|assistant:"
    )


def test_empty_fields_that_release_0_1_0_passed_over_are_still_absent(server):
    reply = server.post("/v1/responses", input="«a»", conversation="", allowed_token_ids=[])
    assert (reply["conversation"], reply["output"][0]["content"][0]["text"]) == (None, "a")


def test_items_that_share_an_id_are_all_kept(server):
    client = server.openai()
    conversation = client.conversations.create(items=[user("a", id="same"), user("b", id="same")])
    [added] = client.conversations.items.create(conversation.id, items=[user("c", id="same")]).data
    items = list(client.conversations.items.list(conversation.id, limit=1))
    assert [item.content[0].text for item in items] == ["c", "b", "a"] and items[0].id == added.id


def test_refused_response_adds_nothing_and_a_deleted_conversation_is_gone(server):
    client = server.openai()
    conversation = client.conversations.create()
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.responses.create(conversation=conversation.id, input="a", temperature=-1)
    with pytest.raises(openai.BadRequestError, match=r"items\[1\].content"):
        client.conversations.items.create(conversation.id, items=[user("a"), {"role": "user"}])
    assert client.conversations.items.list(conversation.id).data == []
    client.conversations.update(conversation.id, metadata={"k": "w"})
    assert client.conversations.retrieve(conversation.id).metadata == {"k": "w"}
    assert client.conversations.delete(conversation.id).deleted
    for attempt in (client.conversations.retrieve, client.conversations.delete, client.conversations.items.list):
        with pytest.raises(openai.NotFoundError, match=conversation.id):
            attempt(conversation.id)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.responses.create(conversation=conversation.id, input="a")
    assert refusal.value.param == "conversation"


def test_input_is_counted_as_it_is_then_used(server):
    client = server.openai()
    first = client.responses.create(input="«a»")
    body = {"previous_response_id": first.id, "input": "«b»", "instructions": "Rules.", "tools": [PING]}
    counted = client.responses.input_tokens.count(**body)
    assert counted.input_tokens == client.responses.create(**body).usage.input_tokens > first.usage.input_tokens


def test_truncation_keeps_the_instructions_the_question_and_whole_calls(server):
    items = [{"role": "developer", "content": "Rules."}, user("Old."), {"role": "assistant", "content": "Aye."}]
    items.append(user("Question."))
    for number in range(12):
        items.append({"type": "function_call", "call_id": f"c{number}", "name": "ping", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": "~" * 1000})
    with Server(server.model, "--tool-call-parser", "hermes", "--context-length", 4096, scripted=True) as small:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
            small.openai().responses.create(input=items, max_output_tokens=100)
        start = prompt_of(small.openai(), input=items, truncation="auto", max_output_tokens=100)
    # Cuts lie after every third result, and three results fit.
    assert start.startswith("system: Rules.|user: Question.|assistant: [c9 ping {}]|tool c9: ~")


@pytest.mark.slow
def test_truncated_conversation_keeps_its_cached_prefix_from_turn_to_turn(smol):
    client = smol.openai()
    items = []
    usages = []
    for number in range(44):
        items += [user(f"Question {number} is about the tide."), {"role": "assistant", "content": "It is rising."}]
        if number >= 38:
            body = {"input": [*items, user("And now?")], "truncation": "auto", "max_output_tokens": 200}
            usages.append(client.responses.create(**body, extra_body={"regex": "a"}).usage)
    assert client.responses.input_tokens.count(input=items).input_tokens > 1024
    assert all(400 < usage.input_tokens <= 1024 - 200 for usage in usages)
    assert sum(usage.input_tokens_details.cached_tokens > 0.8 * usage.input_tokens for usage in usages) >= 4
