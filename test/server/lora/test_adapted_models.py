"""Adapters under the real scheduler and runner, against PEFT."""

import copy
import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_folders import write_adapter
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import Linear
from banyan.layers.lora import AdapterBanks, Factors
from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import LoraConfig, SpeculationConfig, StartupError
from checkpoints import VOCAB_SIZE, load_reference, write_checkpoint
from models.variants import VARIANTS
from runner.driving import configure, generate, tokens_of
from runner.heads import LAYOUTS, write_head

EVERY_TOKEN = tuple(range(VOCAB_SIZE))
KINDS = "small", "patterns", "wide", "ends"


def with_adapters(model, names, dtype="float32", **lora):
    config = configure(model, dtype, chunk=30, page_size=8, max_total_tokens=2048, cuda_graph_max_bs=24)
    return replace(config, lora=LoraConfig(lora_paths=[f"{name}={model / name}" for name in names], **lora))


def check(config, oracles, count, tolerance=2e-4, runner=None):
    """All share a prefix, which none may take from another adapter. Some have their prompts scored."""
    draw, names, requests = random.Random(0), list(oracles), []
    prefix = draw.choices(EVERY_TOKEN, k=17)
    for i in range(count):
        prompt, asked = prefix + draw.choices(EVERY_TOKEN, k=i + 1) * 2, Logprobs(0, EVERY_TOKEN, None if i % 3 else 1)
        sampling = Sampling(draw.randint(3, 9), seed=i)
        requests.append(GenerateRequest(i, prompt, sampling, logprobs=asked, adapter=names[i % len(names)]))
    outputs = generate(config, requests, runner)
    speculates = config.speculation.speculative_algorithm not in (None, "NONE")
    assert any(row.verified for rows in outputs for row in rows) == speculates
    for request, rows in zip(requests, outputs):
        entries = (rows[0].opening.prompt_logprobs or []) + [entry for row in rows for entry in row.logprobs or []]
        assert len(tokens_of(rows)) == request.sampling.max_tokens
        ids = torch.tensor([request.token_ids + tokens_of(rows)[:-1]])
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
        for name, oracle in oracles.items():
            error = (ours - oracle(ids).logits[0, -len(ours) :].log_softmax(-1)).abs().max()
            assert (error < tolerance) == (name == request.adapter), (request.id, name, error)
    return [rows[0].opening.cached_tokens for rows in outputs]


@pytest.mark.parametrize("places", [8, 2, 1])
def test_batch_of_four_adapters_and_the_base_equals_peft(model, oracles, places):
    cached = check(with_adapters(model, KINDS, max_device_loras=places), oracles, 12)
    assert cached[:5] == [0] * 5 and 16 in cached


def test_drafts_are_verified_under_their_adapters(model, oracles, tmp_path):
    write_head(tmp_path, LAYOUTS["eagle, no bias"], 64, VOCAB_SIZE)
    speculation = SpeculationConfig("EAGLE", str(tmp_path), 3, 2, 6)
    check(replace(with_adapters(model, KINDS), speculation=speculation), oracles, 8)


def test_adapter_adds_to_a_quantized_base(model, oracles):
    """The oracles get the rounded weights. FP8's rounding of inputs is turned off, since they do not round."""
    config = with_adapters(model, ["wide"])
    runner = ModelRunner(replace(config, model=replace(config.model, quantization="fp8")))
    weights, rounded = runner.loaded.model.parameters, {name: copy.deepcopy(oracles[name]) for name in ("wide", "")}
    for linear in weights.linears[:-1]:
        linear.weight = replace(linear.weight, rounds_inputs=False)
    for oracle in rounded.values():
        for name, parameter in oracle.named_parameters():
            if "lora_" not in name:
                parameter.copy_(weights.read(name.removeprefix("base_model.model.").replace(".base_layer", "")))
    check(config, rounded, 4, runner=runner)


@pytest.mark.gpu
def test_half_precision_on_the_fast_products(model, oracles):
    check(with_adapters(model, KINDS, "float16", max_device_loras=2), oracles, 12, tolerance=0.1)


@pytest.mark.parametrize(
    "variant, targets",
    [
        ("gpt-2", "all-linear"),
        ("gpt-2", ["wte", "lm_head"]),
        ("gemma 2, tight caps", ["embed_tokens", "lm_head", "down_proj"]),
        ("qwen3.5, biases", "all-linear"),
        ("qwen3-next, a dense layer", ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate", "q_proj"]),
        ("phi-3, window", "all-linear"),
        ("deepseek v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_other_families(tmp_path, variant, targets):
    family, settings = VARIANTS[variant]
    model = write_checkpoint(tmp_path, family, **settings)
    oracles = {"a": write_adapter(model / "a", model, target_modules=targets), "": load_reference(model)}
    check(with_adapters(model, ["a"]), oracles, 3)


def test_ranks_of_a_tensor_parallel_model_add_up_to_the_whole():
    """Two ranks, with a fused product cut by outputs, and another by inputs."""
    torch.manual_seed(0)
    names = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "gate_up", "down")]
    fused = Factors("", torch.randn(5, 8), torch.randn(24, 5), 2)
    down = Factors("", torch.randn(20, 12), torch.randn(8, 20), 0.5)
    x, hidden, wide, narrow = torch.randn(3, 8), torch.randn(3, 12), [], []
    for half in Shard(0, 6, 12), Shard(6, 12, 12):
        first = Linear(torch.zeros(12, 8), layout=MatmulLayout(dict.fromkeys(names[:2], half), Shard.of(8), names[2]))
        second = Linear(torch.zeros(8, 6), layout=MatmulLayout({names[3]: Shard.of(8)}, half))
        banks = AdapterBanks([first, second], (), 2, 32, x)
        banks.memory[1] = banks.image({names[2]: fused, names[3]: down})
        with banks.attached({3: torch.tensor([[1, 2]] * 3, dtype=torch.int32)}):
            wide.append(first(x).unflatten(1, (2, 6)))
            narrow.append(second(hidden[:, half.start : half.stop]))
    torch.testing.assert_close(torch.cat(wide, 2).flatten(1), 2 * x @ (fused.b @ fused.a).T, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sum(narrow), 0.5 * hidden @ (down.b @ down.a).T, atol=1e-4, rtol=1e-4)


Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "settings, edit, cause",
    [
        ({"use_dora": True}, None, "sets use_dora"),
        ({"bias": "all", "modules_to_save": ["lm_head"]}, None, "sets modules_to_save, bias"),
        ({"peft_type": "IA3"}, None, "only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "changes the base"),
        ({"r": "many"}, None, r"not valid.*\$\.r"),
        ({"r": 9}, None, "the rank 9, and its factors"),
        ({"alpha_pattern": {"(": 1}}, None, "pattern"),
        ({}, lambda tensors: {}, "no tensors"),
        ({}, lambda tensors: {A: tensors[A]}, "lack lora_A or lora_B: model.layers.0.self_attn.q_proj"),
        ({}, lambda tensors: tensors | {"score.weight": torch.ones(2, 2)}, "not LoRA factors: score.weight"),
        ({}, lambda tensors: tensors | {B: tensors[B][:32].clone()}, r"q_proj is \[32, 64\] instead of \[64, 64\]"),
        ({}, lambda tensors: tensors | {B: tensors[B] / 0}, "not all finite"),
        ({}, lambda tensors: tensors | {"lm_head.weight": torch.ones(320, 64)}, "lm_head.weight, which differs"),
        ({}, renamed("layers.1.", "layers.2."), "no adapter at model.layers.2"),
        ({}, renamed("0.mlp.", "0.mlp.experts.3."), "no adapter at model.layers.0.mlp.experts.3"),
    ],
)
def test_bad_adapter_is_refused_with_its_cause(model, oracles, tmp_path, settings, edit, cause):
    keys = json.loads((model / "wide/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(keys | settings))
    tensors = load_file(model / "wide/adapter_model.safetensors")
    save_file(edit(tensors) if edit else tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartupError, match=f"The adapter 'bad' cannot be loaded.*{cause}"):
        ModelRunner(replace(configure(model), lora=LoraConfig(lora_paths=[f"bad={tmp_path}"])))


@pytest.mark.parametrize(
    "lora, cause",
    [
        ({"max_lora_rank": 32}, "the rank 40, and --max-lora-rank is 32"),
        ({"lora_target_modules": ["q_proj"]}, "no adapter at model.layers.0.mlp"),
        ({"lora_target_modules": ["query"]}, "--lora-target-modules has query"),
    ],
)
def test_adapter_beyond_the_flags_is_refused(model, oracles, lora, cause):
    with pytest.raises(StartupError, match=cause):
        ModelRunner(with_adapters(model, ["wide"], **lora))
