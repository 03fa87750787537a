"""Choosing, loading and unloading adapters on the real server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from native_support import GREEDY, continuation
from serving import wait_until

PROMPT = list(range(40, 61))


def test_request_picks_an_adapter_on_every_route(server, oracles):
    expected = {name: continuation(oracles[name], PROMPT) for name in ("", "small", "wide")}
    assert len({tuple(tokens) for tokens in expected.values()}) == 3
    replies = server.generate([PROMPT] * 3, lora_path=[None, "small", f"{server.model}/wide"])
    assert [reply["output_ids"] for reply in replies] == list(expected.values())
    client, asked = server.openai(), {"ignore_eos": True, "return_token_ids": True}
    for model, name in ("base", ""), ("small", "small"), ("base:wide", "wide"):
        reply = client.completions.create(model=model, prompt=PROMPT, max_tokens=6, temperature=0, extra_body=asked)
        assert (reply.model, reply.choices[0].token_ids) == (name or "base", expected[name])
    chat = {"model": "wide", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 6, "temperature": 0}
    [choice] = server.post("/v1/chat/completions", **chat | asked)["choices"]
    assert choice["token_ids"] == continuation(oracles["wide"], choice["prompt_token_ids"])
    assert server.post("/v1/messages", **chat)["model"] == "wide"
    assert server.post("/v1/responses", model="wide", input="hi", max_output_tokens=2, store=False)["model"] == "wide"
    assert [model.id for model in client.models.list()] == ["base", "small", "wide"]
    assert client.models.retrieve("wide").parent == "base"


def test_unknown_adapter_is_never_taken_for_the_base(server):
    status, reply = server.request("/v1/completions", {"model": "nope", "prompt": "a"})
    assert (status, reply["error"]["code"]) == (404, "model_not_found")
    status, reply = server.request("/generate", {"lora_path": "nope", "text": "a"})
    assert (status, reply["error"]["param"]) == (400, "lora_path")


def test_name_is_reused_without_harm_to_its_open_request_or_a_hit_on_its_cache(server, oracles):
    loaded = server.order("/load_lora_adapter", lora_name="x", lora_path=f"{server.model}/patterns")
    assert loaded["success"] and list(loaded["loaded_adapters"]) == ["small", "wide", "x"]
    assert [server.generate(PROMPT, lora_path="x")["meta_info"]["cached_tokens"] for _ in range(2)] == [0, 20]
    server.order("/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.generate, PROMPT, GREEDY, lora_path="x")
        wait_until(lambda: server.load() == (0, 1))
        server.order("/v1/unload_lora_adapter", lora_name="x")
        assert server.request("/v1/models/x")[0] == 404
        server.order("/v1/load_lora_adapter", lora_name="x", lora_path=f"{server.model}/small")
        server.order("/continue_generation")
    assert waiting.result()["output_ids"] == continuation(oracles["patterns"], PROMPT)
    for name in "small", "wide":
        server.order("/load_lora_adapter", lora_name="x", lora_path=f"{server.model}/{name}", load_inplace=True)
        reply = server.generate(PROMPT, lora_path="x")
        assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (continuation(oracles[name], PROMPT), 0)
    assert list(server.order("/unload_lora_adapter", lora_name="x")["loaded_adapters"]) == ["small", "wide"]


@pytest.mark.parametrize("name, file", [("wide", "adapter_model.safetensors"), ("small", "adapter_model.bin")])
def test_cut_off_file_leaves_the_adapter_that_it_would_replace(server, oracles, tmp_path, name, file):
    folder = shutil.copytree(f"{server.model}/{name}", tmp_path / name)
    (folder / file).write_bytes((folder / file).read_bytes()[:-100])
    reply = server.order("/load_lora_adapter", 400, lora_name=name, lora_path=str(folder), load_inplace=True)
    assert not reply["success"] and "truncated" in reply["error_message"]
    assert server.generate(PROMPT, lora_path=name)["output_ids"] == continuation(oracles[name], PROMPT)


def test_bad_orders_get_400(server):
    wide = f"{server.model}/wide"
    server.order("/load_lora_adapter", lora_name="pinned", lora_path=wide, pinned=True)
    for path, body, cause in (
        ("/load_lora_adapter", {"lora_name": "small", "lora_path": wide}, "is loaded"),
        ("/load_lora_adapter", {"lora_name": "base", "lora_path": wide}, "model's own name"),
        ("/load_lora_adapter", {"lora_name": "y", "lora_path": server.model}, "has no adapter_config.json"),
        ("/load_lora_adapter", {"lora_name": "y", "lora_path": wide, "pinned": True}, "At most 1"),
        ("/unload_lora_adapter", {"lora_name": "y"}, "No adapter named 'y'"),
    ):
        assert cause in server.order(path, 400, **body)["error_message"]
    assert server.request("/unload_lora_adapter", {"lora_name": "pinned"})[0] == 401
    server.order("/unload_lora_adapter", lora_name="pinned")
