"""Real servers, real NIXL on loopback, and the real router."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from checkpoints import load_reference, write_checkpoint
from operation.support import scrape
from serving import SMOL, Server, wait_until
from transfer.pairs import Pair, held_tokens
from transfer.test_pages import MODELS

pytest.importorskip("nixl")

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
SMALL = "--max-total-tokens", 2048, "--page-size", 16, "--dtype", "float32", "--chunked-prefill-size", 128


def prompt(seed, length=100):
    return {"input_ids": random.Random(seed).choices(range(256), k=length), "sampling_params": GREEDY}


def admin(server, path, **body):
    assert server.open(path, body, headers={"Authorization": "Bearer key"}).status == 200


def alone(server, path, body):
    """With no `bootstrap_room` a server does all the work, and with another salt it reuses none."""
    return server.post(path, **body, cache_salt=str(random.random()))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"))
    flags = *SMALL, "--device", "cpu", "--admin-api-key", "key", "--enable-hierarchical-cache"
    with Pair(model, *flags) as pair:
        yield pair


def test_router_gets_the_replies_of_one_server(pair):
    pytest.importorskip("sglang_router")
    chat = {"model": pair.decode.model, "messages": [{"role": "user", "content": "Why is the sea salty? " * 5}]}
    chat |= {"n": 2, "seed": 3, "max_tokens": 12, "logprobs": True, "regex": "[a-z ]+"}
    batch = {"input_ids": [prompt(n, n)["input_ids"] for n in (1, 16, 17, 33, 300)], "sampling_params": GREEDY}
    scored = prompt(0) | {"return_logprob": True, "logprob_start_len": 90}
    with pair.router() as router:
        chunks = router.stream("/v1/chat/completions", **chat)
        replies, logprobs = router.post("/generate", **batch), router.post("/generate", **scored)["meta_info"]
    assert scrape(pair.prefill)("sglang:num_requests_total") == 8
    assert scrape(pair.prefill)("sglang:generation_tokens_total") == 0

    for choice in alone(pair.prefill, "/v1/chat/completions", chat)["choices"]:
        deltas = [c["delta"] for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(delta.get("content") or "" for delta in deltas) == choice["message"]["content"] != ""
    assert [r["output_ids"] for r in replies] == [r["output_ids"] for r in alone(pair.prefill, "/generate", batch)]
    expected = alone(pair.prefill, "/generate", scored)["meta_info"]
    for name in "input_token_logprobs", "output_token_logprobs":
        assert [row[0] for row in logprobs[name]] == pytest.approx([row[0] for row in expected[name]], abs=1e-4)
    pair.wait_idle()


def test_more_prompts_than_either_pool_holds_all_arrive(pair):
    bodies = [prompt(100 + seed, 400) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(pair.generate, bodies))
    assert [r["output_ids"] for r in replies] == [alone(pair.decode, "/generate", b)["output_ids"] for b in bodies]
    pair.generate(bodies[0])
    assert pair.generate(bodies[0])["meta_info"]["cached_tokens"] == 384
    pair.wait_idle()


@pytest.mark.slow
def test_half_of_a_request_times_out_alone_and_frees_its_pages(tmp_path):
    with Pair(write_checkpoint(tmp_path), *SMALL, "--disaggregation-timeout", 10) as pair, ThreadPoolExecutor() as pool:
        unanswered = pool.submit(pair.decode.request, "/generate", pair.address(prompt(1)))
        pair.prefill.post("/generate", **pair.address(prompt(2)))
        wait_until(lambda: held_tokens(pair.prefill) == 112)
        assert pair.prefill.request("/flush_cache", {})[0] == 400
        assert pair.generate(prompt(3))["output_ids"] == alone(pair.decode, "/generate", prompt(3))["output_ids"]
        status, reply = unanswered.result()
        assert (status, reply["error"]["message"]) == (504, "The KV transfer timed out.")
        pair.wait_idle()


def test_abort_on_either_side_ends_the_other_at_once(pair):
    body = pair.address(prompt(4), rid="early")
    admin(pair.prefill, "/pause_generation")
    with ThreadPoolExecutor() as pool:
        _, decoding = [pool.submit(server.request, "/generate", body) for server in (pair.prefill, pair.decode)]
        wait_until(lambda: held_tokens(pair.prefill))
        admin(pair.prefill, "/abort_request", rid="early")
        status, reply = decoding.result()
    admin(pair.prefill, "/continue_generation")
    assert status == 502 and "ended the request" in reply["error"]["message"]

    body = pair.address(prompt(5), rid="late")
    admin(pair.decode, "/pause_generation")
    pair.prefill.post("/generate", **body)
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(pair.decode.post, "/generate", **body)
        wait_until(lambda: held_tokens(pair.decode) and held_tokens(pair.prefill))
        admin(pair.decode, "/abort_request", rid="late")
        assert decoding.result()["meta_info"]["finish_reason"]["type"] == "abort"
    admin(pair.decode, "/continue_generation")
    pair.wait_idle()
    assert "timed out" not in pair.prefill.log()


def test_room_gives_no_kv_to_another_prompt_or_salt(pair):
    for other in prompt(7), {"cache_salt": "other"}:
        pair.prefill.post("/generate", **(body := pair.address(prompt(6))))
        status, reply = pair.decode.request("/generate", body | other)
        assert status == 502 and "another prompt" in reply["error"]["message"]
    pair.wait_idle()


def test_decode_server_connects_only_where_it_is_allowed_to(pair):
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        body = pair.address(prompt(8), bootstrap_port=unlisted.getsockname()[1])
        status, reply = pair.decode.request("/generate", body)
        assert status == 400 and "--disaggregation-prefill-servers" in reply["error"]["message"]
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
    for fields in {"bootstrap_host": None}, {"bootstrap_room": [1, 2]}, {"bootstrap_room": []}:
        status, reply = pair.decode.request("/generate", pair.address(prompt(8), **fields))
        assert (status, reply["error"]["param"]) == (400, *fields)
    for server in pair.prefill, pair.decode:
        assert {link.laddr.ip for link in server.child("scheduler").net_connections()} <= {"127.0.0.1", "::1"}


def test_weights_cannot_be_replaced(pair):
    body = {"model_path": pair.decode.model}
    with pair.decode.open("/update_weights_from_disk", body, headers={"Authorization": "Bearer key"}) as response:
        assert response.status == 400 and b"--disaggregation-mode" in response.read()


def test_decode_server_outlives_its_prefill_server(pair):
    """It comes last, since it ends the pair."""
    body = pair.address(prompt(9))
    pair.prefill.post("/generate", **body)
    admin(pair.decode, "/pause_generation")
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(pair.decode.request, "/generate", body)
        wait_until(lambda: held_tokens(pair.decode))
        pair.prefill.child("scheduler").kill()
        admin(pair.decode, "/continue_generation")
        assert decoding.result()[0] == 502
    status, reply = pair.decode.request("/generate", pair.address(prompt(9)))
    assert status == 502 and "Nothing answers" in reply["error"]["message"]
    assert pair.decode.request("/health_generate")[0] == 200
    wait_until(lambda: not held_tokens(pair.decode))


@pytest.mark.slow
def test_peer_with_other_weights_is_refused(tmp_path):
    first, second = (write_checkpoint(tmp_path / str(seed), seed=seed) for seed in range(2))
    with Pair(first, *SMALL, decode_flags=("--model-path", second)) as pair:
        pair.prefill.post("/generate", **(body := pair.address(prompt(0))))
        status, reply = pair.decode.request("/generate", body)
        assert status == 502 and "differ in the weights" in reply["error"]["message"]
        pair.wait_idle()


@pytest.mark.slow
def test_real_model_behind_the_router_says_what_one_server_says():
    from huggingface_hub import snapshot_download

    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])  # a folder, or the router asks the hub
    story = "The keeper of the lighthouse counted the ships that passed. " * 70  # several blocks of KV
    texts = "Why is the sea salty?", f"{story}What did the keeper count?"
    chats = [{"model": model, "messages": [{"role": "user", "content": text}]} for text in texts]
    chats = [chat | {"temperature": 0, "max_tokens": 24} for chat in chats]
    flags = "--dtype", "float32", "--max-total-tokens", 4096
    with Server(model, *flags) as server:
        expected = [server.post("/v1/chat/completions", **chat)["choices"] for chat in chats]
    with Pair(model, *flags) as pair, pair.router() as router:
        assert [router.post("/v1/chat/completions", **chat)["choices"] for chat in chats] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("states", ("--speculative-algorithm", "NGRAM")),
        ("windows", ()),
        ("states", ("--tp-size", 2)),
        ("windows", ("--tp-size", 2)),
        ("states", ("--pp-size", 2)),
    ],
    ids=str,
)
def test_windows_and_states_are_handed_over_by_every_rank(tmp_path, kind, flags):
    family, settings = MODELS[kind]
    model = write_checkpoint(tmp_path, family, **settings)
    reference, bodies = load_reference(model), [prompt(length, length) for length in (1, 16, 17, 100, 300)]
    with Pair(model, *SMALL, "--device", "cpu", "--admin-api-key", "key", *flags) as pair:
        with ThreadPoolExecutor(5) as pool:
            replies = list(pool.map(pair.generate, bodies))
        for body, reply in zip(bodies, replies):
            text = torch.tensor([body["input_ids"] + reply["output_ids"][:-1]])
            assert reference(text).logits[0, -12:].argmax(1).tolist() == reply["output_ids"]
        # The decode server counts as cached only what the prefill server had cached, and what then reached it.
        admin(pair.decode, "/flush_cache")
        assert pair.generate(bodies[-1])["meta_info"]["cached_tokens"] == 288
        pair.wait_idle()


@pytest.mark.gpu
def test_two_processes_on_one_card_say_what_one_says(tmp_path):
    flags = *SMALL, "--device", "cuda", "--cuda-graph-max-bs", 4, "--max-running-requests", 4
    with Pair(write_checkpoint(tmp_path), *flags) as pair:
        bodies = [prompt(length, length) for length in (1, 17, 100, 300, 400, 401)]
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(pair.generate, bodies))
        assert [r["output_ids"] for r in replies] == [alone(pair.decode, "/generate", b)["output_ids"] for b in bodies]
        pair.wait_idle()
