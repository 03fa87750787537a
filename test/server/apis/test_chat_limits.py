"""What agents send to /v1/chat/completions at the edges of a context and of Unicode."""

import re

import pytest

CHAT = "/v1/chat/completions"


def user(text):
    return [{"role": "user", "content": text}]


def test_max_tokens_is_lowered_to_what_the_context_has_left(smol):
    words = 1020 - smol.post("/tokenize", messages=user(""))["count"]
    reply = smol.post(CHAT, messages=user(" a" * words), max_tokens=32_000, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (1024, "length")


@pytest.mark.parametrize("words", [1100, 50_000])
def test_overflow_has_the_words_that_clients_look_for(smol, words):
    status, reply = smol.request(CHAT, {"messages": user(" a" * words)})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert re.search(r"maximum context length is 1024 tokens\. Shorten it\.$", reply["error"]["message"])


def test_lone_surrogate_reads_as_a_replacement_character(smol):
    status, cut = smol.request("/tokenize", rb'{"messages": [{"role": "user", "content": "cut \ud83d"}]}')
    assert (status, cut) == (200, smol.post("/tokenize", messages=user("cut \ufffd")))


def test_lone_surrogate_in_a_schema_that_comes_as_text_reads_as_a_replacement_character(smol):
    sampling = {"json_schema": r'{"const": "cut \ud83d"}', "max_new_tokens": 16}
    reply = smol.post("/generate", text="Go.", sampling_params=sampling)
    assert reply["text"] == '"cut \ufffd"'


def test_schema_that_cannot_be_enforced_is_refused_unless_strict_is_false(smol):
    def status(**fields):
        schema = {"name": "tags", "schema": {"type": "array", "uniqueItems": True}, **fields}
        body = {
            "messages": user("Go."),
            "max_tokens": 1,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        return smol.request(CHAT, body)[0]

    assert (status(), status(strict=True), status(strict=False)) == (400, 400, 200)


def test_server_info_and_the_log_say_that_the_template_shows_no_calls(smol):
    found = smol.request("/server_info")[1]["chat_format"]
    assert (found["tool_call_source"], found["tool_call_parser"], found["reasoning_tags"]) == (
        "fallback",
        "smollm2",
        None,
    )
    assert "shows no tool-call format that can be read" in smol.log()
