"""Models without a family, on transformers' code under the real scheduler and runner."""

import contextlib
import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from banyan.models.fallback import loader, trial
from banyan.models.load import open_model
from banyan.models.transformer import Transformer
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import ModelConfig, SpeculationConfig, StartupError
from checkpoints import TINY, randomize, write_checkpoint, write_tokenizer
from models.comparison import logprob_errors
from models.test_models import edit_weights
from models.variants import SHARING, VARIANTS
from runner import driving
from runner.driving import configure

OTHERS = {
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    "cohere2": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.7},
    "gpt_neox": {},
    "nemotron": {},
    "gemma3n_text": SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5] + [0.0] * 4},
    "gemma4_text": SHARING | {"global_head_dim": 32},
}
CONVOLVING = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}


def open_on_cpu(folder, **settings):
    return open_model(ModelConfig(str(folder), **settings), torch.device("cpu"))


@pytest.mark.parametrize("family", OTHERS)
def test_model_without_a_family_gives_transformers_logprobs(family, tmp_path, monkeypatch):
    if family == "gemma3n_text":  # its own code copies a constant to the device in each step, and so runs eagerly
        monkeypatch.setattr("runner.driving.no_sync", contextlib.nullcontext)
    write_checkpoint(tmp_path, family, **OTHERS[family])
    assert (
        logprob_errors(tmp_path, "float32", model_impl="transformers" if family == "gemma4_text" else "auto").max()
        < 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granite", "cohere2", "gemma4_text"])
def test_bfloat16_logprobs_are_nearly_transformers(family, tmp_path):
    write_checkpoint(tmp_path, family, dtype=torch.bfloat16, **OTHERS[family])
    assert logprob_errors(tmp_path, "bfloat16", model_impl="transformers").quantile(0.75) < 0.4


@pytest.mark.parametrize(
    "variant", ["gemma 2, tight caps", "gpt-oss", "qwen2-moe, a dense layer, window", "deepseek v3"]
)
def test_fallback_can_be_asked_for_and_has_caps_sinks_windows_and_narrow_values(variant, tmp_path, monkeypatch):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    assert isinstance(open_on_cpu(tmp_path), Transformer)
    assert not isinstance(open_on_cpu(tmp_path, model_impl="transformers"), Transformer)
    unmended = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    if driving.ON_GPU and "gemma" not in variant:  # transformers' experts wait for the device in float32
        config = ModelConfig(str(tmp_path), dtype="float32", model_impl="transformers")
        assert not open_model(config, torch.device("cuda", 0)).capturable
        monkeypatch.setattr(driving, "no_sync", contextlib.nullcontext)
    assert logprob_errors(tmp_path, "float32", unmended, model_impl="transformers").max() < 1e-4


@pytest.fixture
def granite(tmp_path):
    return write_checkpoint(tmp_path, "granite")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_impl": "native"}, "GraniteForCausalLM.*Supported: LlamaForCausalLM"),
        ({"context_length": 513}, "--context-length is 513.* 512 tokens"),
        ({"json_model_override_args": {"architectures": ["ViTModel"]}}, "ViTModel.*Supported"),
        ({"json_model_override_args": {"architectures": ["MambaForCausalLM"]}}, "Mamba.*attention interface"),
        ({"json_model_override_args": {"quantization_config": {"quant_method": "awq"}}}, "quantization_config"),
        ({"json_model_override_args": {"hidden_size": "wide"}}, "hidden_size"),
        ({"json_model_override_args": {"num_hidden_layers": 1}}, "Unused: model.layers.1"),
        ({"json_model_override_args": {"intermediate_size": 8}}, "Misshapen: model.layers.0.mlp.down_proj"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(granite, settings, message):
    with pytest.raises(StartupError, match=message):
        open_on_cpu(granite, **settings)


def test_missing_weight_is_refused_unless_weights_are_dummies(granite):
    tensors = load_file(granite / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, granite / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(StartupError, match="Missing: model.norm.weight"):
        open_on_cpu(granite)
    assert open_on_cpu(granite, load_format="dummy", dtype="bfloat16").dtype == torch.bfloat16


def test_tokens_that_meet_outside_attention_are_caught_by_type_and_by_trial(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "lfm2", **CONVOLVING)
    with pytest.raises(StartupError, match="layers of the type conv"):
        open_on_cpu(tmp_path)
    monkeypatch.setattr(loader, "LAYER_TYPES", {"conv", "full_attention"})
    with pytest.raises(StartupError, match="on a trial prompt"):
        open_on_cpu(tmp_path)


def test_experts_that_bfloat16_swaps_do_not_fail_the_trial(tmp_path, monkeypatch):
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "norm_topk_prob": True, "intermediate_size": 16}
    write_checkpoint(tmp_path, "olmoe", num_hidden_layers=6, **experts)
    tensors = load_file(tmp_path / "model.safetensors")
    routers = {name: weight for name, weight in tensors.items() if name.endswith("mlp.gate.weight")}
    edit_weights(tmp_path, {name: weight[0] + weight / 300 for name, weight in routers.items()})  # scores nearly tie
    assert open_on_cpu(tmp_path, dtype="bfloat16").dtype == torch.bfloat16
    monkeypatch.setattr(trial, "TOP_K", ())  # the routers now pick anew
    with pytest.raises(StartupError, match="on a trial prompt"):
        open_on_cpu(tmp_path, dtype="bfloat16")


def test_unsound_model_with_experts_fails_the_trial_in_bfloat16(tmp_path, monkeypatch):
    experts = {"num_dense_layers": 0, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    write_checkpoint(tmp_path, "lfm2_moe", layer_types=CONVOLVING["layer_types"], **experts)
    monkeypatch.setattr(loader, "LAYER_TYPES", {"conv", "full_attention"})
    with pytest.raises(StartupError, match="on a trial prompt"):
        open_on_cpu(tmp_path, dtype="bfloat16")


TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
MULTIMODAL = {  # each class's text model and tower
    "aya_vision": (OTHERS["cohere2"] | {"model_type": "cohere2"}, TOWER | {"model_type": "siglip_vision_model"}),
    "llava_next": ({"model_type": "granite"}, TOWER | {"model_type": "clip_vision_model"}),
    "glm4v": ({"rope_parameters": MROPE}, {"hidden_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 64}),
}


def write_multimodal(folder, family):
    text, tower = copy.deepcopy(MULTIMODAL[family])
    config = transformers.AutoConfig.for_model(family, text_config=TINY | text, vision_config=tower)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@pytest.mark.parametrize("family", MULTIMODAL)
def test_multimodal_class_is_served_as_its_text_model(family, tmp_path):
    reference = write_multimodal(tmp_path, family)
    assert logprob_errors(tmp_path, "float32", reference).max() < 1e-4


def test_tower_takes_no_memory_and_may_be_missing(tmp_path):
    reference = write_multimodal(tmp_path, "llava_next")
    text_bytes = sum(
        weight.nbytes
        for name, weight in reference.named_parameters()
        if "vision_tower" not in name and "projector" not in name
    )
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "vision_tower" not in name}
    save_file(kept, tmp_path / "model.safetensors", metadata={"format": "pt"})
    for load_format in "auto", "dummy":
        assert sum(weight.nbytes for weight in open_on_cpu(tmp_path, load_format=load_format).weights) == text_bytes
    keys = json.loads((tmp_path / "config.json").read_text())
    assert loader.count_weight_bytes(ModelConfig(str(tmp_path)), keys, torch.device("cpu")) == text_bytes


def test_eagle_is_refused(granite):
    with pytest.raises(StartupError, match="a draft head with a model that runs on transformers"):
        ModelRunner(replace(configure(granite), speculation=SpeculationConfig("EAGLE3", str(granite))))
