"""Speculation changes nothing but the speed: SmolLM2 in float32 over HTTP, against plain decoding."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.heads import LAYOUTS, write_head
from serving import SMOL, Server, read_events, wait_until

HIDDEN, VOCAB = 576, 49152
KEY = "operator"
TOKENS, RUN = 16, 32  # of an answer, and of one that must outlast a pause
ON_CPU = ("--device", "cpu", "--dtype", "float32")
LIMITS = ("--chunked-prefill-size", 64, "--page-size", 4, "--max-total-tokens", 2048)

# Texts that repeat themselves, so that NGRAM and a head with a few steps of training both have drafts accepted.
COLOURS = "red, green, blue, yellow, red, green, blue, yellow, red,"
COUNTING = "one two three four five one two three four five one"
LONG = "The cat sat on the mat, and the dog sat on the log. " * 5 + "The cat"  # more than a chunk
SCHEMA = {
    "type": "object",
    "properties": {"colours": {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 3}},
    "required": ["colours"],
    "additionalProperties": False,
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 7}
PENALTIES = {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.1}
COMPLETIONS = {
    "greedy": {"prompt": COLOURS},
    "seeded": {"prompt": COUNTING, **SAMPLED},
    "penalties": {"prompt": COLOURS, **PENALTIES},
    "seeded penalties": {"prompt": COUNTING, **SAMPLED, **PENALTIES},
    "bias": {"prompt": COLOURS, "logit_bias": {"4461": -100}},  # " blue"
    "logprobs": {"prompt": COUNTING, "logprobs": 2},
    "stop": {"prompt": COLOURS, "stop": ["llow, re"]},
    "n": {"prompt": COLOURS, "n": 2, **SAMPLED, "temperature": 1.2},
    "chunked": {"prompt": LONG},
    "schema": {
        "prompt": '{"colours": ["red", "green", "red"]}\n',
        "response_format": {"type": "json_schema", "json_schema": {"name": "colours", "schema": SCHEMA}},
        "max_tokens": 24,
    },
}


def complete(server, **fields):
    return server.post(
        "/v1/completions", **{"model": SMOL, "temperature": 0, "max_tokens": TOKENS, "return_token_ids": True} | fields
    )


def generate(server, text, tokens=TOKENS):
    params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return server.post("/generate", text=text, sampling_params=params)


def call_tool(server):
    fields = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    reply = server.post("/v1/chat/completions", model=SMOL, messages=messages, max_tokens=48, **fields)
    return [call["function"] for call in reply["choices"][0]["message"]["tool_calls"]]


def answers(server):
    """All at once, so that the features meet in a batch."""
    with ThreadPoolExecutor(len(COMPLETIONS) + 1) as pool:
        calls = pool.submit(call_tool, server)
        replies = {name: pool.submit(complete, server, **fields) for name, fields in COMPLETIONS.items()}
        return {name: reply.result()["choices"] for name, reply in replies.items()} | {"tool": calls.result()}


def order(server, path, **body):
    with server.open(path, body, headers={"Authorization": f"Bearer {KEY}"}) as response:
        assert response.status == 200, response.read()


def metric(server, name):
    with server.open("/metrics") as response:
        return float(re.search(rf"^\w+:{name}\S* (\S+)", response.read().decode(), re.MULTILINE)[1])


@pytest.fixture(scope="module")
def plain():
    with Server(SMOL, *ON_CPU, *LIMITS) as server:
        expected = answers(server)
        runs = {
            text: reply["output_ids"] for text, reply in zip((COLOURS, LONG), generate(server, [COLOURS, LONG], RUN))
        }
    assert expected["stop"][0]["finish_reason"] == "stop" and len(expected["tool"]) == 1
    assert len(json.loads(expected["schema"][0]["text"])["colours"]) == 3
    assert all(expected[name][0]["text"] != expected["greedy"][0]["text"] for name in ("bias", "penalties"))
    return expected | runs


def train_head(folder):
    prompts = folder / "prompts.jsonl"
    prompts.write_text(
        "\n".join(json.dumps({"text": start + text}) for start in ("", " ") for text in (COLOURS, COUNTING))
    )
    budget = ("--answer-tokens", 14, "--train-steps", 16, "--batch-tokens", 128, "--draft-vocab-size", 512)
    flags = (SMOL, "-i", prompts, "-o", folder / "head", *ON_CPU, "--max-total-tokens", 1024, *budget)
    command = [sys.executable, "-c", "from banyan.cli import main; main()", "train-draft", *map(str, flags)]
    subprocess.run(command, check=True)


@pytest.fixture(
    scope="module",
    params=["NGRAM", "eagle3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("eagle", "trained"))],
)
def drafter(request, tmp_path_factory):
    """Its flags, and whether its drafts are better than chance."""
    folder, flags = tmp_path_factory.mktemp("drafter"), ["--disable-adaptive-speculation", "--speculative-algorithm"]
    if request.param == "NGRAM":
        return [*flags, "NGRAM", "--speculative-num-steps", 4], True
    if request.param == "trained":
        train_head(folder)
    else:
        write_head(folder / "head", LAYOUTS[request.param], HIDDEN, VOCAB)
    tree = ("--speculative-num-steps", 3, "--speculative-eagle-topk", 2, "--speculative-num-draft-tokens", 5)
    algorithm = "EAGLE" if request.param == "eagle" else "EAGLE3"
    head = "--speculative-draft-model-path", folder / "head"
    if request.param == "trained":  # its own drafts have to be accepted
        head += ("--disable-speculative-copying",)
    return [*flags, algorithm, *head, *tree], request.param == "trained"


@pytest.fixture(scope="module")
def server(drafter):
    with Server(SMOL, *ON_CPU, *LIMITS, "--admin-api-key", KEY, *drafter[0]) as server:
        yield server


def test_every_feature_gives_the_plain_answer(plain, drafter, server):
    got = answers(server)
    expected = {name: plain[name] for name in got}
    [ours], [theirs] = got.pop("logprobs"), expected.pop("logprobs")
    assert got == expected
    assert ours["token_ids"] == theirs["token_ids"]
    assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-3)
    assert ours["logprobs"]["top_logprobs"] == [
        pytest.approx(top, abs=1e-3) for top in theirs["logprobs"]["top_logprobs"]
    ]
    verifications = wait_until(lambda: metric(server, "spec_verifications_total"))
    if drafter[1]:
        assert metric(server, "spec_verified_tokens_total") > 1.15 * verifications


def test_a_cached_prefix(plain, server):
    generate(server, LONG, 1)
    reply = generate(server, LONG)
    assert reply["meta_info"]["cached_tokens"] >= 64 and reply["meta_info"]["spec_verify_ct"] > 0
    assert reply["output_ids"] == plain["chunked"][0]["token_ids"]


def test_a_retraction_and_an_abort_beside_it(plain, server):
    params = {"temperature": 0, "max_new_tokens": 500, "ignore_eos": True}
    doomed = {"text": COLOURS, "rid": "doomed", "stream": True, "sampling_params": params}
    spared = {"text": LONG, "stream": True, "sampling_params": params | {"max_new_tokens": RUN}}
    with server.open("/generate", doomed) as first, server.open("/generate", spared) as second:
        first.readline()
        second.readline()
        order(server, "/pause_generation", mode="retract")
        order(server, "/flush_cache")  # refused if any request still holds KV
        wait_until(lambda: server.request("/get_load")[1][0]["num_waiting_reqs"] == 2)
        order(server, "/continue_generation")
        wait_until(lambda: server.request("/get_load")[1][0]["num_waiting_reqs"] == 0)
        order(server, "/abort_request", rid="doomed")
        aborted, finished = read_events(first)[-1], read_events(second)[-1]
    assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
    assert aborted["output_ids"][:RUN] == plain[COLOURS][: len(aborted["output_ids"])]
    assert finished["output_ids"] == plain[LONG]
