"""Data-parallel replicas: the router by itself, and two replicas behind one server."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import banyan
from adapter_folders import write_adapter
from banyan.frontend.routing import Router
from checkpoints import load_reference, write_checkpoint
from operation.support import free_port, scrape, wait_idle
from scheduler.simulation import request, text
from serving import ROOT, SMOL, Server, is_gone, wait_until

FLAGS = "--device", "cpu", "--max-total-tokens", 32768, "--admin-api-key", "key"
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
ENDLESS = {"input_ids": [1], "sampling_params": GREEDY | {"max_new_tokens": 30000}, "stream": True}


def test_prefix_that_everyone_shares_spreads_and_each_conversation_stays():
    router, open_requests, homes = Router(4, 16, 1 << 20), [0] * 4, []
    prompts = [text(0, 2000) + text(1 + i, 200) for i in range(100)]
    for prompt in prompts:
        homes.append(router.choose(request(0, prompt), open_requests))
        open_requests[homes[-1]] += 1
    assert Counter(homes) == dict.fromkeys(range(4), 25)
    assert [router.choose(request(0, prompt + text(0, 50)), [20, 25, 22, 28]) for prompt in prompts] == homes
    assert router.choose(request(0, prompts[0]), [34, 20, 21, 21]) == 1, "its home is too busy"


def test_router_forgets_what_a_cache_would_have_evicted_and_tells_salts_apart():
    router = Router(2, 16, 512)
    assert router.choose(request(0, text(0, 400), replica=1), [0, 50]) == 1
    assert router.choose(request(0, text(0, 400)), [0, 3]) == 1
    assert router.choose(request(0, text(0, 400), cache_salt="other"), [0, 3]) == 0
    router.choose(request(0, text(1, 512), replica=1), [0, 0])
    assert router.choose(request(0, text(0, 400)), [0, 3]) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)
    with Server(model, "--dp-size", 2, *FLAGS) as server:
        yield server


def admin(server, path, **body):
    with server.open(path, body, headers={"Authorization": "Bearer key"}) as response:
        return response.status


def sent(server):
    return [scrape(server)("banyan:replica_requests_total", dp_rank=rank) for rank in "01"]


def converse(server, **fields):
    """16 conversations of 4 turns, 8 at a time. Returns all that was said, and the cached share of the prompts."""

    def talk(seed):
        history, replies = text(0, 48), []
        for turn in range(4):
            history += text(100 * seed + turn + 1, random.Random(seed).randint(30, 80))
            replies.append(server.post("/generate", input_ids=history, sampling_params=GREEDY, **fields))
            history += replies[-1]["output_ids"]
        return replies

    with ThreadPoolExecutor(8) as pool:
        replies = [reply for replies in pool.map(talk, range(16)) for reply in replies]
    cached, total = (sum(reply["meta_info"][name] for reply in replies) for name in ("cached_tokens", "prompt_tokens"))
    return [reply["output_ids"] for reply in replies], cached / total


def test_two_replicas_say_what_one_says_and_hit_the_cache_as_often(server):
    expected, one = converse(server, routed_dp_rank=1)
    assert sent(server) == [0, 64]
    assert admin(server, "/flush_cache") == 200
    said, two = converse(server)
    print(f"Hit rates: {one:.1%} with one replica, {two:.1%} with two.")
    assert said == expected and one > 0.5 and abs(two - one) < 0.05
    assert 16 <= sent(server)[0] <= 48
    status, reply = server.request("/generate", {"input_ids": [1], "data_parallel_rank": 2})
    assert status == 400 and "from 0 to 1" in reply["error"]["message"]


def test_session_stays_with_its_replica(server):
    session, before, rid = server.post("/open_session", capacity_of_str_len=1000), sent(server), None
    for turn in range(3):
        params = {"id": session, "rid": rid}
        reply = server.post("/generate", input_ids=text(turn - 9, 64), sampling_params=GREEDY, session_params=params)
        rid = reply["meta_info"]["id"]
    assert reply["meta_info"]["cached_tokens"] == 128
    assert sorted(now - then for now, then in zip(sent(server), before)) == [0, 3]


def test_control_calls_and_loads_cover_both_replicas(server):
    def running():
        return [load["num_running_reqs"] for load in server.request("/v1/loads")[1]["loads"]]

    before = sent(server)
    assert server.request("/health_generate")[0] == 200 and sent(server) == [count + 1 for count in before]
    with server.open("/generate", ENDLESS | {"routed_dp_rank": 1}):
        wait_until(lambda: running() == [0, 1])
        assert admin(server, "/flush_cache") == 400, "one replica refuses"
        with server.open("/generate", ENDLESS):
            wait_until(lambda: running() == [1, 1])
            assert scrape(server)("sglang:num_running_reqs") == 2
            assert admin(server, "/pause_generation", mode="retract") == 200
            wait_until(lambda: [load["num_waiting_reqs"] for load in server.request("/get_load")[1]] == [1, 1])
            assert admin(server, "/continue_generation") == 200
            wait_until(lambda: running() == [1, 1])
    wait_idle(server)
    assert scrape(server)("sglang:max_total_num_tokens") == 2 * 32768
    assert server.request("/server_info")[1]["dp_size"] == 2


@pytest.mark.slow
def test_replicas_never_serve_different_weights(tmp_path):
    model, newer = write_checkpoint(tmp_path / "model"), write_checkpoint(tmp_path / "newer", seed=1)
    write_adapter(adapter := tmp_path / "adapter", model, target_modules=["q_proj"])

    def status_if_only_one_finds(folder, path, **body):
        """The folder is gone by the time that the second replica looks for it."""
        (late := server.child("scheduler")).suspend()
        with ThreadPoolExecutor(1) as pool:
            status = pool.submit(admin, server, path, **body)
            time.sleep(5)
            folder.rename(tmp_path / "away")
            late.resume()
            status.result()
        (tmp_path / "away").rename(folder)
        return status.result()

    with Server(model, "--dp-size", 2, "--enable-lora", *FLAGS) as server:
        load = {"lora_name": "a", "lora_path": str(adapter)}
        assert status_if_only_one_finds(adapter, "/load_lora_adapter", **load) == 400
        assert admin(server, "/load_lora_adapter", **load) == 200, "no replica has kept the name"
        assert status_if_only_one_finds(newer, "/update_weights_from_disk", model_path=str(newer)) >= 400
        assert server.popen.wait(30) != 0 and "another refused them" in server.log()


def test_death_of_one_replica_ends_the_server(server):
    """It comes last."""
    children = server.process.children()
    assert len(children) == 4
    with server.open("/generate", ENDLESS) as response:
        response.readline()
        server.child("scheduler").kill()
        assert b"was killed" in response.read()
    assert server.popen.wait(30) != 0
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.slow
def test_trainer_updates_both_replicas_and_their_host_tiers_forget(tmp_path):
    old, new = (write_checkpoint(tmp_path / str(seed), seed=seed) for seed in range(2))
    tensors, port, prompt = load_file(new / "model.safetensors"), free_port(), text(0, 100)
    flags = *FLAGS, "--dp-size", 2, "--max-total-tokens", 128, "--enable-hierarchical-cache", "--hicache-ratio", 4
    command = [sys.executable, ROOT / "test/support/trainer.py", str(port), new / "model.safetensors", *tensors]
    environment = os.environ | {"WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}

    def ask(prompt):
        return [server.post("/generate", input_ids=prompt, sampling_params=GREEDY, routed_dp_rank=r) for r in range(2)]

    with Server(old, *flags) as server, subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as trainer:
        try:
            *_, restored = map(ask, [prompt, text(1, 120), prompt])
            assert [reply["meta_info"]["cached_tokens"] for reply in restored] == [96, 96]
            place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "backend": "gloo"}
            assert admin(server, "/init_weights_update_group", **place, world_size=2) == 400
            assert admin(server, "/init_weights_update_group", **place, world_size=3) == 200
            sent = {"names": list(tensors), "shapes": [tensor.shape for tensor in tensors.values()]}
            assert admin(server, "/update_weights_from_distributed", **sent, dtypes=["float32"] * len(tensors)) == 200
        finally:
            trainer.kill()
        for reply in ask(prompt):
            logits = load_reference(new)(torch.tensor([prompt + reply["output_ids"][:-1]])).logits[0, 99:]
            assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (logits.argmax(1).tolist(), 0)


@pytest.mark.slow
def test_real_model_on_two_replicas_says_what_one_says():
    prompts = ["The tide", "Why is the sea salty?", "def main():", "1, 2, 3,"]
    settings, params = {"dtype": "float32", "max_total_tokens": 2048}, {"temperature": 0, "max_new_tokens": 24}
    with banyan.Engine(SMOL, **settings) as engine:
        expected = [reply["text"] for reply in engine.generate(prompts, params)]
    with banyan.Engine(SMOL, dp_size=2, **settings) as engine:
        for rank in None, 0, 1:
            assert [reply["text"] for reply in engine.generate(prompts, params, routed_dp_rank=rank)] == expected
