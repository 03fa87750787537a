"""Weights that other libraries save, quantize or compile."""

import json
import sys
from dataclasses import replace
from pathlib import PurePosixPath

import pytest
import torch
import transformers
from safetensors.torch import load_file

from banyan.models.load import open_model
from banyan.settings.config import ModelConfig, StartupError
from banyan_kernel.weights import Foreign, Fp8
from checkpoints import load_reference, write_checkpoint
from models.test_models import PROMPT, load, logits_of
from runner.driving import configure, conversations, generate, tokens_of

CPU = torch.device("cpu")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **WIDE)


def assert_same_logits(model, reference, tolerance=2e-4):
    with torch.no_grad():
        expected = reference(PROMPT[None]).logits[0]
    torch.testing.assert_close(logits_of(model, [len(PROMPT)]), expected, atol=tolerance, rtol=0)


@pytest.fixture
def pickled(tmp_path):
    """A checkpoint without its weights, and those."""
    tensors = load_file(write_checkpoint(tmp_path / "model") / "model.safetensors")
    tensors, expected = {name: x.clone() for name, x in tensors.items()}, logits_of(load(tmp_path / "model"))
    (tmp_path / "model/model.safetensors").unlink()
    return tmp_path / "model", tensors, expected


@pytest.mark.parametrize("form", ["one file", "legacy", "wrapped", "shards"])
def test_pickled_weights_load(form, pickled):
    folder, tensors, expected = pickled
    if form == "shards":
        index = {name: f"part-{i % 2}.bin" for i, name in enumerate(tensors)}
        for file in set(index.values()):
            torch.save({name: x for name, x in tensors.items() if index[name] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    elif form == "wrapped":
        torch.save({"state_dict": tensors, "epoch": 3}, folder / "last.pt")
    else:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form != "legacy")
    for load_format in "auto", "pt":
        assert torch.equal(logits_of(load(folder, load_format=load_format)), expected)
    with pytest.raises(StartupError, match="model.safetensors is missing"):
        load(folder, load_format="safetensors")


def test_fallback_reads_pickled_weights(pickled):
    folder, tensors, _ = pickled
    torch.save(tensors, folder / "pytorch_model.bin")
    model = open_model(ModelConfig(str(folder), model_impl="transformers"), CPU)
    assert torch.equal(model.embedding, tensors["model.embed_tokens.weight"])
    with pytest.raises(StartupError, match="Only our own decoder's weights can be quantized"):
        open_model(ModelConfig(str(folder), model_impl="transformers", quantization="fp8"), CPU)


def test_pickle_of_more_than_tensors_or_a_cut_one_is_refused(pickled):
    folder, tensors, _ = pickled
    path = folder / "pytorch_model.bin"
    for content, message in (tensors | {"path": PurePosixPath()}, "more than tensors"), ([1], "dictionary of tensors"):
        torch.save(content, path)
        with pytest.raises(StartupError, match=message):
            load(folder)
    torch.save(tensors, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match="pytorch_model.bin is truncated"):
        load(folder)


def test_model_that_compressed_tensors_saved(llama, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, cache = load_reference(llama), {"type": "float", "num_bits": 8}
    config = QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"], kv_cache_scheme=cache)
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_({"k_scale": 0.5, "v_scale": 0.25}.get(name.rpartition(".")[2], 0.04))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours, reference = load(tmp_path), load_reference(llama)
    assert ours.layers[1][0].mixer.kv_scales.tolist() == [0.5, 0.25]
    compressor.decompress_model(model)
    reference.load_state_dict(model.state_dict(), strict=False)
    assert_same_logits(ours, reference)


def test_bitsandbytes_on_load_equals_transformers_and_its_saved_model(llama, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    reference = load_reference(llama, quantization_config=config, device_map="cpu")
    reference.save_pretrained(tmp_path)
    reference.dequantize(torch.float32)
    for model in load(llama, load_format="bitsandbytes"), load(llama, quantization="bitsandbytes"), load(tmp_path):
        assert isinstance(model.layers[0][1].mixer.down.weight, Foreign)
        assert_same_logits(model, reference)


@pytest.mark.parametrize("name", ["int8wo", "int8dq", "int4wo-64", "fp8wo"])
def test_torchao_equals_its_own_model_before_and_after_an_update(name, llama, tmp_path):
    import torchao.quantization as ao

    config = {
        "int8wo": ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int8dq": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        "int4wo-64": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)),
        "fp8wo": ao.Float8WeightOnlyConfig(set_inductor_config=False),
    }[name]
    model = load(write_checkpoint(tmp_path, seed=1, **WIDE), torchao_config=name, load_format="layered")
    addresses = [tensor.data_ptr() for tensor in model.parameters.tensors()]
    for folder in tmp_path, llama:
        reference = load_reference(folder)
        ao.quantize_(reference.model, config)
        with torch.inference_mode():
            assert_same_logits(model, reference, 0.15 if name == "int8dq" else 2e-4)  # a rounding may fall either way
        down = "model.layers.0.mlp.down_proj.weight"
        torch.testing.assert_close(model.parameters.read(down), reference.get_parameter(down).dequantize())
        model.parameters.check_update(load_file(llama / "model.safetensors")).write()
    assert addresses == [tensor.data_ptr() for tensor in model.parameters.tensors()]


@pytest.mark.parametrize(("name", "cause"), [("fp8dq-per_row", "cannot run on cpu"), ("gemlite-4-64", "need a GPU")])
def test_torchao_config_that_needs_a_gpu_says_so(name, cause, llama):
    with pytest.raises(StartupError, match=cause):
        load(llama, torchao_config=name)


def test_absent_library_is_named_with_its_extra(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(StartupError, match=r"pip install 'banyan-serve\[bitsandbytes\]'"):
        load(llama, quantization="bitsandbytes")


def test_model_that_pools_is_quantized_too(llama):
    pooled = open_model(ModelConfig(str(llama), is_embedding=True, quantization="fp8"), CPU)
    assert isinstance(pooled.layers[0][1].mixer.down.weight, Fp8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("llama", WIDE, {"torchao_config": "int8wo"}),
        ("llama", {}, {"model_impl": "transformers"}),
    ],
    ids=["torchao", "fallback"],
)
def test_compiled_model_writes_the_same_tokens(family, settings, flags, tmp_path):
    if "torchao_config" in flags:
        pytest.importorskip("torchao")
    config = configure(write_checkpoint(tmp_path, family, **settings | {"max_position_embeddings": 1024}))
    config, graphs = replace(config, model=replace(config.model, **flags)), torch._dynamo.utils.counters["stats"]
    requests, before = conversations(3, temperature=0), graphs["unique_graphs"]
    eager = generate(config, requests)
    compiled = generate(replace(config, runner=replace(config.runner, enable_torch_compile=True)), requests)
    assert graphs["unique_graphs"] > before
    assert list(map(tokens_of, compiled)) == list(map(tokens_of, eager))
