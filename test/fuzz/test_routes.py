"""Damaged bodies on the routes for images, adapters, weights and profiles get a 4xx, and the server goes on."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import load_file, save

import serving
from fuzz.damage import ODD, damage_bytes, damage_json
from native_support import ADMIN_KEY, GREEDY, Native
from vision_checkpoints import data_url, encoded, noise, saved, write_vision_checkpoint

IN_JSON = [value for value in ODD if not isinstance(value, float) or abs(value) <= 1e308]
IMAGE, POOL = noise(30, 20), 496
NEIGHBOUR = {"text": "a <image> b", "image_data": encoded(IMAGE), "sampling_params": GREEDY | {"max_new_tokens": 200}}


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_vision_checkpoint(tmp_path_factory.mktemp("sees"), "qwen2.5-vl")
    stem = "base_model.model.model.language_model.layers.0.self_attn.q_proj"
    factors = {f"{stem}.lora_A.weight": torch.ones(2, 64) / 8, f"{stem}.lora_B.weight": torch.ones(64, 2)}
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_model.safetensors").write_bytes(save(factors))
    (folder / "adapter" / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = "--device", "cpu", "--max-total-tokens", POOL, "--max-running-requests", 4, "--admin-api-key", ADMIN_KEY
    flags += "--chunked-prefill-size", 32, "--served-model-name", "m"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(serving.ENVIRONMENT, "HF_HUB_OFFLINE", "1")  # a damaged path would be taken for a hub id
        patch.setitem(serving.ENVIRONMENT, "TMPDIR", str(folder := tmp_path_factory.mktemp("t")))
        patch.chdir(folder)  # and a profile is written wherever it is told
        with Native(model, *flags, "--lora-paths", f"a={model}/adapter") as server:
            yield server


def send(server, path, body):
    with server.open(path, body, headers={"Authorization": f"Bearer {ADMIN_KEY}"}) as response:
        text = response.read().decode()
    if 400 <= response.status < 500:
        raise Refused(text)
    assert response.status == 200, text


def prompts(url):
    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    clip = {"type": "video", "video": [url, url], "fps": 2}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    history = [*turn(block), {"role": "assistant", "content": [call]}]
    history += turn({"type": "tool_result", "tool_use_id": "c", "content": [block]})
    native = {"text": ["<image>", "<video>"], "image_data": [{"url": url}, None], "video_data": [None, [[url, url]]]}
    yield "/v1/chat/completions", {"messages": turn({"type": "image_url", "image_url": {"url": url}}, clip), "n": 2}
    yield "/v1/messages", {"messages": history, "model": "a"}
    yield "/v1/responses", {"input": turn({"type": "input_image", "image_url": url}), "model": "m:a"}
    yield "/generate", native | {"lora_path": ["a", None], "return_logprob": True, "logprob_start_len": 0}


def test_images_and_adapters_in_requests(server, rng, rounds, trials):
    short = {"max_tokens": 2, "max_output_tokens": 2, "sampling_params": {"max_new_tokens": 2}}
    alone, animation = server.post("/generate", **NEIGHBOUR), saved(IMAGE, "GIF", save_all=True, append_images=[IMAGE])
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(server.post, "/generate", **NEIGHBOUR)
        for _ in rounds(15):
            for path, sound in prompts(data_url(IMAGE)):
                with trials.of((path, body := damage_json(rng, sound, IN_JSON)), Refused):
                    send(server, path, short | body)
            in_file = data_url(damage_bytes(rng, rng.choice([saved(IMAGE), saved(IMAGE, "JPEG"), animation]), 100))
            in_url = damage_bytes(rng, data_url(IMAGE).encode(), 40, [b",", b"=", b" "]).decode(errors="replace")
            for url in in_file, in_url:
                with trials.of(request := rng.choice(list(prompts(url))), Refused):
                    send(server, request[0], short | request[1])
    trials.check()
    assert beside.result()["output_ids"] == alone["output_ids"]


def test_clients_that_leave_images_and_adapters_behind_leave_no_state(server, rng, rounds):
    """They leave while their images are decoded, while they wait, within an image's chunks, and while decoding."""
    address = urlsplit(server.url)
    for index in rounds(12):
        body = {"text": "<image> and <image>", "image_data": [encoded(noise(90, 70, index)), encoded(IMAGE)]}
        body |= {"lora_path": rng.choice(["a", None]), "stream": rng.random() < 0.5}
        body["sampling_params"] = GREEDY | {"max_new_tokens": 300, "n": rng.choice([1, 6])}
        with closing(HTTPConnection(address.hostname, address.port)) as connection:
            connection.request("POST", "/generate", json.dumps(body))
            if index % 4 == 3:
                serving.wait_until(lambda: server.load()[0])
            time.sleep(rng.choice([0, 0.002, 0.02]))
    whole_pool = server.generate([7] * (POOL - 1), {"max_new_tokens": 1})  # one lost page would stop it
    assert whole_pool["meta_info"]["completion_tokens"] == 1
    serving.wait_until(lambda: server.load() == (0, 0))


def test_orders(server, model, rng, rounds, trials):
    """No order here could change a weight's value, so the answer must stay."""
    alone = server.post("/generate", **NEIGHBOUR)
    name, weight = next(iter(load_file(model / "model.safetensors").items()))
    file = save({name: weight})
    orders = {
        "/load_lora_adapter": {"lora_name": "b", "lora_path": f"{model}/adapter", "load_inplace": True},
        "/unload_lora_adapter": {"lora_name": "b"},
        "/update_weights_from_disk": {"model_path": str(model), "weight_version": "2", "load_format": "auto"},
        "/update_weights_from_tensor": {"serialized_named_tensors": [base64.b64encode(file).decode()]},
        "/update_weights_from_distributed": {"names": [name], "dtypes": ["float32"], "shapes": [[2, 2]]},
        "/get_weights_by_name": {"name": name, "truncate_size": 1},
        "/start_profile": {"output_dir": "traces", "start_step": 10**6, "activities": ["CPU"]},
        "/set_internal_state": {"server_args": {"chunked_prefill_size": 64, "schedule_policy": "fcfs"}},
    }
    texts = [(path, key) for path, body in orders.items() for key, value in body.items() if isinstance(value, str)]
    cases = [(path, orders[path] | {key: text}) for path, key in texts for text in IN_JSON if isinstance(text, str)]
    for _ in rounds(5):
        cases += [(path, damage_json(rng, body, IN_JSON)) for path, body in orders.items()]
        end = 8 + int.from_bytes(file[:8], "little")
        header = json.dumps(damage_json(rng, json.loads(file[8:end]), IN_JSON)).encode()
        damaged = base64.b64encode(len(header).to_bytes(8, "little") + header + file[end:]).decode()
        cases.append(("/update_weights_from_tensor", {"serialized_named_tensors": damaged}))
    for path, body in cases:
        with trials.of((path, body), Refused):
            send(server, path, body)
            if path == "/start_profile":
                send(server, "/stop_profile", {})
    trials.check()
    assert server.post("/generate", **NEIGHBOUR)["output_ids"] == alone["output_ids"]
    assert "Traceback" not in server.log()
