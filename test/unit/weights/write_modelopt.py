"""Has ModelOpt quantize tiny models for test/data/modelopt. It needs nvidia-modelopt, and no GPU.

    python -m weights.write_modelopt FOLDER NAME...

Beside each checkpoint go the logits of transformers, given the weights as ModelOpt itself decodes them.
"""

import copy
import sys
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

from checkpoints import load_reference, write_checkpoint
from models.test_models import PROMPT
from models.variants import GEMMA4_MOE, HYBRID_MOE, NEMOTRON_MOE

FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
KV_CACHE = {"*[kv]_bmm_quantizer": FP8}
QWEN_ATTENTION = "self_attn.?_proj", "in_proj_qkv", "in_proj_z", "out_proj"


def weights(numbers, *modules):
    return {f"*{module}*weight_quantizer*": numbers for module in modules}


def both(numbers, *modules):
    return weights(numbers, *modules) | {f"*{module}*input_quantizer": numbers for module in modules}


# A family, its settings, and the quantizers of NVIDIA's published checkpoints of it.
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
    "llama": ("llama", {"num_hidden_layers": 1}, both(FP8, "_proj") | KV_CACHE),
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


@torch.no_grad()
def write(folder, family, settings, quantizers):
    rules = [{"quantizer_name": "*", "enable": False}]
    rules += [{"quantizer_name": name, "cfg": copy.deepcopy(numbers)} for name, numbers in quantizers.items()]
    with tempfile.TemporaryDirectory() as scratch:
        plain = write_checkpoint(Path(scratch), family, dtype=torch.bfloat16, **settings)
        model = load_reference(plain, torch.bfloat16)
        mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(PROMPT[None]))
        export_hf_checkpoint(model, export_dir=folder)

        save_file(decoded(load_file(folder / "model.safetensors")), plain / "model.safetensors", {"format": "pt"})
        reference, report = transformers.AutoModelForCausalLM.from_pretrained(
            plain, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        save_file({"logits": reference(PROMPT[None]).logits[0]}, folder / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        write(Path(sys.argv[1], name), *RECIPES[name])
