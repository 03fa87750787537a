"""No request's cost is unbounded, and none keeps the server from its other clients. `-s` shows the figures."""

import base64
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from banyan.frontend.json_limits import MARKS, MAX_STRINGS, USUAL_SIZE
from limits.costs import MB, measure
from serving import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
LONGEST_GAP = 0.25
BASE64 = base64.b64encode(random.Random(0).randbytes(3 * MB)).decode()
STOPS = [f"{number:x>1024}" for number in range(32)]
BIASES = dict.fromkeys(range(320), 1)
WORDS = [f"w{number}" for number in range(1024)]
LONG_WORDS = [f"{number:~>128}" for number in range(1024)]


def prompts(count, length=1):
    return [[number % 300] * length for number in range(count)]


def many(count, **fields):
    return {"prompt": prompts(count), "max_tokens": 1} | fields


def native(count, params, **fields):
    return {"input_ids": prompts(count), "sampling_params": {"max_new_tokens": 1} | params} | fields


def nested(depth):
    """A body whose JSON is so deep."""
    return b'{"prompt": [1], "max_tokens": 1, "unknown": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def processed(count):
    return many(count, custom_logit_processor="upside_down", custom_params={"a": "x" * (65536 - 9)})


JUST_PAST = {
    "logprobs": (CHAT, HELLO | {"n": 128, "max_tokens": 1017, "logprobs": True, "top_logprobs": 128}, "16,777,216"),
    "logprobs of many prompts": (COMPLETIONS, many(4096, max_tokens=32, logprobs=128), "16,777,216"),
    "logprobs to no limit": (
        CHAT,
        HELLO | {"n": 32, "max_tokens": None, "logprobs": True, "top_logprobs": 128},
        "16,7",
    ),
    "prompt logprobs": (COMPLETIONS, many(1, prompt=prompts(4, 32515), prompt_logprobs=128), "16,777,216"),
    "named logprobs": (
        GENERATE,
        native(1, {"n": 128, "max_new_tokens": 1017}, return_logprob=True, token_ids_logprob=list(range(128))),
        "16,777,216",
    ),
    "prompt tokens": (COMPLETIONS, many(1, prompt=prompts(3, 21846), n=128), "8,388,608"),
    "hidden states": (GENERATE, native(1, {"n": 128, "max_new_tokens": 2048}, return_hidden_states=True), "16,777,216"),
    "grammars": (COMPLETIONS, many(4096, guided_choice=[f"{number:0>29}" for number in range(1024)]), "134,217,728"),
    "stops": (COMPLETIONS, many(257, stop=STOPS), "8,388,608"),
    "stop patterns": (COMPLETIONS, many(262, stop_regex="a{1000}"), "262,144"),
    "biases": (COMPLETIONS, many(3277, logit_bias=BIASES), "1,048,576"),
    "bad words": (COMPLETIONS, many(257, bad_words=WORDS), "262,144"),
    "tokens of bad words": (COMPLETIONS, many(17, bad_words=LONG_WORDS), "4,194,304"),
    "embeddings": (GENERATE, {"input_embeds": [[0] * 64] * 2049, "sampling_params": {"n": 128}}, "16,777,216"),
    "n": (COMPLETIONS, many(1, n=129), "from 1 to 128"),
    "choices": (COMPLETIONS, many(241, n=17), "at most 4,096 choices, and has 4,097"),
    "a long stop": (COMPLETIONS, many(1, stop="x" * 1025), "at most 1,024 characters"),
    "stop ids": (COMPLETIONS, many(1, stop_token_ids=list(range(257))), "at most 256 ids"),
    "request_id": (CHAT, HELLO | {"request_id": "x" * 1025}, "1,024"),
    "model": (CHAT, HELLO | {"model": "x" * 1025}, "1,024"),
    "depth": (COMPLETIONS, nested(1025), "depth"),
    "brackets": (COMPLETIONS, {"prompt": "[" * 200_000}, "more than 200,000 opening"),
    "colons": (COMPLETIONS, {"prompt": ":" * 400_000}, "more than 400,000 colons"),
    "strings": (COMPLETIONS, {"prompt": ["\\"] * 800_000}, "more than 800,000 strings"),
    "commas": (COMPLETIONS, {"prompt": "," * 2_200_001}, "more than 2,200,000 commas"),
    "parameters": (COMPLETIONS, processed(513), "33,554,432"),
    "an id in each chunk": (CHAT, HELLO | {"rid": "x" * 1025}, "1,024"),
    "a salt for each prompt": (GENERATE, native(4096, {}, cache_salt="x" * MB, extra_key="x"), "256"),
    "ids for each prompt": (GENERATE, native(4096, {}, return_logprob=True, token_ids_logprob=[1] * 100_000), "128"),
    "base64": (COMPLETIONS, many(1, prompt=BASE64), "maximum context length"),
    "base64 of zeros": (
        CHAT,
        HELLO | {"messages": [{"role": "user", "content": "A" * 4 * MB}]},
        "maximum context length",
    ),
    "base64 that is counted first": (COMPLETIONS, many(1, prompt="A" * MB), "more than 32,768 tokens"),
}


@pytest.mark.parametrize("name", JUST_PAST)
def test_request_just_past_a_limit_is_refused_quickly_and_cheaply(server, name):
    path, body, words = JUST_PAST[name]
    cost = measure(server, path, body)
    print(f"{name}: {cost}")
    assert cost.seconds < 1 and cost.memory < 100 * MB and cost.longest_gap < LONGEST_GAP
    assert cost.status == 400 and words in cost.start.decode()


def test_json_as_deep_as_the_limit_is_read(server):
    assert server.request(COMPLETIONS, nested(1024))[0] == 200


@pytest.mark.parametrize("persistence", ["keep-alive", "close"])
def test_body_one_byte_past_its_limit_is_refused(server, persistence):
    content = json.dumps(many(1)).encode()
    assert server.request(COMPLETIONS, content.ljust(32 << 20))[0] == 200
    headers = {"Content-Type": "application/json", "Connection": persistence}
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        connection.request("POST", COMPLETIONS, content.ljust((32 << 20) + 1), headers)
        response = connection.getresponse()
        assert response.status == 413 and b"--max-body-bytes" in response.read()


@pytest.mark.slow
def test_session_past_the_limit_is_refused_until_one_is_closed(server):
    names = [str(number) for number in range(4096)]
    for name in names:
        server.post("/open_session", session_id=name)
    assert server.request("/open_session", {"session_id": "more"})[0] == 429
    for name in names:
        server.post("/close_session", session_id=name)
    server.post("/open_session", session_id="more")


def test_output_without_a_limit_is_fitted_to_the_limit_on_logprobs(server):
    body = HELLO | {"n": 16, "max_tokens": None, "logprobs": True, "top_logprobs": 128, "stop_regex": "(?s)."}
    assert len(server.post(CHAT, **body)["choices"]) == 16
    status, error = server.request(CHAT, body | {"max_tokens": 8129})
    assert (status, error["param"]) == (400, "top_logprobs")


def chat_logprobs(tokens, **fields):
    return HELLO | {"n": 16, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 128} | fields


def test_million_logprobs_take_less_memory_than_their_reply(server):
    body = many(1, prompt=prompts(16, 485), echo=True, logprobs=128, return_tokens_as_token_ids=True)
    cost = measure(server, COMPLETIONS, body)
    print(f"a million logprobs: {cost}")
    assert cost.status == 200 and cost.reply_bytes > 30 * MB
    assert cost.memory < 100 * MB and cost.longest_gap < LONGEST_GAP


# Each gives a request for a share of its limit. A CPU would take minutes to generate all the logprobs that are allowed,
# so the first two ask for a million at most, and the next two reach the limit by scoring prompts.
JUST_UNDER = {
    "logprobs": lambda share: (CHAT, chat_logprobs(int(125 * share), n=64)),
    "streamed logprobs": lambda share: (CHAT, chat_logprobs(int(125 * share), n=64, stream=True)),
    "prompt logprobs": lambda share: (COMPLETIONS, many(1, prompt=prompts(int(260 * share), 500), prompt_logprobs=128)),
    "native logprobs": lambda share: (
        GENERATE,
        native(1, {}, return_logprob=True, top_logprobs_num=128, logprob_start_len=0)
        | {"input_ids": prompts(int(260 * share), 500)},
    ),
    "prompt tokens": lambda share: (
        COMPLETIONS,
        many(1, prompt=prompts(int(32 * share), 2048), n=128, return_token_ids=True),
    ),
    "hidden states": lambda share: (
        GENERATE,
        native(1, {}, return_hidden_states=True) | {"input_ids": prompts(int(512 * share), 511)},
    ),
    "choices": lambda share: (
        COMPLETIONS,
        many(int(4096 * share), stream=True, stream_options={"continuous_usage_stats": True}),
    ),
    "grammars": lambda share: (
        COMPLETIONS,
        many(int(3800 * share), guided_choice=[f"{number:0>29}" for number in range(1024)]),
    ),
    "stops": lambda share: (COMPLETIONS, many(int(256 * share), stop=STOPS, max_tokens=50, logit_bias={"87": 100})),
    "stop patterns": lambda share: (COMPLETIONS, many(int(261 * share), stop_regex="a{1000}", max_tokens=20)),
    "biases": lambda share: (COMPLETIONS, many(int(3276 * share), logit_bias=BIASES)),
    "bad words": lambda share: (COMPLETIONS, many(int(256 * share), bad_words=WORDS)),
    "tokens of bad words": lambda share: (COMPLETIONS, many(int(15 * share), bad_words=LONG_WORDS)),
    "parameters": lambda share: (COMPLETIONS, processed(int(512 * share))),
}
FLAT_MEMORY = 100 * MB  # for a request whose reply is small


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", JUST_UNDER)
def test_just_under_a_limit_costs_grow_no_faster_than_the_reply(server, name):
    usual, large = (measure(server, *JUST_UNDER[name](share)) for share in (0.1, 1))
    print(f"{name}: {usual}\n{'at ten times':>{len(name)}}: {large}")
    assert usual.status == large.status == 200, large.start
    growth = large.reply_bytes / usual.reply_bytes
    assert large.seconds < 2 * growth * max(usual.seconds, 0.05)
    assert large.memory < max(FLAT_MEMORY, 2 * large.reply_bytes)
    assert large.longest_gap < LONGEST_GAP


def large_bodies():
    """Each has as many values of one kind as the limits on JSON allow."""
    containers, keys, values = (limit - 100 for _, limit in MARKS.values())
    strings = MAX_STRINGS - 100
    schema = {"enum": [1] * values}
    return {
        "base64": (CHAT, HELLO | {"unknown": "QUJD" * (USUAL_SIZE // 4 - 100)}),
        "text": (COMPLETIONS, {"prompt": "the tide " * (USUAL_SIZE // 9 - 100)}),
        "emoji": (COMPLETIONS, {"prompt": "🧭" * (USUAL_SIZE // 12 - 100)}),
        "token ids": (COMPLETIONS, {"prompt": [299] * values}),
        "strings": (COMPLETIONS, {"prompt": ["ab"] * strings}),
        "strings and numbers": (COMPLETIONS, {"prompt": ["ab"] * strings + [299] * (values - strings)}),
        "parts": (CHAT, HELLO | {"messages": [{"role": "user", "content": [{"text": "a"}] * containers}]}),
        "blocks": ("/v1/messages", HELLO | {"system": [{"type": "text", "text": "a"}] * (containers - 100)}),
        "items": ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 49_000}),
        "keys": (CHAT, HELLO | {"logit_bias": dict.fromkeys(range(keys), 1)}),
        "a schema": (CHAT, HELLO | {"json_schema": schema}),
        "a tool": (CHAT, HELLO | {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}),
        "images": (GENERATE, {"text": "a", "image_data": ["a"] * strings}),
    }


def assert_body_pauses_nobody(server, name, path, body):
    cost = measure(server, path, json.dumps(body).encode().ljust(USUAL_SIZE))
    print(f"{name}: {cost}")
    assert cost.status in (200, 400) and cost.longest_gap < LONGEST_GAP


def test_message_of_many_parts_pauses_nobody(server):
    assert_body_pauses_nobody(server, "parts", *large_bodies()["parts"])


@pytest.mark.slow
@pytest.mark.parametrize("index", range(13))
def test_large_body_pauses_nobody(server, index):
    name, request = list(large_bodies().items())[index]
    assert_body_pauses_nobody(server, name, *request)


@pytest.mark.slow
def test_large_item_for_a_conversation_pauses_nobody(server):
    path = f"/v1/conversations/{server.post('/v1/conversations')['id']}/items"
    parts = [{"type": "input_text", "text": "a"}] * 199_000
    assert_body_pauses_nobody(server, "a conversation's item", path, {"items": [{"role": "user", "content": parts}]})


def test_clients_that_wait_for_one_slow_schema_delay_no_other(server):
    """The processes that try grammars are suspended, so the schema takes for as long as the test likes."""
    trials = [child for child in server.process.children() if child.cmdline()[-1].endswith("trial.py")]
    assert trials
    with ThreadPoolExecutor(40) as pool:
        try:
            for trial in trials:
                trial.suspend()
            waiting = [pool.submit(server.post, CHAT, **HELLO, regex="slow") for _ in range(40)]
            for _ in range(20):
                server.post(CHAT, **HELLO)
            server.post(CHAT, **HELLO, regex="a")  # whose grammar is cached
            assert not any(each.done() for each in waiting)
        finally:
            for trial in trials:
                trial.resume()
    assert all("slow".startswith(each.result()["choices"][0]["message"]["content"]) for each in waiting)


@pytest.mark.slow
def test_many_different_slow_schemas_delay_no_new_grammar(server):
    """Each would take more than its 5 s. A new grammar is built before the first of them is refused."""

    def trial_seconds():
        trials = [child for child in server.process.children() if child.cmdline()[-1].endswith("trial.py")]
        return sum(sum(trial.cpu_times()[2:4]) for trial in trials)  # of the forks that have ended

    before = trial_seconds()
    with ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(server.request, CHAT, HELLO | {"regex": "a?" * (49_000 + i)}) for i in range(4)]
        wait_until(lambda: trial_seconds() > before + 0.2)
        server.post(CHAT, **HELLO, regex="new")
        assert not any(each.done() for each in slow)
    for status, reply in (each.result() for each in slow):
        assert status == 400 and "over 5 s to compile" in reply["error"]["message"]
