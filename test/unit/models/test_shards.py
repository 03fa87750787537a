"""Parameters that hold part of each stored tensor, and weights that are replaced in place."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from banyan.layers.layout import Shard
from banyan.models.load import load_model
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights import copy as weight_copy
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule, transpose
from checkpoints import write_checkpoint
from models.variants import GLM

CPU = torch.device("cpu")


@pytest.mark.parametrize("buffer", [40, 300, 1 << 16])
@pytest.mark.parametrize("form", ["pieces", "fused", "transposed"])
def test_cuts_take_their_part_of_each_stored_tensor(form, buffer, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_copy, "BUFFER_BYTES", buffer)
    q, k, bias, experts = torch.randn(8, 12), torch.randn(4, 12), torch.randn(12), torch.randn(4, 10, 12)
    tensors = {"qk.weight": torch.cat([q, k]), "qk.bias": bias, "moe.both": experts}
    if form == "pieces":
        tensors = {"q.weight": q, "k.weight": k, "q.bias": bias[:8], "k.bias": bias[8:]}
        for i, expert in enumerate(experts):
            tensors |= {f"moe.{i}.gate.weight": expert[:5], f"moe.{i}.up.weight": expert[5:]}
    elif form == "transposed":
        tensors |= {name: tensors[name].mT for name in ("qk.weight", "moe.both")}
    tensors |= {"plain": experts, "layers.1.weight": q}
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, tmp_path / "model.safetensors")

    rules = (NameRule(r"qk\.weight|both", relayout=transpose),) if form == "transposed" else ()
    weights = Weights(ModelConfig(str(tmp_path)), {}, rules, torch.float32, CPU, 8)
    linear = weights.linear({"q": Shard(4, 8, 8), "k": Shard(1, 3, 4)}, Shard(3, 9, 12), bias=True, whole="qk")
    stack = weights.stacked(
        "moe", "both", Shard(1, 3, 4), dict.fromkeys(["gate", "up"], Shard(2, 4, 5)), Shard(6, 12, 12)
    )
    plain = weights.tensor("plain", Shard(2, 4, 4), [Shard(0, 2, 5), Shard(3, 5, 5)], 12)
    with pytest.raises(StartupError, match=r"Unused: layers.1.weight\.$"):
        weights.load()
    weights.elsewhere("layers.1")
    weights.load()
    assert torch.equal(linear.weight, torch.cat([q[4:8], k[1:3]])[:, 3:9])
    assert torch.equal(linear.bias, bias[[4, 5, 6, 7, 9, 10]])
    assert torch.equal(stack, experts[1:3, [2, 3, 7, 8], 6:])
    assert torch.equal(plain, experts[2:, [0, 1, 8, 9]])


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("gemma2", {}), ("glm4_moe", GLM), ("gpt_oss", {"num_local_experts": 4})]
)
def test_update_in_two_halves_reads_back_as_it_was_sent(family, settings, tmp_path):
    old, new = (write_checkpoint(tmp_path / str(seed), family, seed=seed, **settings) for seed in (0, 1))
    weights, sent = load_model(ModelConfig(str(old)), CPU).parameters, load_file(new / "model.safetensors")
    addresses = [tensor.data_ptr() for tensor in weights.tensors()]
    for half in range(2):
        weights.check_update(dict(list(sent.items())[half::2])).write()
    for name, tensor in sent.items():
        torch.testing.assert_close(weights.read(name), tensor)
    assert addresses == [tensor.data_ptr() for tensor in weights.tensors()]


def test_bad_update_is_refused_by_name(tmp_path):
    weights = load_model(ModelConfig(str(write_checkpoint(tmp_path, tie_word_embeddings=True))), CPU).parameters
    norm, matrix = {"model.norm.weight": torch.ones(64)}, torch.ones(320, 64)
    for tensors, complete, message in [
        (norm, True, "Missing: model.embed_tokens.weight"),
        (norm | {"model.other": matrix}, False, "Unused: model.other"),
        ({"model.norm.weight": torch.ones(3)}, False, r"is \[3\] instead of \[64\]"),
        ({"model.norm.weight": torch.ones(64).bool()}, False, "is torch.bool"),
        ({"lm_head.weight": matrix, "model.embed_tokens.weight": -matrix}, False, "ties lm_head.weight"),
    ]:
        with pytest.raises(StartupError, match=message):
            weights.check_update(tensors, complete)
    with pytest.raises(StartupError, match="no weight named 'model.other'"):
        weights.read("model.other")
