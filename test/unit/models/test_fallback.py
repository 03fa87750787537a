"""Models without a family, on transformers' code under the real scheduler and runner."""

import contextlib
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from banyan.models.fallback import loader
from banyan.models.load import open_model
from banyan.models.transformer import Transformer
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import ModelConfig, SpeculationConfig, StartupError
from checkpoints import write_checkpoint
from models.comparison import logprob_errors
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


def test_eagle_is_refused(granite):
    with pytest.raises(StartupError, match="a draft head with a model that runs on transformers"):
        ModelRunner(replace(configure(granite), speculation=SpeculationConfig("EAGLE3", str(granite))))
