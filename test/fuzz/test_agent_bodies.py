"""Damaged bodies of the Responses, Conversations and Messages APIs get a 4xx, or a reply of the SDK's own types."""

import base64
import json

import pydantic
import pytest
from anthropic.types import Message
from openai.types.conversations import ConversationItem
from openai.types.responses import Response

from apis.conftest import TEMPLATE
from apis.support import call
from fuzz.damage import ODD, damage_bytes, damage_json
from serving import Server
from tokenizer_kinds import write_agent_model

ITEM = pydantic.TypeAdapter(ConversationItem)
KINDS = """
    message function_call_output custom_tool_call tool_search_output additional_tools item_reference reasoning
    namespace custom tool_search input_file input_image text document search_result tool_result tool_reference
    tool_addition tool_use user assistant system developer
"""
IN_JSON = [value for value in ODD if not isinstance(value, float) or abs(value) <= 1e308] + KINDS.split()

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FILE = "data:text/plain;charset=utf-8;base64," + base64.b64encode("høy\r\nvann".encode()).decode()
SCRIPT = "«<think>hm</think>So." + call("patch", '{"input": "a"}') + call("tool_search", '{"query": "a"}') + "»"

PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /a/"}}
SAIL = {"type": "function", "name": "sail", "description": "Sails.", "parameters": SCHEMA, "defer_loading": True}
NAMESPACE = {"type": "namespace", "name": "sea", "description": "", "tools": [SAIL]}
ITEMS = [
    {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]},
    {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": FILE}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "a"},
    {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "a"}},
    {"type": "tool_search_output", "call_id": "c1", "execution": "client", "tools": [SAIL]},
    {"type": "function_call", "call_id": "c2", "name": "sail", "namespace": "sea", "arguments": '{"a": 1}'},
    {"type": "custom_tool_call", "call_id": "c3", "name": "patch", "input": "a", "status": "incomplete"},
    {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_file", "file_data": FILE}]},
    {"type": "custom_tool_call_output", "call_id": "c3", "output": "a"},
    {"type": "configuration_update", "reasoning": {}},  # an effort is any word, and is listed as it was sent
]
RESPONSE = {
    "input": ITEMS,
    "tools": [PATCH, {"type": "tool_search", "execution": "client", "parameters": SCHEMA}, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]},
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "truncation": "auto",
    "max_output_tokens": 200,
}

TEXT = {"type": "text", "text": "a"}
DOCUMENTS = [
    {"type": "document", "title": "a", "source": {"type": "base64", "data": FILE.partition(",")[2]}},
    {"type": "document", "context": "a", "source": {"type": "content", "content": [TEXT]}},
    {"type": "search_result", "title": "a", "source": "a", "content": [TEXT]},
]
REFERENCE = {"type": "tool_reference", "tool_name": "sail"}
DEFINITION = {"type": "tool_definition", "definition": {"name": "patch", "input_schema": SCHEMA}}
USE = {"type": "tool_use", "id": "c", "name": "bash", "input": {"a": 1}}
MESSAGE = {
    "messages": [
        {"role": "user", "content": DOCUMENTS},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a", "signature": "a"}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [REFERENCE, *DOCUMENTS]}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": DEFINITION}], "output_config": {"effort": ""}},
        {"role": "user", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "bash"}}]},
    ],
    "tools": [{"type": "bash_20250124", "name": "bash"}, {"name": "sail", "input_schema": {}, "defer_loading": True}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 20},
    "max_tokens": 200,
}


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("scripted"), TEMPLATE)
    with Server(model, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", scripted=True) as server:
        yield server
        assert "Traceback" not in server.log()


def send(server, path, body=None):
    status, reply = server.request(path, body)
    if 400 <= status < 500:
        raise Refused(reply["error"]["message"])
    assert status == 200, reply
    return reply


def differences(sound, damaged):
    """The damaged entries with their paths, to show beside a fault."""
    if isinstance(sound, list) and isinstance(damaged, list) and len(sound) == len(damaged):
        return differences(dict(enumerate(sound)), dict(enumerate(damaged)))
    if isinstance(sound, dict) and isinstance(damaged, dict):
        changed = [key for key in sound if json.dumps(sound[key]) != json.dumps(damaged.get(key, "gone"))]
        return {key: differences(sound[key], damaged.get(key, "gone")) for key in changed}
    return damaged


def test_response(server, rng, rounds, trials):
    for _ in rounds(40):
        body = damage_json(rng, RESPONSE, IN_JSON)
        with trials.of(differences(RESPONSE, body), Refused):
            reply = send(server, "/v1/responses", body | {"instructions": SCRIPT})
            Response.model_validate(reply, strict=True)
            send(server, "/v1/responses/input_tokens", {"previous_response_id": reply["id"], "input": "a"})
    trials.check()


def test_conversation(server, rng, rounds, trials):
    sound = {"items": ITEMS, "metadata": {"a": "b"}}
    for _ in rounds(25):
        body = damage_json(rng, sound, IN_JSON)
        with trials.of(differences(sound, body), Refused):
            conversation = send(server, "/v1/conversations", body)["id"]
            for item in send(server, f"/v1/conversations/{conversation}/items")["data"]:
                ITEM.validate_python(item, strict=True)
            send(server, "/v1/responses", {"conversation": conversation, "input": "«a»"})
    trials.check()


def test_message(server, rng, rounds, trials):
    for _ in rounds(40):
        body = damage_json(rng, MESSAGE, IN_JSON)
        with trials.of(differences(MESSAGE, body), Refused):
            Message.model_validate(send(server, "/v1/messages", body | {"system": SCRIPT}), strict=True)
    trials.check()


def test_text_file(server, rng, rounds, trials):
    pieces = b"% %00 %FF%FE , ; = ;charset=utf-16 ;charset=utf-7 ;charset=rot13 ;charset=undefined +2AA-".split()
    for _ in rounds(60):
        sound = rng.choice([FILE, "data:text/plain,h%C3%B8y"])
        data = damage_bytes(rng, sound.encode(), pieces=pieces).decode(errors="replace")
        with trials.of(data, Refused):
            content = [{"type": "input_file", "file_data": data}]
            send(server, "/v1/responses/input_tokens", {"input": [{"role": "user", "content": content}]})
    trials.check()
