"""A checkpoint's draft layer is used without a flag, and gives way where it cannot be. With a GPU, these run there."""

import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from banyan.protocol.control import FromDisk, ReleaseMemory, ResumeMemory
from banyan.protocol.messages import GenerateRequest, Sampling
from banyan.runner import model_runner
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError
from runner.draft_layers import write_model
from runner.driving import configure, generate, tokens_of
from runner.test_draft_layer import RECURRENT, accept_length
from serving import Server

REQUESTS = [GenerateRequest(0, list(range(20)), Sampling(13, temperature=0))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, RECURRENT[0], copying=True)
    return folder


@pytest.fixture(scope="module")
def answer(folder):
    return tokens_of(*generate(configure(folder, disable_cuda_graph=True), REQUESTS))


def without_flag(folder, **speculation):
    return replace(configure(folder, cuda_graph_max_bs=4), speculation=SpeculationConfig(**speculation))


def edited_copy(folder, target, edit):
    shutil.copytree(folder, target)
    save_file(edit(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


def strip(tensors):
    return {name: x for name, x in tensors.items() if not name.startswith("mtp.")}


def obey(runner, *requests):
    for request in requests:
        runner.prepare(request)
        runner.check(request)
        runner.perform(request)


def assert_runs_without(config, answer, caplog, reason):
    with caplog.at_level(logging.INFO, "banyan"):
        runner = ModelRunner(config)
    [line] = [message for message in caplog.messages if message.startswith("Drafts")]
    assert reason in line and "\n" not in line
    assert runner.capacity.drafter.algorithm is None and not runner.capacity.drafts and not runner.pool.layout.draft
    assert tokens_of(*generate(config, REQUESTS, runner)) == answer


def test_layer_drafts_unless_told_not_to(folder, answer):
    found = generate(without_flag(folder), REQUESTS)
    assert tokens_of(*found) == answer and accept_length(found) > 2.5
    assert not ModelRunner(without_flag(folder, speculative_algorithm="NONE")).capacity.drafts


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (strip, "saved without it"),
        (lambda tensors: tensors | {"mtp.fc.weight": torch.zeros(3, 3)}, "mtp.fc.weight is [3, 3]"),
        (lambda tensors: tensors | {"mtp.fc.qweight": torch.zeros(3, 3, dtype=torch.int32)}, "mtp.fc.qweight"),
    ],
    ids=["missing", "misshapen", "unknown quantization"],
)
def test_layer_that_cannot_be_loaded_is_left_out_unless_it_is_asked_for(folder, answer, tmp_path, caplog, edit, reason):
    damaged = edited_copy(folder, tmp_path / "damaged", edit)
    assert_runs_without(without_flag(damaged), answer, caplog, reason)
    with pytest.raises(StartupError):
        ModelRunner(without_flag(damaged, speculative_algorithm="NEXTN"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "algorithm", "line"),
    [((), "NEXTN", "Drafts: NEXTN"), (("--pp-size", 2), None, "Drafts: none, since")],
    ids=["alone", "pipeline"],
)
def test_server_says_what_drafts(folder, answer, flags, algorithm, line):
    with Server(folder, "--device", "cpu", "--max-total-tokens", 1024, *flags) as server:
        assert server.request("/server_info")[1]["speculative_algorithm"] == algorithm
        assert server.log().count(line) == 1
        sampling = {"temperature": 0, "max_new_tokens": len(answer), "ignore_eos": True}
        _, reply = server.request("/generate", {"input_ids": REQUESTS[0].token_ids, "sampling_params": sampling})
        assert reply["output_ids"] == answer


def test_layer_gives_way_to_the_pool(folder, answer, caplog, monkeypatch):
    monkeypatch.setattr(model_runner, "pool_budget", lambda *_: 1 << 16)
    assert_runs_without(without_flag(folder), answer, caplog, "would not hold 8,192 tokens")


def test_layer_and_its_4_bit_output_follow_updates_and_the_release_of_memory(folder, answer, tmp_path):
    """It starts from a checkpoint whose drafts are useless, and whose output matrix is another."""

    def spoil(tensors):
        return tensors | {name: tensors[name].roll(7, 0) for name in ("mtp.fc.weight", "lm_head.weight")}

    config = without_flag(edited_copy(folder, tmp_path / "spoiled", spoil), speculative_output_matrix="int4")
    runner = ModelRunner(config)
    obey(runner, FromDisk(str(edited_copy(folder, tmp_path / "stripped", strip))))
    found = generate(config, REQUESTS, runner)
    assert tokens_of(*found) == answer and accept_length(found) < 1.5

    obey(runner, FromDisk(str(folder)), ReleaseMemory(("weights", "kv_cache")))
    held = runner.loaded.speculation.rounded_output.tensors + list(runner.loaded.speculation.head.parameters.tensors())
    assert not any(tensor.untyped_storage().nbytes() for tensor in held)
    obey(runner, ResumeMemory(("weights", "kv_cache", "cuda_graph")))
    found = generate(config, REQUESTS, runner)
    assert tokens_of(*found) == answer and accept_length(found) > 2.5


def test_4_bit_output_finds_the_likeliest_token_of_the_exact_one(folder):
    loaded = ModelRunner(without_flag(folder, speculative_output_matrix="int4")).loaded
    matrix = loaded.model.head.matrix
    states = torch.randn(200, matrix.shape[1], generator=torch.Generator().manual_seed(0)).to(matrix)
    exact = (states @ matrix.T).argmax(1)
    output = loaded.speculation.head.output
    from_4_bits_alone = (states @ output.weight.dense(matrix.dtype).T).argmax(1)
    assert (from_4_bits_alone == exact).sum() < 185
    assert (output(states).argmax(1) == exact).sum() >= 195
