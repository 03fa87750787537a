"""Conversations over HTTP on a recurrent model, whose cache can resume only where it has a checkpoint."""

import random
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from banyan.scheduler.fair_queue import PASSED_EXTRA, PASSED_ROUNDS
from checkpoints import write_checkpoint
from models.variants import HYBRID
from operation.support import scrape
from serving import ROOT, Server, wait_until

POOL_TOKENS, PAGE = 4096, 16


def start(folder):
    model = write_checkpoint(folder, "qwen3_5_text", **HYBRID, max_position_embeddings=2048)
    template = ROOT / "test/data/templates/qwen3_5_think.jinja"
    flags = "--device", "cpu", "--dtype", "float32", "--max-total-tokens", POOL_TOKENS, "--page-size", PAGE
    return Server(model, *flags, "--chat-template", template)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("model")) as server:
        yield server


@pytest.fixture
def new_server(tmp_path):
    """Eviction learns from past traffic, and this one has had none."""
    with start(tmp_path) as server:
        yield server


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


def usage(server, messages, **fields):
    found = server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)["usage"]
    return found["prompt_tokens"], found["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("thinking", [True, False])
def test_the_second_turn_hits_at_every_prompt_length(server, thinking):
    settings = {"chat_template_kwargs": {"enable_thinking": thinking}}
    for length in range(60, 60 + PAGE):
        question = {"role": "user", "content": words(f"{thinking} {length}", length)}
        first_len, _ = usage(server, [question], **settings)
        later = [question, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        assert usage(server, later, **settings)[1] > first_len - 3 * PAGE


def test_a_system_prompt_hits_on_the_second_request(server):
    system = {"role": "system", "content": words("system", 200) + " Say hi."}
    usage(server, [system, {"role": "user", "content": "hi" + words(1, 100)}])
    assert usage(server, [system, {"role": "user", "content": words(2, 100)}])[1] > 200 - PAGE


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize(("ratio", "least"), [(1.25, 0.6), (2, 0.35)])
def test_conversations_that_outgrow_the_pool_still_hit_and_nobody_starves(new_server, ratio, least, at_once):
    count = int(ratio * POOL_TOKENS / 512)
    idle = SimpleQueue()
    for number in range(count):
        idle.put(random.Random(f"{ratio} {number}").choices(range(256), k=480))
    ended = []  # the requests' numbers

    def take_turn(number):
        text = idle.get() + [number] * 4
        found = new_server.post("/v1/completions", prompt=text, max_tokens=1)["usage"]
        ended.append(number)
        idle.put(text)
        return found

    with ThreadPoolExecutor(at_once) as clients:
        later_turns = list(clients.map(take_turn, range(8 * count)))[count:]
    prompt_tokens = sum(found["prompt_tokens"] for found in later_turns)
    cached_tokens = sum(found["prompt_tokens_details"]["cached_tokens"] for found in later_turns)
    most_passed = max(sum(other > number for other in ended[:place]) for place, number in enumerate(ended))
    print(f"The hit rate is {cached_tokens / prompt_tokens:.2f}, and a request was passed by {most_passed} at most.")
    assert cached_tokens / prompt_tokens >= least
    assert most_passed <= PASSED_ROUNDS * at_once + PASSED_EXTRA + at_once
    never_computed = 7 * count * 2 * PAGE  # at most: each later turn's new tokens, and the rest of its last page
    missed = prompt_tokens - cached_tokens - never_computed
    wait_until(lambda: scrape(new_server)("banyan:recomputed_tokens_total") > 0.8 * missed)
