"""`banyan check`, on folders that hold config.json alone."""

import json
import os
import re
import shutil

import pytest
import torch

import vision_checkpoints
from banyan.check.memory import RankMemory
from banyan.cli import main
from banyan.distributed.groups import ALONE
from banyan.process.memory import MemoryStatus
from banyan.runner.loaded import LoadedModel
from banyan.settings.command_line import config_from_settings
from checkpoints import write_checkpoint
from models.variants import VARIANTS
from runner.draft_layers import write_model
from serving import Server

GIB = 1 << 30
LLAMA_8B = {  # Llama 3.1 8B, which has 8,030,261,248 parameters and 128 KiB of KV for a token
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
MLP_PARAMETERS = 32 * 3 * 4096 * 14336


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """The report's lines by label, and under "exit" the status or the error."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(flags="", **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | changes))
        with pytest.raises(SystemExit) as ending:
            main(["check", str(tmp_path), *flags.split()])
        return dict(re.findall(r"^([\w ]+): +(.*)", capsys.readouterr().out, re.MULTILINE), exit=ending.value.code)

    return run


def numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*(?:\.\d+)?", text)]


def test_the_host_tier_is_sized_from_this_machine_s_free_memory(check, monkeypatch):
    def tier(free_gib, flags=""):
        monkeypatch.setattr("banyan.check.host_tier.host_memory", lambda: MemoryStatus(free_gib * GIB, 0, 0))
        return check(f"--card-memory 80 {flags}")["Host tier"]

    assert numbers(tier(34))[0] == 20 and numbers(tier(1000))[1] == 2
    assert tier(3).startswith("none") and tier(1000, "--disable-hierarchical-cache") == "off"


def test_without_a_card_memory_is_reported_and_not_judged(check):
    report = check("--dp-size 64")
    assert report["exit"] == 0 and report["Path"].startswith("native") and report["Cards"].startswith("64 needed")
    assert numbers(report["Weights"]) == [round(2 * 8_030_261_248 / GIB, 1)]
    assert numbers(report["KV"]) == [4.0, 32768]


def test_named_size_is_shared_out_among_weights_working_memory_and_kv(check):
    report = check("--card-memory 80 --conversation-tokens 8K")
    pool, tokens, conversations, _, longest = numbers(report["KV"])
    assert pool + numbers(report["Weights"])[0] + numbers(report["Set aside"])[0] == pytest.approx(80, abs=0.2)
    assert tokens == pytest.approx(pool * GIB / (128 << 10), rel=0.002)
    assert (conversations, longest) == (tokens // 8192, 131072)


def test_each_stage_has_its_own_weights(check):
    first, _, last, _ = numbers(check("--pp-size 2 --pp-layer-partition 24,8")["Weights"])
    assert first + last == pytest.approx(15.0, abs=0.11) and first > 2 * last


def test_quantized_weights_are_counted_without_the_modules_left_out(check):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["self_attn"]}
    expected = (2 * 8_030_261_248 - MLP_PARAMETERS) / GIB
    assert numbers(check(quantization_config=fp8)["Weights"]) == [pytest.approx(expected, abs=0.06)]


def test_modelopts_own_file_sizes_mixed_weights(check, tmp_path):
    layers = {f"model.layers.{i}.mlp": {"quant_algo": "NVFP4"} for i in range(32)}
    layers |= {"model.layers.*.self_attn.?_proj": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    table = 128256 * 4096
    attention = 32 * 4096 * (2 * 4096 + 2 * 1024)
    expected = (2 * table + attention + (MLP_PARAMETERS + table) * 9 / 16) / GIB
    assert numbers(check("--quantization modelopt_mixed")["Weights"]) == [pytest.approx(expected, abs=0.06)]


def test_call_format_is_named_if_there_is_a_template(check, tmp_path):
    assert check()["Tool calls"].startswith("unknown")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[-1].content }}"}))
    assert check("--tool-call-parser hermes")["Tool calls"] == "hermes format, from --tool-call-parser"


def test_tower_is_counted_unless_a_flag_or_the_card_leaves_it_out(check, tmp_path):
    """Qwen3-VL-8B has 8,767,123,696 parameters, of which its tower has 576,388,336."""
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(vision_checkpoints.PUBLISHED_QWEN3_PROCESSOR))
    text = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    keys = text | {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl"}
    keys |= {"text_config": text, "vision_config": {"out_hidden_size": 4096}}
    seeing = check("--card-memory 80", **keys)
    text_only = check("--card-memory 80 --language-model-only", **keys)
    assert numbers(seeing["Weights"]) == [round(2 * 8_767_123_696 / GIB, 1)] and "Images" not in seeing
    assert numbers(text_only["Weights"]) == [round(2 * (8_767_123_696 - 576_388_336) / GIB, 1)]
    assert 1 < numbers(seeing["Set aside"])[0] - numbers(text_only["Set aside"])[0] < 4

    tight = numbers(text_only["Weights"])[0] + numbers(text_only["Set aside"])[0] + 1
    report = check(f"--card-memory {tight}", **keys)
    assert report["exit"] == 0 and "leaves no memory" in report["Images"]


def test_fallback_is_named_and_weighed(check):
    report = check("--model-impl transformers")
    assert report["Path"].startswith("fallback") and numbers(report["Weights"]) == [15.0]


@pytest.mark.parametrize(
    ("flags", "changes", "complaint"),
    [
        ("--card-memory 12", {}, "weights take 15.0 GiB"),
        ("--card-memory 17", {}, "no memory for a KV pool"),
        ("--tp-size 3", {}, "--tp-size may be 1, 2, 4, 8"),
        ("--context-length 1M", {}, "the model takes from 1 to 131,072"),
        ("--speculative-algorithm NEXTN", {}, "without a built-in draft layer"),
        ("--tool-call-parser hermez", {}, "--tool-call-parser"),
        ("--tp-size 8", {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}, "has sparse attention"),
        ("", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_line_that_would_not_start_is_refused_in_one_line(check, flags, changes, complaint):
    error = check(flags, **changes)["exit"]
    assert complaint in error and "\n" not in error


def test_this_machines_cards_are_counted(check, tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-1f, NVIDIA L4, 23034, 580.65.06'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "need GPUs 0 to 1, and it has 1" in check("--tp-size 2")["exit"]


def assert_outline_weighs_as_the_model(folder, **settings):
    config = config_from_settings({"model_path": folder, **settings})
    cpu = torch.device("cpu")
    assert RankMemory.of(config, 0, cpu).weights == LoadedModel.load(config, ALONE, cpu).weight_bytes


@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8"}, {"enable_lora": True}])
def test_weights_are_those_that_a_real_load_holds(tmp_path, settings):
    assert_outline_weighs_as_the_model(write_checkpoint(tmp_path), **settings)


def test_built_in_draft_layer_is_weighed(tmp_path):
    write_model(tmp_path, "qwen3.5-moe")
    assert_outline_weighs_as_the_model(tmp_path, speculative_output_matrix="int4")


QWEN_27B = {  # the text model of Qwen3.5-27B, without quantization
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}


def test_draft_layer_is_the_default_and_costs_little_beside_its_weights_and_its_kv(check):
    plain = check("--card-memory 100 --speculative-algorithm NONE", **QWEN_27B)
    drafting = check("--card-memory 100", **QWEN_27B)
    assert plain["Drafts"] == "none" and drafting["Drafts"].startswith("NEXTN")
    layer_parameters = 5120 * (2 * 5120 + (2 * 24 + 2 * 4 + 24) * 256 + 3 * 17408)
    rounded_output_bytes = 248320 * 5120 * (1 / 2 + 4 / 128)
    added = (2 * layer_parameters + rounded_output_bytes) / GIB
    assert numbers(drafting["Weights"])[0] - numbers(plain["Weights"])[0] == pytest.approx(added, abs=0.1)
    plain_gib, plain_tokens, *_ = numbers(plain["KV"])
    unavoidable = 16 / 17 * (1 - added / plain_gib)
    assert numbers(drafting["KV"])[1] > 0.97 * unavoidable * plain_tokens


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--pp-size 2", "cannot use --pp-size with"),
        ("--disaggregation-mode decode", "must agree"),
        ("--load-format dummy", "would be random"),
        ("--card-memory 74", "would not hold 262,144 tokens"),
        ("--card-memory 64 --context-length 4096", "It would take"),
    ],
)
def test_draft_layer_that_gives_way_is_named_with_the_reason(check, flags, reason):
    report = check(flags, **QWEN_27B)
    assert report["exit"] == 0 and report["Drafts"].startswith("none") and reason in report["Drafts"]


def test_weights_on_disk_tell_whether_the_draft_layer_is_there(tmp_path):
    family, settings = VARIANTS["qwen3.5-moe"]
    config = config_from_settings({"model_path": write_checkpoint(tmp_path, family, **settings)})
    assert "saved without it" in RankMemory.of(config, 0, torch.device("cpu")).loaded.speculation.describe()


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_has_an_outline(tmp_path, variant):
    family, settings = VARIANTS[variant]
    assert_outline_weighs_as_the_model(write_checkpoint(tmp_path, family, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("family", vision_checkpoints.FAMILIES)
def test_every_tower_has_an_outline(tmp_path, family):
    assert_outline_weighs_as_the_model(vision_checkpoints.write_vision_checkpoint(tmp_path, family))


@pytest.mark.slow
def test_serve_finds_a_conflict_before_it_looks_for_weights(tmp_path):
    whole = write_checkpoint(tmp_path / "whole")
    folder = shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with Server(folder, "--speculative-algorithm", "NEXTN", wait=False) as server:
        assert server.popen.wait(120) == 1
        assert "without a built-in draft layer" in server.log()
