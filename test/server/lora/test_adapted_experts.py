"""Adapters on routed experts and routers, against PEFT."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from adapter_folders import write_adapter
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import StartupError
from checkpoints import load_reference, write_checkpoint
from lora.test_adapted_models import check, with_adapters
from models.test_families import write_mxfp4
from models.variants import VARIANTS
from weights.test_quantized import FORMATS, MODELS, keep_inputs_exact
from weights.writers import quantize_checkpoint

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
STACKS = {"target_modules": [], "target_parameters": [GATE_UP, DOWN]}
UNGATED_STACKS = ["experts.up_proj", "experts.down_proj"]
LATENT = ["fc1_latent_proj", "fc2_latent_proj"]
PIECES = "gate_proj", "up_proj", "down_proj"


class Numbered(nn.ModuleList):
    """Experts as transformers 4 had them: a module each, so that PEFT adapts and names them as it did then."""

    def __init__(self, stacked, names):
        super().__init__()
        self.names = names
        for gate_up, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data):
            self.append(nn.ModuleDict())
            for name, weight in zip(names, (*gate_up.chunk(2), down)):
                self[-1][name] = nn.Linear(*weight.T.shape, bias=False)
                self[-1][name].weight.data = weight

    def forward(self, x, chosen, weights):
        experts = ([expert[name] for name in self.names] for expert in self)
        outputs = torch.stack([down(nn.functional.silu(gate(x)) * up(x)) for gate, up, down in experts], 1)
        return (outputs.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


KINDS = {
    "numbered": {"numbered": PIECES, "target_modules": [*PIECES, "q_proj"], "rank_pattern": {r"2\.up_proj": 18}},
    "stacked": {"r": 20},  # all-linear, which has the routers too
    "attention": {"r": 4, "target_modules": ["o_proj"]},
    "down": STACKS | {"r": 3, "target_parameters": [f"1.{DOWN}"], "alpha_pattern": {"down_proj": 7}},
}


def write_adapters(model, kinds, base=None):
    oracles = {"": load_reference(base or model)}
    for seed, (name, kind) in enumerate(kinds.items()):
        adapted, settings = copy.deepcopy(oracles[""]), dict(kind)
        if names := settings.pop("numbered", None):
            for layer in adapted.model.layers:
                layer.mlp.experts = Numbered(layer.mlp.experts, names)
        oracles[name] = write_adapter(model / name, adapted, seed, **settings)
    return oracles


def write_variant(folder, variant):
    family, settings = VARIANTS[variant]
    return write_checkpoint(folder, family, **settings)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    model = write_variant(tmp_path_factory.mktemp("sparse"), "qwen2-moe")
    return model, write_adapters(model, KINDS)


def test_peft_wrote_both_forms_and_the_routers(sparse):
    old, new = ("".join(load_file(sparse[0] / f"{name}/adapter_model.safetensors")) for name in list(KINDS)[:2])
    assert ".experts.5.up_proj.lora_A" in old
    assert all(f".mlp.{path}.lora_A" in new for path in ("experts.base_layer", "experts", "gate"))


@pytest.mark.parametrize("places", [8, 1])
def test_batch_of_both_forms_and_the_base_equals_peft(sparse, places):
    """With one place, an adapter without experts follows one with them."""
    check(with_adapters(sparse[0], KINDS, max_device_loras=places), sparse[1], 6)


@pytest.mark.gpu
def test_half_precision_in_graphs(tmp_path):
    """A token takes every expert, so that rounding cannot change its choice."""
    family, settings = VARIANTS["qwen2-moe"]
    model = write_checkpoint(tmp_path, family, **settings | {"num_experts": 3})
    check(with_adapters(model, KINDS, "float16", max_device_loras=2), write_adapters(model, KINDS), 10, tolerance=0.1)


@pytest.mark.parametrize(
    "variant, kind",
    [
        ("gpt-oss", STACKS | {"target_parameters": [GATE_UP, DOWN, "router.weight"], "rank_pattern": {DOWN: 5}}),
        ("gemma 4, experts", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gemma 4, shared KV, per-layer embeddings", {"exclude_modules": ["per_layer_model_projection"]}),
        ("nemotron-h, dense, biases", {"target_modules": ["in_proj", "q_proj", "up_proj"]}),
        ("nemotron-h, latent experts", {"target_modules": LATENT, "target_parameters": UNGATED_STACKS}),
        ("deepseek v3", {"target_modules": [*PIECES, "gate"]}),
        ("qwen2-moe-shared-like-routed", STACKS),
        ("qwen2-moe-shared-like-routed", {"target_modules": ["shared_expert_gate"]}),
    ],
)
def test_other_families(tmp_path, variant, kind):
    model = write_variant(tmp_path, variant)
    check(with_adapters(model, ["a"]), write_adapters(model, {"a": kind}), 2)


def test_mixtral_adapter_under_its_older_names(tmp_path):
    model, names = write_variant(tmp_path, "mixtral, window"), ("w1", "w3", "w2")
    oracles = write_adapters(model, {"a": {"numbered": names, "target_modules": [*names]}})
    path = model / "a/adapter_model.safetensors"
    save_file({name.replace(".mlp.", ".block_sparse_moe."): each for name, each in load_file(path).items()}, path)
    check(with_adapters(model, ["a"]), oracles, 2)


@pytest.mark.parametrize(
    "name", ["fp8, blocks", "gptq, act-order", pytest.param("modelopt nvfp4", marks=pytest.mark.slow)]
)
def test_adapter_adds_to_quantized_experts(tmp_path, name):
    family, settings = MODELS["experts"]
    (tmp_path / "quantized").mkdir()
    plain = write_checkpoint(tmp_path / "plain", family, **settings)
    model, expanded = quantize_checkpoint(plain, tmp_path / "quantized", FORMATS[name][0])
    oracles, config = write_adapters(model, {"a": STACKS}, expanded), with_adapters(model, ["a"])
    config = replace(config, runner=replace(config.runner, disable_cuda_graph=True))  # the weights' kind changes below
    runner = ModelRunner(config)
    assert type(keep_inputs_exact(runner.loaded.model).layers[0][1].mixer.experts.down.weight) is FORMATS[name][1]
    check(config, oracles, 2, tolerance=1e-3, runner=runner)


def write_adapted_mxfp4(folder):
    unpacked = write_mxfp4(folder, intermediate_size=160)  # five blocks, which two ranks share unevenly
    return {"a": write_adapter(folder / "a", copy.deepcopy(unpacked), **STACKS), "": unpacked}


def test_adapter_adds_to_mxfp4_experts(tmp_path):
    oracles = write_adapted_mxfp4(tmp_path)
    check(with_adapters(tmp_path, ["a"]), oracles, 2)


def test_experts_get_room_only_when_asked(sparse):
    model, oracles = sparse
    without, asked = (
        ModelRunner(with_adapters(model, ["attention"], lora_target_modules=targets, max_lora_rank=48)).adapters
        for targets in (None, ["all", "experts"])
    )
    with pytest.raises(StartupError, match=r"no adapter at model.layers.1.mlp.experts.down_proj.*without experts"):
        without.read("late", str(model / "down"))
    assert asked.read("late", str(model / "stacked")).shape == asked.banks.memory.shape[1:]
    # 2 layers of 6 experts, 64 by 32, in 16 ranks. Its attention adapter does not carry them.
    spared = asked.banks.memory.shape[2] - asked.images["attention"].shape[1]
    assert spared == 2 * 6 * 16 * 3 * (64 + 32)


INNER = "base_model.model.model.layers.0.mlp.experts.base_layer"
A, B = f"{INNER}.lora_A.weight", f"{INNER}.lora_B.weight"


@pytest.mark.parametrize(
    "settings, edit, cause",
    [
        ({}, lambda a, b: (a[:200], b[:, :200]), r"gate_up_proj is \[5, 64, 64\] instead of \[6, 64, 64\]"),
        ({}, lambda a, b: (a[:201], b[:, :201]), "gate_up_proj the rank 40, and its factors"),
        ({}, lambda a, b: (a, b / 0), "gate_up_proj are not all finite"),
        ({"target_parameters": ["gate.weight"]}, lambda a, b: (a, b), "mlp.experts the rank 20, and its factors"),
    ],
)
def test_bad_stack_is_refused_with_its_cause(sparse, tmp_path, settings, edit, cause):
    keys = json.loads((sparse[0] / "stacked/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(keys | settings))
    tensors = load_file(sparse[0] / "stacked/adapter_model.safetensors")
    tensors[A], tensors[B] = (each.clone() for each in edit(tensors[A], tensors[B]))
    save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "adapter_model.safetensors")
    config = with_adapters(sparse[0], [])
    with pytest.raises(StartupError, match=f"The adapter 'bad' cannot be loaded.*{cause}"):
        ModelRunner(replace(config, lora=replace(config.lora, lora_paths=[f"bad={tmp_path}"])))
