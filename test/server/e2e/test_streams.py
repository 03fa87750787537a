"""The shape of chat streams, on a scheduler that says what the prompt scripts."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
import tokenizers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from scripted import FAIL, WAIT
from serving import Server, read_events, wait_until
from tokenizer_kinds import train, write_model

CHAT = "/v1/chat/completions"
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant: {{ '<think>' if enable_thinking }}{{ reasoning_effort }}"
)
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("note", "ping")
]
NOTE, PING = ("note", '{"text": "Tromsø 雪 </tool_call>"}'), ("ping", "{}")


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def asking(script, **fields):
    return {"model": "", "messages": [{"role": "user", "content": f"«{script}»"}], "tools": TOOLS, **fields}


@pytest.fixture(scope="module")
def backend():
    backend = tokenizers.Tokenizer.from_str(train("gpt2").to_str())
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return backend


@pytest.fixture(scope="module")
def server(tmp_path_factory, backend):
    model = write_model(tmp_path_factory.mktemp("scripted"), backend, chat_template=TEMPLATE)
    with Server(model, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", scripted=True) as server:
        yield server


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = [getattr(message, name, None) for name in ("reasoning_content", "reasoning")]
    assert reasoning[0] == reasoning[1] and message.role == "assistant"
    return reasoning[0], message.content, calls, choice.finish_reason


def accumulate(chunks):
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return state.current_completion_snapshot


THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
CASES = [
    ("so 3 <", {}, (None, "so 3 <", [], "stop")),
    ("", {}, (None, "", [], "stop")),
    (call(*PING), {}, (None, None, [PING], "tool_calls")),
    ("On it." + call(*NOTE) + call(*PING), {}, (None, "On it.", [NOTE, PING], "tool_calls")),
    ("hm</think>Yes", THINKING, ("hm", "Yes", [], "stop")),
    ("hm</think>" + call(*PING), THINKING, ("hm", None, [PING], "tool_calls")),
    ("hm, so</think>Yes", THINKING | {"stream_reasoning": False}, ("hm, so", "Yes", [], "stop")),
    ("hm</think>Yes", THINKING | {"include_reasoning": False}, (None, "Yes", [], "stop")),
    ("hm</think>Yes", THINKING | {"separate_reasoning": False}, (None, "hm</think>Yes", [], "stop")),
    ("hm", THINKING | {"max_tokens": 1}, ("h", "", [], "length")),
    ("go END!x", {"stop": "END!"}, (None, "go ", [], "stop")),
]


@pytest.mark.parametrize(("script", "fields", "expected"), CASES)
@pytest.mark.parametrize("tokens_a_step", [1, 3, 1000])
def test_sdk_rebuilds_the_whole_reply_from_any_chunking(server, script, fields, expected, tokens_a_step):
    body = asking(script, priority=tokens_a_step, n=2, **fields)
    whole = ChatCompletion.model_validate(server.post(CHAT, **body))
    streamed = accumulate(server.stream(CHAT, **body, stream_options={"include_usage": True}))
    assert [summary(choice) for choice in whole.choices + streamed.choices] == [expected] * 4
    assert streamed.usage == whole.usage


@pytest.mark.parametrize("tokens_a_step", [1, 1000])
def test_role_comes_first_and_a_call_is_named_once(server, tokens_a_step):
    chunks = server.stream(CHAT, **asking(call(*NOTE) + call(*PING), priority=tokens_a_step))
    first, *middle, last = [chunk["choices"][0] for chunk in chunks]
    assert first["delta"]["role"] == "assistant" and (last["delta"], last["finish_reason"]) == ({}, "tool_calls")
    assert all(len(entry["delta"]["tool_calls"]) == 1 and not entry["finish_reason"] for entry in middle)
    entries = [entry["delta"]["tool_calls"][0] for entry in middle]
    openings = [entry for entry in entries if "id" in entry or "name" in entry["function"]]
    assert [(entry["index"], entry["function"]["name"]) for entry in openings] == [(0, "note"), (1, "ping")]
    assert entries[0] is openings[0] and openings[0]["id"] != openings[1]["id"]
    assert tokens_a_step == 1 or entries == openings


def test_call_that_is_cut_off_keeps_the_one_before_and_ends_with_length(server, backend):
    script = call(*PING) + call(*NOTE)
    limit = len(backend.encode(script, add_special_tokens=False)) - 8
    [choice] = ChatCompletion.model_validate(server.post(CHAT, **asking(script, max_tokens=limit))).choices
    _, content, calls, reason = summary(choice)
    assert (content, calls[0], reason) == (None, PING, "length")


@pytest.mark.parametrize("tokens_a_step", [1, 4, 1000])
def test_reasoning_tokens_are_counted_up_to_the_closing_marker(server, backend, tokens_a_step):
    thought = "the tide, 雪, " * 20 + "</think>"
    usage = server.post(CHAT, **asking(thought + "Yes it is", priority=tokens_a_step, **THINKING))["usage"]
    expected = len(backend.encode(thought, add_special_tokens=False))
    assert usage["completion_tokens_details"]["reasoning_tokens"] == usage["reasoning_tokens"] == expected


def test_history_and_template_arguments_reach_the_prompt(server):
    past = {"id": "1", "type": "function", "function": {"name": "note", "arguments": '{"a":1}'}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": None, "tool_calls": [past]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "3"}]})
    tokens = server.post("/tokenize", messages=messages, tools=TOOLS, reasoning_effort="high")["tokens"]
    text = server.post("/detokenize", tokens=tokens, skip_special_tokens=False)["text"]
    assert text.endswith('"arguments": {"a": 1}}</tool_call></s><s>tool: 3</s><s>assistant: <think>high')


def test_parsing_routes(server):
    text = "On it." + call(*PING) + call(*NOTE) + call(*NOTE)[:-30]
    calls = [
        {"tool_index": i, "name": name, "parameters": arguments} for i, (name, arguments) in enumerate([PING, NOTE])
    ]
    assert server.post("/parse_function_call", text=text, tools=TOOLS) == {"normal_text": "On it.", "calls": calls}
    reply = server.post("/separate_reasoning", text="hm</think>Yes", reasoning_parser="deepseek-r1")
    assert reply == {"reasoning_text": "hm", "text": "Yes"}


def test_failure_after_the_headers_is_an_error_event(server):
    with pytest.raises(openai.APIError, match="The script failed"):
        list(server.openai().chat.completions.create(**asking("so far" + FAIL), stream=True))
    assert server.request(CHAT, asking("so far" + FAIL))[0] == 500


def test_silent_stream_is_kept_alive_with_comments(server):
    with server.open(CHAT, asking(WAIT, stream=True)) as response:
        assert b": keep-alive\n" in response


def send_raw(server, path, body):
    content, address = json.dumps(body).encode(), urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_aborts_all_its_choices_and_not_its_namesake(server, stream):
    def count(word):
        return server.log().count(word)

    server.post(CHAT, **asking("Anything left by another test ends before this does."))
    took, aborted = count("Took"), count("Aborted")
    with send_raw(server, CHAT, asking("so" + WAIT, rid="job1")):
        with send_raw(server, CHAT, asking("so" + WAIT, rid="job1", n=3, stream=stream)):
            wait_until(lambda: count("Took") == took + 2)
        wait_until(lambda: count("Aborted") >= aborted + 3)
        assert server.post(CHAT, **asking("hi", rid="job1"))["choices"][0]["message"]["content"] == "hi"
        assert count("Aborted") == aborted + 3
    wait_until(lambda: count("Aborted") == aborted + 4)


def test_client_that_stops_reading_delays_nobody_and_loses_nothing(server):
    script = "the tide " * 2000  # with its logprobs, far more than the sockets' buffers hold
    body = asking(script, stream=True, n=16, logprobs=True, top_logprobs=1, priority=200)
    with server.open(CHAT, body) as stalled:
        assert server.post(CHAT, **asking("hi " * 200))["choices"][0]["message"]["content"] == "hi " * 200
        entries = [chunk["choices"][0] for chunk in read_events(stalled)]
    assert "".join(entry["delta"].get("content") or "" for entry in entries if entry["index"] == 15) == script
