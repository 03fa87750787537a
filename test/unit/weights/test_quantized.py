"""Quantized checkpoints, against transformers on the same weights expanded."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from banyan.layers.layout import Shard
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.quant.eight_bit import require_fp8, to_fnuz
from banyan_kernel.weights import Foreign, Fp8, Int4, Nvfp4
from checkpoints import write_checkpoint
from models.test_models import assert_matches_transformers, edit_weights, load, logits_of
from models.variants import DEEPSEEK, EXPERTS, GEMMA4_MOE, NEMOTRON_LATENT
from weights.writers import (
    awq,
    bitsandbytes,
    compressed,
    compressed_act_order,
    compressed_nvfp4,
    fp8_block,
    fp8_tensor,
    gptq,
    modelopt,
    modelopt_fp8_blocks,
    modelopt_nvfp4,
    quantize_checkpoint,
    unstack_experts,
)

WIDE = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32}
SPARSE = WIDE | EXPERTS | {"moe_intermediate_size": 128}
ONE_FULL_LAYER = {"layer_types": ["full_attention"]}
LATENT_EXPERTS = {"hybrid_override_pattern": "*E", "hidden_size": 192, "head_dim": 32, "moe_latent_size": 128}
LATENT_EXPERTS |= {"moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128}
MODELS = {
    "llama": ("llama", WIDE | {"attention_bias": True}),
    "fused": ("phi3", WIDE | {"pad_token_id": None}),
    "experts": ("qwen3_moe", SPARSE),
    "stacked": ("qwen3_moe", SPARSE | {"original_format": False}),
    "gemma4": ("gemma4_text", GEMMA4_MOE | WIDE | ONE_FULL_LAYER | {"moe_intermediate_size": 128}),
    "latent": (
        "deepseek_v3",
        DEEPSEEK | {"hidden_size": 192, "kv_lora_rank": 160, "q_lora_rank": 48, "v_head_dim": 16},
    ),
    "latent-experts": ("nemotron_h", NEMOTRON_LATENT | LATENT_EXPERTS),
}
FLOAT8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
TOKENS, STATIC = FLOAT8 | {"strategy": "token", "dynamic": True}, FLOAT8 | {"strategy": "tensor"}
GROUPS = INT4 | {"strategy": "group", "group_size": 64}
FORMATS = {  # a writer, what holds its weights, and the models to try
    "fp8": (fp8_tensor(static=False), Fp8, "llama"),
    "fp8, static": (fp8_tensor(static=True), Fp8, "llama fused experts latent-experts"),
    "fp8, blocks": (fp8_block(), Fp8, "llama fused experts stacked latent gemma4"),
    "fp8, small blocks": (fp8_block(32, 32), torch.Tensor, "llama"),
    "compressed fp8, static": (compressed(STATIC, STATIC), Fp8, "llama"),
    "compressed fp8, rows": (compressed(FLOAT8 | {"strategy": "channel"}, TOKENS), Fp8, "fused"),
    "compressed fp8, weights only": (compressed(FLOAT8 | {"strategy": "channel"}), Fp8, "llama"),
    "compressed fp8, blocks": (
        compressed(FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}, TOKENS), Fp8, "llama",
    ),
    "compressed int4": (compressed(GROUPS), Int4, "llama experts"),
    "compressed int4, zeros": (compressed(GROUPS | {"symmetric": False}), Int4, "fused"),
    "compressed int4, rows": (compressed(INT4 | {"strategy": "channel"}), Int4, "llama"),
    "compressed int4, act-order": (compressed_act_order(64), Int4, "llama"),
    "compressed nvfp4": (compressed_nvfp4(), Nvfp4, "llama"),
    "compressed nvfp4, weights only": (compressed_nvfp4("NVFP4A16"), Nvfp4, "fused"),
    "modelopt nvfp4": (modelopt_nvfp4(), Nvfp4, "experts latent latent-experts"),
    "modelopt fp8": (modelopt("FP8", fp8_tensor(static=True).write), Fp8, "llama"),
    "modelopt fp8, rows": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN", compressed(FLOAT8 | {"strategy": "channel"}).write), Fp8, "llama",
    ),
    "modelopt fp8, blocks": (modelopt_fp8_blocks(), Fp8, "llama"),
    "gptq": (gptq(128), Int4, "llama fused experts latent latent-experts"),
    "gptq, act-order": (gptq(64, act_order=True), Int4, "llama experts"),
    "gptq v2, rows": (gptq(-1, version="gptq_v2"), Int4, "llama"),
    "gptq, small groups": (gptq(16), torch.Tensor, "llama"),
    "awq": (awq(64), Int4, "llama fused experts"),
    "bitsandbytes nf4, nested": (bitsandbytes("nf4", nested=True), Foreign, "llama fused experts"),
    "bitsandbytes fp4": (bitsandbytes("fp4"), Foreign, "llama"),
    "bitsandbytes int8": (bitsandbytes("int8"), torch.Tensor, "llama"),
}  # fmt: skip
Q, K, DOWN = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.k", "mlp.down"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def plain(model, seed):
        family, settings = MODELS[model]
        return write_checkpoint(tmp_path_factory.mktemp(model), family, seed=seed, **settings)

    def quantized(name, model="llama", seed=0, **options):
        if name is None:
            return plain(model, seed)
        return quantize_checkpoint(plain(model, seed), tmp_path_factory.mktemp(model), FORMATS[name][0], **options)

    return quantized


def keep_inputs_exact(model):
    """The expanded model rounds no activations."""
    for product in model.parameters.quantized:
        if isinstance(product.weight, Fp8):
            object.__setattr__(product.weight, "rounds_inputs", False)
    return model


def test_gemma_4_loads_a_4_bit_module_for_each_expert(folders, tmp_path):
    stacked = folders(None, "gemma4")
    numbered = shutil.copytree(stacked, tmp_path / "numbered")
    unstack_experts(numbered / "model.safetensors")
    assert_matches_transformers(load(numbered), stacked)
    quantized, expanded = quantize_checkpoint(numbered, tmp_path, gptq(64))
    model = load(quantized)
    _, sparse = model.layers[0][1].mixer.blocks
    assert type(sparse.mixer.experts.down.weight) is Int4
    torch.testing.assert_close(logits_of(model), logits_of(load(expanded)), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, row in FORMATS.items() for kind in row[2].split()])
def test_logits_are_those_of_the_expanded_weights(name, kind, folders):
    quantized, expanded = folders(name, kind)
    model, held = load(quantized), FORMATS[name][1]
    assert type(model.layers[0][0].mixer.output.weight) is held
    if kind in ("experts", "stacked"):
        assert type(model.layers[0][1].mixer.experts.down.weight) is (torch.Tensor if held is Foreign else held)
    if kind == "latent-experts":
        assert type(model.layers[1][0].mixer.experts.down.weight) is held
    as_served = logits_of(model)
    assert_matches_transformers(keep_inputs_exact(model), expanded, 2e-4)
    rounding = (as_served - logits_of(model)).abs().median()
    assert 0 < rounding < 0.2 if held is Fp8 and "weights only" not in name else rounding == 0


@pytest.mark.parametrize("name", FORMATS)
def test_cuts_take_their_part_of_a_quantized_weight(name, folders):
    quantized, expanded = folders(name)
    keys, exact = json.loads((quantized / "config.json").read_text()), load_file(expanded / "model.safetensors")
    for inputs in Shard(128, 256, 256), Shard(64, 256, 256), Shard(4, 14, 256):
        weights = Weights(ModelConfig(str(quantized)), keys, (), torch.float32, torch.device("cpu"), 8)
        weights.elsewhere("model", "lm_head")
        fused = weights.linear({Q: Shard(100, 128, 128), K: Shard(3, 39, 64)}, 192)
        down = weights.linear({DOWN: 192}, inputs)
        weights.load()
        assert type(fused.weight) is FORMATS[name][1]
        if inputs.start == 128 and "act-order" not in name:
            assert type(down.weight) is FORMATS[name][1]
        torch.testing.assert_close(weights.read(f"{Q}.weight"), exact[f"{Q}.weight"][100:])
        torch.testing.assert_close(weights.read(f"{K}.weight"), exact[f"{K}.weight"][3:39])
        torch.testing.assert_close(weights.read(f"{DOWN}.weight"), exact[f"{DOWN}.weight"][:, inputs.within()])


@pytest.mark.parametrize(
    ("gate_rows", "up_rows", "block_rows"),
    [
        (Shard(128, 256, 256), Shard(128, 256, 256), 128),
        (Shard(0, 256, 256), Shard(0, 200, 256), 128),
        (Shard(0, 64, 256), Shard(0, 256, 256), 1),
        (Shard(0, 128, 256), Shard(64, 192, 256), 1),
    ],
)
def test_rows_share_their_scales_unless_a_cut_splits_a_block(gate_rows, up_rows, block_rows, folders):
    quantized, expanded = folders("fp8, blocks")
    keys, exact = json.loads((quantized / "config.json").read_text()), load_file(expanded / "model.safetensors")
    weights = Weights(ModelConfig(str(quantized)), keys, (), torch.float32, torch.device("cpu"), 8)
    weights.elsewhere("model", "lm_head")
    pieces = {"model.layers.0.mlp.gate_proj": gate_rows, "model.layers.0.mlp.up_proj": up_rows}
    fused = weights.linear(pieces, 192)
    weights.load()
    assert fused.weight.block_rows == block_rows
    for module, rows in pieces.items():
        torch.testing.assert_close(weights.read(f"{module}.weight"), exact[f"{module}.weight"][rows.within()])


@pytest.mark.parametrize(
    "name", ["fp8, static", "fp8, blocks", "gptq, act-order", "awq", "modelopt nvfp4", "bitsandbytes fp4"]
)
def test_update_from_another_checkpoint_equals_loading_it(name, folders):
    model, new = load(folders(name)[0]), folders(name, seed=1)[0]
    addresses = [tensor.data_ptr() for tensor in model.parameters.tensors()]
    model.parameters.check_update(load_file(new / "model.safetensors"), complete=True).write()
    assert torch.equal(logits_of(model), logits_of(load(new)))
    assert addresses == [tensor.data_ptr() for tensor in model.parameters.tensors()]


@pytest.mark.parametrize(("name", "error"), [("fp8, blocks", 0.03), ("gptq, act-order", 0.1), ("modelopt nvfp4", 0.1)])
def test_unquantized_update_is_rounded_to_the_models_format(name, error, folders):
    weights, sent = load(folders(name)[0]).parameters, load_file(folders(None, seed=1) / "model.safetensors")
    weights.check_update(sent).write()
    for key in f"{K}.weight", f"{DOWN}.weight":
        assert 0 < (weights.read(key) - sent[key]).norm() < error * sent[key].norm()


def test_update_that_a_format_cannot_store_is_refused(folders):
    with pytest.raises(StartupError, match=f"needed with them: {K}.weight"):
        load(folders("awq")[0]).parameters.check_update({f"{Q}.weight": torch.ones(128, 192)})
    with pytest.raises(StartupError, match=f"Quantized in another way: {DOWN}.weight"):
        load(folders("fp8, blocks")[0]).parameters.check_update(load_file(folders("fp8")[0] / "model.safetensors"))


@pytest.mark.parametrize("name", ["fp8, static", "compressed fp8, static"])
def test_fused_pieces_take_the_largest_input_scale(name, folders):
    quantized = folders(name)[0]
    stored = load_file(quantized / "model.safetensors")
    scales = {float(stored[f"model.layers.0.self_attn.{piece}_proj.input_scale"]) for piece in "qkv"}
    assert len(scales) == 3
    assert float(load(quantized).layers[0][0].mixer.qkv.weight.input_scale) == max(scales)


@pytest.mark.parametrize("name", ["fp8", "gptq"])
def test_ignored_modules_stay_as_they_are_even_among_fused_ones(name, folders, caplog):
    quantized, expanded = folders(name, ignore="k_proj|down_proj")
    model = load(quantized)
    assert len(model.parameters.quantized) == 2
    assert f"{Q}.weight" in caplog.text and "down_proj" not in caplog.text
    assert_matches_transformers(keep_inputs_exact(model), expanded, 2e-4)


def test_zero_biases_that_gptq_writers_add_are_passed_over(folders):
    quantized, expanded = folders("gptq")
    edit_weights(quantized, {f"{DOWN}.bias": torch.zeros(192)})
    assert_matches_transformers(load(quantized), expanded, 2e-4)
    edit_weights(quantized, {f"{DOWN}.bias": torch.ones(192)})
    with pytest.raises(StartupError, match=f"Unused: {DOWN}.bias"):
        load(quantized)


@pytest.mark.parametrize("writer", [gptq(32), awq(32)], ids=["gptq", "awq"])
def test_packing_is_that_of_another_library(writer):
    saved, method = load_file(Path(__file__).parents[2] / "data/four_bit.safetensors"), writer.config["quant_method"]
    tensors, _ = writer.write(saved["weight"])
    for suffix in ".qweight", ".qzeros", ".scales":
        assert torch.equal(tensors[suffix], saved[method + suffix])


@pytest.mark.parametrize("kind", ["llama", "experts", "stacked", "latent"])
@pytest.mark.parametrize("load_format", ["auto", "layered"])
def test_fp8_on_load_rounds_each_row_and_spares_the_head_and_routers(kind, load_format, folders):
    folder = folders(None, kind)
    weights = load(folder, quantization="fp8", load_format=load_format).parameters
    for name, stored in load_file(folder / "model.safetensors").items():
        if ("_proj" in name and "kv_b" not in name) and stored.ndim > 1:
            scales = torch.stack([stored.abs().amax(-1, keepdim=True) / 448 * 2 ** (i / 8) for i in range(8)])
            tried = (stored / scales).to(torch.float8_e4m3fn).float() * scales
            stored = tried.take_along_dim((tried - stored).norm(dim=-1, keepdim=True).argmin(0, keepdim=True), 0)[0]
        torch.testing.assert_close(weights.read(name), stored)


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("gpt_oss", {"num_local_experts": 4})])
def test_fp8_on_load_takes_weights_that_are_stored_transposed(family, settings, tmp_path):
    weights = load(write_checkpoint(tmp_path, family, **settings), quantization="fp8").parameters
    assert len(weights.quantized) == 8
    for name, stored in load_file(tmp_path / "model.safetensors").items():
        torch.testing.assert_close(weights.read(name), stored, rtol=2**-4, atol=1e-5)  # three bits of mantissa


@pytest.mark.parametrize("name", ["fp8, static", "gptq, act-order", "awq", "compressed int4", "bitsandbytes fp4"])
def test_dummy_weights_take_the_configs_format(name, folders):
    model = load(folders(name)[0], load_format="dummy")
    assert type(model.layers[0][0].mixer.qkv.weight) is FORMATS[name][1]
    assert logits_of(model).std() > 0.01


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 0.5, "v_scale": [0.25], "q_scale": 3.0}, [0.5, 0.25]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, [0.5, 2.0]),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": [1.0, 2.0]}, [0.5, 2.0]),
        ({"kv_scale": 0.5}, [0.5, 0.5]),
    ],
)
def test_kv_scales_are_read_under_each_name(scales, expected, folders):
    folder = folders("fp8")[0]
    assert load(folder).layers[0][0].mixer.kv_scales is None
    edit_weights(folder, {f"model.layers.0.self_attn.{name}": torch.tensor(scale) for name, scale in scales.items()})
    assert load(folder).layers[0][0].mixer.kv_scales.tolist() == expected


def test_fnuz_keeps_the_value_of_every_code():
    bits = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)  # but the NaNs
    weight = Fp8(bits.view(torch.float8_e4m3fn), torch.tensor([[0.3]]), torch.tensor([0.25]))
    converted = to_fnuz(weight)
    assert converted.codes.dtype == torch.float8_e4m3fnuz
    assert torch.equal(converted.codes.float() * converted.scales, weight.codes.float() * 0.3)
    assert converted.input_scale == 0.5


def test_card_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(StartupError, match="needs compute capability 8.9, and A100 has 8.0"):
        require_fp8(torch.device("cuda"))


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (gptq(128).config | {"bits": 8}, {}, r"\(gptq\) is not supported: only 4 bits"),
        (gptq(128, version="marlin").config, {}, "marlin"),
        (awq(64).config | {"version": "gemv"}, {}, "gemm layout"),
        (fp8_block().config | {"fmt": "e5m2"}, {}, "e5m2"),
        (compressed({"num_bits": 8}, {"num_bits": 8}).config, {}, "int8 weights with int8 activations"),
        (compressed({"type": "float", "num_bits": 4}).config, {}, "float4 weights load only as NVFP4"),
        (compressed(GROUPS).config | {"kv_cache_scheme": {"num_bits": 8}}, {}, "kv_cache_scheme is int8"),
        ("fp8", {}, "must be an object with a quant_method"),
        (awq(64).config, {"quantization": "fp8"}, r"already quantized \(awq\), so --quantization fp8"),
        (None, {"quantization": "awq"}, "--quantization awq cannot be applied"),
        (None, {"quantization": "fp8", "torchao_config": "int8wo"}, "Choose one"),
        (None, {"torchao_config": "int4wo-48"}, "'int4wo-48' is none of"),
    ],
)
def test_unsupported_scheme_is_refused_with_its_cause(config, flags, message, folders):
    with pytest.raises(StartupError, match=message):
        load(folders(None), json_model_override_args={"quantization_config": config}, **flags)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8", {f"{Q}.weight_scale": None}, f"{Q}.weight is F8_E4M3"),
        ("fp8", {f"{Q}.weight_scale": torch.ones(5)}, r"weight_scale is \[5\], which is not a scale"),
        ("fp8", {f"{Q}.weight": torch.ones(128, 192)}, "is F32, and its quantization needs F8_E4M3"),
        ("fp8", {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}, "k_scale must be a positive number"),
        ("fp8", {"model.layers.0.self_attn.k_scale": torch.tensor(1.0)}, "needs both"),
        ("awq", {f"{Q}.qzeros": None}, f"{Q}.qzeros is missing"),
        ("gptq", {f"{Q}.scales": torch.ones(3, 128)}, r"scales is \[3, 128\].* calls for \[2, 128\]"),
        ("gptq, act-order", {f"{Q}.g_idx": torch.full([192], 3)}, "from 0 to 2"),
        ("modelopt nvfp4", {f"{Q}.weight_scale_2": torch.tensor(torch.nan)}, "scale_2 must be one positive number"),
        ("modelopt nvfp4", {f"{Q}.weight_scale_2": torch.ones(2)}, "scale_2 must be one positive number"),
        ("modelopt nvfp4", {f"{Q}.weight_scale": torch.ones(128, 12)}, "is F32, and its quantization needs F8_E4M3"),
        ("compressed nvfp4", {f"{Q}.weight_global_scale": torch.zeros(1)}, "global_scale must be one positive"),
        ("bitsandbytes fp4", {f"{Q}.weight.absmax": torch.ones(3)}, "is damaged"),
    ],
)
def test_bad_quantized_tensor_is_refused_by_name(name, changes, message, folders):
    folder = folders(name)[0]
    edit_weights(folder, changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_method_is_found_under_a_name_with_an_underscore(folders):
    quantized, _ = folders("compressed int4")
    keys = json.loads((quantized / "config.json").read_text())
    keys["quantization_config"]["quant_method"] = "compressed_tensors"
    (quantized / "config.json").write_text(json.dumps(keys))
    assert type(load(quantized).layers[0][0].mixer.output.weight) is Int4
