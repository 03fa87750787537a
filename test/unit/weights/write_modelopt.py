"""Has ModelOpt quantize tiny models for the tests. It needs nvidia-modelopt, and no GPU.

    python -m weights.write_modelopt test/data/modelopt

Beside each checkpoint go transformers' last logits for the tests' prompt, from the weights as ModelOpt decodes them.
"""

import copy
import sys
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

from checkpoints import load_reference, write_checkpoint
from models.test_models import PROMPT
from models.variants import GEMMA4_MOE, HYBRID_MOE, NEMOTRON_MOE

FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
KV_CACHE = {"*[kv]_bmm_quantizer": FP8}
KEPT = "config.json", "hf_quant_config.json", "model.safetensors"
LOGITS_KEPT = 8
QWEN_ATTENTION = "self_attn.?_proj", "in_proj_qkv", "in_proj_z", "out_proj"


def weights(numbers, *modules):
    return {f"*{module}*weight_quantizer*": numbers for module in modules}


def both(numbers, *modules):
    return weights(numbers, *modules) | {f"*{module}*input_quantizer": numbers for module in modules}


# A family, its settings, and quantizers like those of NVIDIA's published checkpoints.
RECIPES = {
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        HYBRID_MOE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        both(FP8, *QWEN_ATTENTION) | weights(NVFP4, "experts", "shared_expert.*_proj", "lm_head") | KV_CACHE,
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4_MOE | {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        both(NVFP4, "experts") | KV_CACHE,
    ),
    "nemotron-h": (
        "nemotron_h",
        NEMOTRON_MOE | {"hybrid_override_pattern": "M*E"},
        both(FP8, "in_proj", "out_proj") | both(NVFP4, "experts") | KV_CACHE,
    ),
}


def decoded(tensors):
    plain = {name: x.float() for name, x in tensors.items() if "_scale" not in name or "per_expert" in name}
    for name in [name for name in plain if f"{name}_scale" in tensors]:
        codes, scales = tensors[name], tensors[f"{name}_scale"]
        if codes.dtype != torch.uint8:
            plain[name] = codes.float() * scales
            continue
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        plain[name] = packed.dequantize(scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
    return plain


def restacked(tensors):
    """transformers reads Gemma's experts only as stacks."""
    module = "model.layers.0.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{module}.{i}.{piece}_proj.weight") for i in range(GEMMA4_MOE["num_experts"])])
        for piece in ("gate", "up", "down")
    )
    return tensors | {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}


@torch.no_grad()
def write(folder, family, settings, quantizers):
    rules = [{"quantizer_name": "*", "enable": False}]
    rules += [{"quantizer_name": name, "cfg": copy.deepcopy(numbers)} for name, numbers in quantizers.items()]
    with tempfile.TemporaryDirectory() as scratch:
        plain = write_checkpoint(Path(scratch), family, dtype=torch.bfloat16, **settings)
        model = load_reference(plain, torch.bfloat16)
        mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(PROMPT[None]))
        export_hf_checkpoint(model, export_dir=folder)

        tensors = decoded(load_file(folder / "model.safetensors"))
        save_file(restacked(tensors) if family == "gemma4_text" else tensors, plain / "model.safetensors")
        logits = load_reference(plain)(PROMPT[None]).logits[0, -LOGITS_KEPT:]
    for path in folder.iterdir():
        if path.name not in KEPT:
            path.unlink()
    save_file({"logits": logits.clone()}, folder / "logits.safetensors")


if __name__ == "__main__":
    for name, recipe in RECIPES.items():
        write(Path(sys.argv[1], name), *recipe)
