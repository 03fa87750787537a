"""TRL's own clients for vLLM, against a server that is started as docs/trainers.md says."""

import importlib
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from checkpoints import load_reference
from serving import SMOL, Server

pytestmark = pytest.mark.slow

TRL = "trl==1.20.0"
TEMPERATURE = 0.7
TOLERANCE = 2e-3
PROMPTS = ["The capital of France is", "def add(a, b):"]
QUESTION = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def trl(pytestconfig):
    """Imports one of its modules. It is kept in a folder of its own, without its trainers' dependencies."""
    folder = pytestconfig.cache.mkdir("trl")
    if not (folder / "trl").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, TRL], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr("trl.generation.vllm_client.is_vllm_available", lambda *_, **__: True)
        yield lambda name: importlib.import_module(f"trl.generation.{name}")


@pytest.fixture(scope="module")
def server():
    flags = "--device", "cpu", "--context-length", 1024, "--max-total-tokens", 4096
    with Server(SMOL, *flags, "--logprobs-mode", "processed_logprobs", "--open-admin-routes") as server:
        yield server


@pytest.fixture(scope="module")
def client(trl, server):
    return trl("vllm_client").VLLMClient(server.url)


@pytest.fixture(scope="module")
def logits_after():
    """transformers' logits for each token of a completion."""
    model = load_reference(SMOL).requires_grad_(False)
    return lambda prompt, completion: model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def assert_logprobs_match(output, logits_after, n, top):
    assert len(output["completion_ids"]) == n * len(output["prompt_ids"])
    worst = 0
    for index, completion in enumerate(output["completion_ids"]):
        expected = (logits_after(output["prompt_ids"][index // n], completion) / TEMPERATURE).log_softmax(-1)
        positions = zip(
            completion, expected, output["logprob_token_ids"][index], output["logprobs"][index], strict=True
        )
        for token, row, token_ids, logprobs in positions:
            assert set(token_ids) == {token, *row.topk(top).indices.tolist()}
            worst = max(worst, (torch.tensor(logprobs) - row[token_ids]).abs().max().item())
    print(f"The logprobs differ by at most {worst:.6f}.")
    assert worst < TOLERANCE


@pytest.mark.parametrize("as_ids", [False, True])
def test_generate(client, tokenizer, logits_after, as_ids):
    token_ids = tokenizer(PROMPTS)["input_ids"]
    seeded = {"generation_kwargs": {"seed": 0}}
    output = client.generate(token_ids if as_ids else PROMPTS, n=2, temperature=TEMPERATURE, max_tokens=8, **seeded)
    assert output["prompt_ids"] == token_ids
    assert_logprobs_match(output, logits_after, n=2, top=0)


def test_chat(client, tokenizer, logits_after):
    output = client.chat([QUESTION], n=2, temperature=TEMPERATURE, logprobs=3, generation_kwargs={"seed": 0})
    assert output["prompt_ids"] == [tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]]
    assert_logprobs_match(output, logits_after, n=2, top=3)


def test_chat_with_tools_and_a_regex(client, tokenizer):
    tool = {"type": "function", "function": {"name": "ping", "parameters": {"type": "object"}}}
    output = client.chat([QUESTION], tools=[tool], structured_outputs_regex="red|blue")
    assert "ping" in tokenizer.decode(output["prompt_ids"][0])
    assert tokenizer.decode(output["completion_ids"][0], skip_special_tokens=True) in ("red", "blue")


def test_sequence_logprobs(client, tokenizer, logits_after):
    sequence = tokenizer.encode("The capital of France is a small café")
    output = client.get_sequence_logprobs([sequence], [3], top_logprobs=5)
    expected = logits_after(sequence[:3], sequence[3:]).log_softmax(-1)
    assert output["logprob_token_ids"] == [expected.topk(5).indices.tolist()]
    own = expected.gather(1, torch.tensor(sequence[3:])[:, None])
    assert torch.tensor(output["actual_logprobs"][0]) == pytest.approx(own, abs=TOLERANCE)


def test_calls_that_steer_the_server(trl, client, server):
    client.reset_prefix_cache()
    assert client.get_world_size() == 1
    assert client.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        client.init_communicator()

    asynchronous = trl("async_vllm_client").AsyncVLLMClient(server.url)
    assert asynchronous.get_max_model_len() == 1024
    asynchronous.pause()
    assert server.request("/ready")[0] == 503
    asynchronous.resume()
    assert server.request("/ready")[0] == 200
