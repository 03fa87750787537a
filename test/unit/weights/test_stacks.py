"""Experts are read and stored several at a time, and come out as they would one by one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from banyan.layers.layout import Shard
from banyan.settings.config import ModelConfig
from banyan.weights import copy, write
from banyan.weights.model_weights import Weights
from models.test_models import edit_weights
from weights.test_quantized import folders  # noqa: F401

EXPERTS = "model.layers.0.mlp.experts"
COUNT, WIDTH, HIDDEN = 6, 128, 192
FORMATS = [None, "fp8, blocks", "fp8, static", "compressed int4, zeros", "gptq", "awq", "modelopt nvfp4"]


@pytest.fixture
def checkpoint(folders):  # noqa: F811
    """A folder to load, and its exact weights."""

    def write_in(name):
        stored, expanded = folders(name, "experts") if name else [folders(None, "experts")] * 2
        return stored, load_file(expanded / "model.safetensors")

    return write_in


def load_experts(folder, own, columns):
    keys = json.loads((folder / "config.json").read_text())
    weights = Weights(ModelConfig(str(folder)), keys, (), torch.float32, torch.device("cpu"), 8)
    weights.elsewhere("model", "lm_head")
    weights.stacked(EXPERTS, "gate_up_proj", own, {"gate_proj": columns, "up_proj": columns}, HIDDEN)
    weights.stacked(EXPERTS, "down_proj", own, {"down_proj": HIDDEN}, columns)
    weights.load()
    return weights


def assert_holds(weights, exact, own, columns):
    for expert in range(own.start, own.stop):
        gate, up, down = (f"{EXPERTS}.{expert}.{piece}_proj.weight" for piece in ("gate", "up", "down"))
        torch.testing.assert_close(weights.read(gate), exact[gate][columns.within()])
        torch.testing.assert_close(weights.read(up), exact[up][columns.within()])
        torch.testing.assert_close(weights.read(down), exact[down][:, columns.within()])


@pytest.mark.parametrize("name", FORMATS)
def test_a_ranks_experts_load_whatever_the_sizes_of_batch_and_buffer(name, checkpoint, monkeypatch):
    folder, exact = checkpoint(name)
    own, columns = Shard(1, COUNT, COUNT), Shard(64, WIDTH, WIDTH)
    monkeypatch.setattr(write, "WEIGHTS_STORED", 2 * WIDTH * HIDDEN)  # which leaves a last batch of one expert
    for buffer_bytes in 500, 30_000:
        monkeypatch.setattr(copy, "BUFFER_BYTES", buffer_bytes)
        assert_holds(load_experts(folder, own, columns), exact, own, columns)


@pytest.mark.parametrize("name", FORMATS)
def test_more_experts_take_no_more_uploads(name, checkpoint, monkeypatch):
    folder, _ = checkpoint(name)
    uploads = []
    upload = copy.Reader._upload
    monkeypatch.setattr(copy.Reader, "_upload", lambda *arguments: uploads.append(1) or upload(*arguments))
    load_experts(folder, Shard(0, 1, COUNT), Shard.of(WIDTH))
    for_one = len(uploads)
    load_experts(folder, Shard.of(COUNT), Shard.of(WIDTH))
    assert len(uploads) == 2 * for_one > 0


def test_experts_that_are_stored_in_different_types_load_one_by_one(checkpoint):
    folder, exact = checkpoint("fp8, blocks")
    name = f"{EXPERTS}.3.up_proj.weight_scale_inv"
    edit_weights(folder, {name: load_file(folder / "model.safetensors")[name].double()})
    own, columns = Shard.of(COUNT), Shard.of(WIDTH)
    assert_holds(load_experts(folder, own, columns), exact, own, columns)


def test_experts_share_the_largest_input_scale_of_all_batches(checkpoint, monkeypatch):
    folder, _ = checkpoint("fp8, static")
    edit_weights(folder, {f"{EXPERTS}.1.down_proj.input_scale": torch.tensor(50.0)})
    monkeypatch.setattr(write, "WEIGHTS_STORED", 3 * WIDTH * HIDDEN)
    _, down = load_experts(folder, Shard.of(COUNT), Shard.of(WIDTH)).quantized
    assert down.weight.input_scale.tolist() == [50.0]
