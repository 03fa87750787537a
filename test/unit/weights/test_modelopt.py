"""Checkpoints that ModelOpt wrote, and how its configs and mixed ones of compressed-tensors are read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights import model_weights
from banyan.weights.quant.choice import choose_quantization
from banyan_kernel.weights import Fp8, Nvfp4
from checkpoints import VOCAB_SIZE, write_checkpoint, write_tokenizer
from models.test_models import PROMPT, assert_matches_transformers, load, logits_of
from runner.driving import configure, generate
from weights.test_quantized import STATIC, keep_inputs_exact
from weights.writers import Writer, compressed, compressed_nvfp4, modelopt_nvfp4, quantize_checkpoint

DATA = Path(__file__).parents[2] / "data/modelopt"
NAMES = ["qwen3.5-moe", "gemma4-moe", "nemotron-h"]


@pytest.fixture
def published(tmp_path):
    def copy(name):
        folder = shutil.copytree(DATA / name, tmp_path / name)
        write_tokenizer(folder)
        return folder

    return copy


def edit_config(folder, edit):
    keys = json.loads((folder / "config.json").read_text())
    edit(keys)
    (folder / "config.json").write_text(json.dumps(keys))


def formats_of(model):
    return {name: matmul.weight_format for matmul in model.parameters.quantized for name in matmul.matrices[0]}


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_are_those_of_the_weights_as_modelopt_decodes_them(name, published):
    folder = published(name)
    config = configure(folder, chunk=19, page_size=8, max_total_tokens=512, disable_cuda_graph=True)
    runner = ModelRunner(config)
    keep_inputs_exact(runner.loaded.model)
    request = GenerateRequest(0, PROMPT.tolist(), Sampling(1), logprobs=Logprobs(0, tuple(range(VOCAB_SIZE)), 1))
    [[row]] = generate(config, [request], runner)

    expected = load_file(folder / "logits.safetensors")["logits"].log_softmax(1)
    entries = [*row.opening.prompt_logprobs, *row.logprobs][-len(expected) :]
    found = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def test_each_module_is_held_as_it_is_stored(published):
    folder = published("qwen3.5-moe")
    model = load(folder)
    attention, moe = (block.mixer for block in model.layers[1])
    assert type(attention.qkv.weight) is Fp8
    assert {type(x.weight) for x in (moe.experts.gate_up, moe.experts.down, moe.shared.down, model.head)} == {Nvfp4}
    stored = load_file(folder / "model.safetensors")
    assert attention.kv_scales.tolist() == [stored[f"model.layers.1.self_attn.{x}_proj.{x}_scale"] for x in "kv"]


@pytest.mark.parametrize("described_in", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("name", NAMES)
def test_either_file_alone_says_how_each_module_is_held(name, described_in, published):
    folder = published(name)
    if described_in == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        edit_config(folder, lambda keys: keys.pop("quantization_config"))
    by_tensors = formats_of(load(folder))
    assert any("experts" in weight for weight in by_tensors)
    assert formats_of(load(folder, load_format="dummy")) == by_tensors


@pytest.mark.parametrize("flag", ["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "fp8"])
def test_the_peers_flags_are_accepted(flag, published):
    assert load(published("nemotron-h"), quantization=flag).parameters.quantized


def test_card_without_fp8_keeps_nvfp4_and_expands_the_fp8_beside_it(published, monkeypatch, caplog):
    folder = published("qwen3.5-moe")
    keys = json.loads((folder / "config.json").read_text())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    choose_quantization(ModelConfig(), keys, torch.device("cuda"))
    only_fp8 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    with pytest.raises(StartupError, match="A100 has 8.0"):
        choose_quantization(ModelConfig(), only_fp8, torch.device("cuda"))

    monkeypatch.setattr(model_weights, "has_fp8", lambda device: False)
    assert {type(matmul.weight) for matmul in load(folder).parameters.quantized} == {Nvfp4}
    assert "in_proj_qkv" in caplog.text


def test_fused_pieces_keep_their_own_global_scales(tmp_path):
    quantized, expanded = quantize_checkpoint(write_checkpoint(tmp_path / "plain"), tmp_path, modelopt_nvfp4())
    weights = load(quantized).parameters
    assert len(weights.quantized[0].weight.row_scales.unique()) == 3
    for name, exact in load_file(expanded / "model.safetensors").items():
        assert torch.equal(weights.read(name), exact)


def test_config_groups_of_fp8_and_nvfp4_mix(tmp_path):
    fp8, nvfp4 = compressed(STATIC, STATIC), compressed_nvfp4()
    groups = {
        "rest": nvfp4.config["config_groups"]["group_0"],
        "attention": fp8.config["config_groups"]["group_0"] | {"targets": [r"re:.*self_attn\.[qkvo]_proj$"]},
    }
    config = fp8.config | {"config_groups": groups, "ignore": ["lm_head", "model.layers.1.mlp.down_proj"]}
    mixed = Writer(config, lambda weight: (nvfp4 if 96 in weight.shape else fp8).write(weight))  # the MLP's width
    quantized, expanded = quantize_checkpoint(write_checkpoint(tmp_path / "plain"), tmp_path, mixed, "1.mlp.down")

    model = load(quantized)
    assert [type(matmul.weight) for matmul in model.parameters.quantized] == [Fp8, Fp8, Nvfp4, Nvfp4, Fp8, Fp8, Nvfp4]
    assert_matches_transformers(keep_inputs_exact(model), expanded, 2e-4)
    stand_in = load(quantized, load_format="dummy")
    assert formats_of(stand_in) == formats_of(model)
    assert logits_of(stand_in).std() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ does not load"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "MXFP8 does not"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT8"}, "KV cache is quantized as INT8"),
    ],
)
def test_other_algorithms_are_refused_by_name(settings, message, published):
    folder = published("gemma4-moe")
    edit_config(folder, lambda keys: keys.pop("quantization_config"))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(StartupError, match=message):
        load(folder)
