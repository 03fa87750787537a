"""Replacing the weights, and releasing memory, on the real server and on Engine."""

import base64
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save

from banyan import Engine
from checkpoints import load_reference, write_checkpoint
from native_support import ENDLESS, GREEDY, continuation
from serving import ROOT, wait_until

PROMPT = list(range(70, 91))
FILE, NORM, HEAD = "model.safetensors", "model.norm.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def answers(oracles, retrained):
    old, new = continuation(oracles[""], PROMPT), continuation(load_reference(retrained), PROMPT)
    assert old != new
    return old, new


@pytest.fixture
def warm(server, model):
    """The server on its first weights, with PROMPT in its cache."""
    server.generate(PROMPT)
    yield server
    server.order("/update_weights_from_disk", model_path=str(model), weight_version="default")


def state(server):
    reply = server.generate(PROMPT)
    return reply["output_ids"], reply["meta_info"]["cached_tokens"], reply["meta_info"]["weight_version"]


def encoded(tensors):
    return base64.b64encode(save(tensors)).decode()


def test_update_from_disk_serves_the_new_weights_with_nothing_cached(warm, retrained, answers):
    assert state(warm) == (answers[0], 20, "default")
    assert warm.order("/update_weights_from_disk", model_path=str(retrained), weight_version="7")["success"]
    assert state(warm) == (answers[1], 0, "7")
    assert warm.order("/update_weight_version", new_version="8")["new_version"] == "8"
    info = warm.request("/model_info")[1]
    assert (info["model_path"], info["weight_version"]) == (str(retrained), "8")
    name = "model.layers.1.self_attn.k_proj.weight"
    rows = load_file(retrained / FILE)[name][:3]
    assert warm.order("/get_weights_by_name", name=name, truncate_size=3) == pytest.approx(rows.numpy(), abs=1e-7)


def test_update_from_tensors_in_two_buckets(warm, retrained, answers):
    tensors = list(load_file(retrained / FILE).items())
    for bucket in tensors[::2], tensors[1::2]:
        warm.order("/update_weights_from_tensor", serialized_named_tensors=[encoded(dict(bucket))])
    assert state(warm) == (answers[1], 0, "default")


def test_bad_update_leaves_the_old_weights_and_their_cache(warm, retrained, answers, tmp_path):
    good, cut = load_file(retrained / FILE), shutil.copytree(retrained, tmp_path / "cut")
    (cut / FILE).write_bytes((cut / FILE).read_bytes()[:-9])
    shallow = write_checkpoint(tmp_path / "shallow", seed=1, num_hidden_layers=1)
    for folder, cause in (cut, "truncated"), (shallow, "Missing: model.layers.1"), (tmp_path, FILE):
        reply = warm.order("/update_weights_from_disk", 400, model_path=str(folder), weight_version="bad")
        assert not reply["success"] and cause in reply["message"]
    for text, cause in (
        (encoded(good | {"model.nrom.weight": torch.ones(64)}), "Unused: model.nrom.weight"),
        (encoded(good | {NORM: torch.ones(63)}), "[63] instead of [64]"),
        (encoded(good | {NORM: torch.ones(64, dtype=torch.int32)}), "unsupported type"),
        (encoded(good)[:-400], "cut off"),
        (encoded({}), "no tensors"),
        ("no base64!", "not base64"),
    ):
        assert cause in warm.order("/update_weights_from_tensor", 400, serialized_named_tensors=[text])["message"]
    assert "no weight named" in warm.order("/get_weights_by_name", 400, name="nope")["message"]
    assert (
        "no group" in warm.order("/update_weights_from_distributed", 400, name="a", dtype="int8", shape=[1])["message"]
    )
    assert warm.request("/update_weights_from_disk", {"model_path": str(retrained)})[0] == 401
    assert state(warm) == (answers[0], 20, "default")


def test_rollout_reports_the_tokens_of_each_version_of_the_weights(warm, retrained, oracles):
    def wait_for_tokens():
        used = warm.request("/get_load")[1][0]["num_tokens"]
        wait_until(lambda: warm.request("/get_load")[1][0]["num_tokens"] > max(used, len(PROMPT)) + 8)

    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 30000, "return_token_ids": True}
    with ThreadPoolExecutor() as pool:
        native = pool.submit(warm.generate, PROMPT, ENDLESS)
        completion = pool.submit(warm.post, "/v1/completions", **body, return_weight_versions=True)
        wait_until(lambda: warm.load() == (2, 0))
        wait_for_tokens()
        warm.order("/pause_generation", mode="in_place")
        warm.order("/update_weights_from_disk", model_path=str(retrained), weight_version="1")
        warm.order("/continue_generation")
        wait_until(lambda: warm.load() == (2, 0))
        wait_for_tokens()
        warm.order("/update_weight_version", new_version="2")  # which aborts them
    meta, [choice] = native.result()["meta_info"], completion.result()["choices"]
    assert meta["weight_version"] == "1"
    models = {"default": oracles[""], "1": load_reference(retrained)}
    rollouts = (native.result()["output_ids"], meta), (choice["token_ids"], choice)
    for tokens, fields in rollouts:
        old, new = fields["weight_versions"]
        assert (old["version"], new["version"]) == ("default", "1")
        assert (old["start"], old["end"], new["end"]) == (0, new["start"], len(tokens))
        for span in old, new:
            best = models[span["version"]](torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :].argmax(1)
            assert best[span["start"] : span["end"]].tolist() == tokens[span["start"] : span["end"]]


def test_running_request_ends_on_the_old_weights_and_a_new_one_waits_for_the_new(warm, retrained, oracles, answers):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(warm.generate, PROMPT, ENDLESS, rid="long")
        wait_until(lambda: warm.load() == (1, 0))
        update = pool.submit(warm.order, "/update_weights_from_disk", model_path=str(retrained))

        def is_held():
            later.append(pool.submit(warm.generate, PROMPT))
            return wait_until(lambda: later[-1].done() or warm.load() == (1, 1)) and not later[-1].done()

        later = []
        wait_until(is_held)
        assert not update.done()
        warm.order("/abort_request", rid="long")
    tokens = running.result()["output_ids"]
    assert oracles[""](torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :].argmax(1).tolist() == tokens
    assert later[-1].result()["output_ids"] == answers[1]


def test_second_process_sends_weights_over_gloo(warm, retrained, answers):
    tensors = load_file(retrained / FILE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, ROOT / "test/support/trainer.py", str(port), retrained / FILE, NORM, *tensors]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as trainer:
        try:
            place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
            warm.order("/init_weights_update_group", **place, backend="gloo")
            misnamed = {"name": "model.nrom.weight", "dtype": "float32", "shape": [64]}
            assert "Unused" in warm.order("/update_weights_from_distributed", 400, **misnamed)["message"]
            assert state(warm) == (answers[0], 20, "default")
            sent = {"names": list(tensors), "shapes": [tensor.shape for tensor in tensors.values()]}
            warm.order("/update_weights_from_distributed", **sent, dtypes=["torch.float32"] * len(tensors))
            assert state(warm) == (answers[1], 0, "default")
        finally:
            trainer.kill()
    assert "broadcast failed" in warm.order("/update_weights_from_distributed", 400, **misnamed)["message"]
    assert state(warm) == (answers[1], 20, "default")


def test_requests_wait_while_memory_is_released(warm, retrained, answers):
    warm.order("/release_memory_occupation")
    assert [warm.request(path)[0] for path in ("/health", "/health_generate", "/ready")] == [200, 200, 503]
    assert "released" in warm.order("/update_weights_from_disk", 400, model_path=str(retrained))["message"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(state, warm)
        warm.order("/resume_memory_occupation", tags=["weights"])
        warm.order("/update_weights_from_disk", model_path=str(retrained))
        wait_until(lambda: warm.load() == (0, 1))
        warm.order("/resume_memory_occupation", tags=["kv_cache"])
    assert waiting.result() == (answers[1], 0, "default") and warm.request("/ready")[0] == 200


@pytest.mark.slow
def test_engine_has_the_same_operations(model, retrained, oracles, answers):
    with Engine(model, device="cpu", max_total_tokens=1024, enable_lora=True) as engine:
        engine.load_lora_adapter("a", model / "small")
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.generate(PROMPT, GREEDY, lora_path="a")["output_ids"] == continuation(oracles["small"], PROMPT)
        assert engine.unload_lora_adapter("a")["loaded_adapters"] == {}
        engine.update_weights_from_tensor(load_reference(retrained).named_parameters(), weight_version="1")
        reply = engine.generate(PROMPT, GREEDY)
        assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (answers[1], "1")
        engine.update_weights_from_tensor(save({HEAD: torch.zeros(320, 64)}))
        assert engine.get_weights_by_name(HEAD, 1) == [[0] * 64]
        engine.update_weights_from_disk(model)
        assert engine.generate(PROMPT, GREEDY)["output_ids"] == answers[0]
