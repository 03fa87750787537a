"""A bad request gets a 400 that names its field, and nobody else notices."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from banyan.frontend.json_limits import excess
from checkpoints import VOCAB_SIZE

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
SOUND = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    GENERATE: {"text": "Hi", "sampling_params": {"max_new_tokens": 2}},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/parse_function_call": {"text": "Hi", "tool_call_parser": "hermes"},
    "/separate_reasoning": {"text": "Hi", "reasoning_parser": "qwen3"},
}
BAD_SAMPLING = [
    ("temperature", -1, "from 0 to 100"),
    ("temperature", "hot", "number"),
    ("top_p", 1.5, "from 0 to 1"),
    ("top_k", -2, "from -1"),
    ("min_p", 2, "from 0 to 1"),
    ("frequency_penalty", 1e300, "from -2 to 2"),
    ("repetition_penalty", 0, "from 0.01 to 2"),
    ("n", 1_000_000, "from 1 to 128"),
    ("n", True, "integer"),
    ("stop", ["x"] * 33, "at most 32"),
    ("stop", "x" * 2000, "at most 1,024"),
    ("stop_token_ids", [VOCAB_SIZE], "0 to 319"),
    ("logit_bias", {str(VOCAB_SIZE): 1}, "0 to 319"),
    ("logit_bias", {"the": 1}, "token ids"),
    ("logit_bias", {"1": 1e39}, "-100 to 100"),
    ("regex", "(ab", ""),
    ("json_schema", "{", "not valid JSON"),
    ("stop_regex", "a*", "matches an empty text"),
    ("stop_regex", "a(?=b)", "RE2 cannot compile"),
    ("stop_regex", "a{1000}b{1000}", "more than 1,024 instructions"),
    ("allowed_token_ids", [VOCAB_SIZE], "0 to 319"),
    ("bad_words", [" "], "blank"),
    ("bad_words", ["x"] * 1025, "at most 1,024"),
    ("use_beam_search", True, "not supported"),
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD = [
    *((path, {name: value}, name, hint) for path in (CHAT, COMPLETIONS) for name, value, hint in BAD_SAMPLING),
    *((GENERATE, {"sampling_params": {n: value}}, f"sampling_params.{n}", hint) for n, value, hint in BAD_SAMPLING),
    (COMPLETIONS, {"prompt": None}, "prompt", "required"),
    (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": [[1], [VOCAB_SIZE]]}, "prompt", "0 to 319"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt", "0 to 319"),
    (COMPLETIONS, {"prompt": [1] * 32769}, "prompt", "32,769 tokens, and this model's maximum context length is 30000"),
    (COMPLETIONS, {"prompt": "a b " * 500_000}, "prompt", "maximum context length is 30000 tokens"),
    (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "prompt", "at most 4,096"),
    (COMPLETIONS, {"prompt": [1], "max_tokens": 30000}, "max_tokens", "30,001 tokens"),
    (COMPLETIONS, {"max_tokens": -1}, "max_tokens", "from 0"),
    (COMPLETIONS, {"min_tokens": 3}, "min_tokens", "from 0 to 2"),
    (COMPLETIONS, {"seed": 2**80}, "seed", "integer"),
    (COMPLETIONS, {"priority": 2**63}, "priority", "from"),
    (COMPLETIONS, {"logprobs": VOCAB_SIZE + 1}, "logprobs", "from 0 to 128"),
    (COMPLETIONS, {"best_of": 2}, "best_of", "equal"),
    (COMPLETIONS, {"regex": "a", "ebnf": "b"}, "ebnf", "Send one"),
    (COMPLETIONS, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "supported"),
    (CHAT, {"messages": []}, "messages", "at least one"),
    (CHAT, {"messages": SOUND[CHAT]["messages"] * 20_001}, "messages", "at most 20,000"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]", "an object"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role", "required"),
    (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role", "'assistant'"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
    (CHAT, {"messages": [{"role": "user", "content": 3}]}, "messages[0].content", "string or a valid list"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "only text"),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", "from 0"),
    (CHAT, {"logprobs": True, "top_logprobs": VOCAB_SIZE + 1}, "top_logprobs", "from 0 to 128"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs", "needs `logprobs`"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", ""),
    (CHAT, {"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name", "required"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "required"),
    (GENERATE, {"input_ids": [1]}, "text", "either"),
    (GENERATE, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens", "not a known field"),
    (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params", "2 values for 1 prompts"),
    (GENERATE, {"return_logprob": True, "logprob_start_len": 9}, "logprob_start_len", "from 0 to 2"),
    (GENERATE, {"return_logprob": True, "token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob", "0 to 319"),
    ("/detokenize", {"tokens": [-1]}, "tokens", "0 to 319"),
    ("/parse_function_call", {"tool_call_parser": "morse"}, "tool_call_parser", "morse"),
    ("/separate_reasoning", {"reasoning_parser": "morse"}, "reasoning_parser", "morse"),
]


@pytest.mark.parametrize(("path", "fields", "param", "hint"), BAD, ids=[f"{case[0]} {case[2]}" for case in BAD])
def test_bad_field_is_named_before_any_stream_starts(tiny, path, fields, param, hint):
    status, reply = tiny.request(path, SOUND[path] | {"stream": True} | fields)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)
    assert hint in reply["error"]["message"]


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "json_schema": ' + b'{"items":' * 5000 + b"{}" + b"}" * 5001, "not valid JSON"),
        (b'{"prompt": "a", "json_schema": ' + b'{"items":' * 1000 + b"{}" + b"}" * 1001, ""),
        (b'{"prompt": [' + b"[1]," * 300_000 + b"[1]]}", "200,000 opening"),
        (b'{"prompt": "a", "logit_bias": {' + b'"":1,' * 400_000 + b'"1":1}}', "400,000 colons"),
        (b'{"prompt": "a", "json_schema": "[' + b"\\u005b]," * 200_000 + b'1]"}', "`json_schema` has more than"),
    ],
    ids=range(9),
)
def test_malformed_body(tiny, content, hint):
    status, reply = tiny.request(COMPLETIONS, content)
    assert status == 400 and hint in reply["error"]["message"]


def test_escapes_hide_no_values_in_the_arguments_of_a_past_call(tiny):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [' + "[];" * 200_000 + "1]}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "b"}]
    content = json.dumps({"messages": messages}).replace("[];", "\\u005b],").encode()
    status, reply = tiny.request(CHAT, content)
    assert status == 400 and "past call 'a' to 'f' have more than 200,000" in reply["error"]["message"]


def test_limits_on_values_grow_only_beyond_the_usual_size_of_a_body():
    assert excess(b"," * 2_200_000) is None
    assert excess((b"," * 2_200_001).ljust(32 << 20)) == "more than 2,200,000 commas"
    assert excess((b"," * 4_400_000).ljust(64 << 20)) is None
    assert excess(b'"' + rb"\"" * 2_000_000 + b'"') is None  # quotes in a text are no strings
    assert excess(b"," * (64 << 20)) == "more than 4,400,000 commas"


def test_body_with_a_byte_order_mark_and_null_fields_reads_like_a_clean_one(tiny):
    body = SOUND[COMPLETIONS] | dict.fromkeys(["n", "stop", "stream", "logit_bias", "suffix", "echo"]) | {"novel": 1}
    assert tiny.request(COMPLETIONS, json.dumps(body).encode("utf-8-sig"))[0] == 200


@pytest.mark.filterwarnings("ignore:deprecated")
def test_sdk_reads_our_errors(tiny):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.openai().completions.create(model="", prompt=[1] * 30001)
    assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.APIStatusError, match="--max-body-bytes") as refusal:
        tiny.openai().completions.create(model="", prompt="a" * (5 << 20))
    assert refusal.value.status_code == 413
    with pytest.raises(openai.NotFoundError, match="GET /v1/nothing"):
        tiny.openai().get("/nothing", cast_to=object)


def test_odd_values_never_fail_the_server_or_change_a_neighbour(tiny):
    odd = [None, True, -1, 0, 1, 2**63, 1e-45, 1e308, "", "a", [], [0], [""], [[]], [{}], {}, {"a": []}, {"1": -100}]
    document, rng = tiny.request("/openapi.json")[1], random.Random(0)
    neighbour = {"prompt": "The tide", "seed": 0, "max_tokens": 300, "ignore_eos": True}
    alone = tiny.post(COMPLETIONS, **neighbour)["choices"]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(tiny.post, COMPLETIONS, **neighbour)
        for path, sound in SOUND.items():
            name = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            for field in document["components"]["schemas"][name.rpartition("/")[2]]["properties"]:
                for value in rng.sample(odd, 8) if field != "max_tokens" else odd[1:]:
                    with tiny.open(path, sound | {field: value}) as response:
                        assert response.status in (200, 400), (path, field, value, response.read())
        assert beside.result()["choices"] == alone
