"""Writes a 4-bit copy of a checkpoint, rounded to the nearest and with no calibration.

    python benchmark/tools/four_bit.py SOURCE DESTINATION [--format gptq|nvfp4|mixed] [--group 128] [--dense]

It is for measuring speed and memory. A calibrated checkpoint has the same layout, and answers better. The source has
16 bits or block FP8. `nvfp4` and `mixed` are in ModelOpt's layout, and `mixed` follows NVIDIA's Qwen checkpoints: NVFP4
for the MLPs, the experts and the head, and FP8 for the rest.

`--dense` writes the same rounded weights as an ordinary checkpoint, so that the yardstick can check the answers:

    python benchmark/tools/four_bit.py SOURCE PACKED
    python benchmark/tools/four_bit.py SOURCE FOLDER/llama-8b --dense
    python benchmark/yardstick/run.py llama-8b --workdir FOLDER \\
        'python -m server --model-path PACKED --served-model-name {model} --port {port} --context-length 32768'
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from banyan.weights.quant.four_bit import Codes
from banyan.weights.quant.nvfp4 import Nvfp4Codes
from banyan_kernel.weights import E4M3_MAX, FP8_BLOCK, NVFP4_BLOCK, Fp8, narrowed

MATMUL = re.compile(r".+\.layers\.\d+\..*(_proj|_proj_qkv|_proj_z|\.w[123])")
HEAD = "lm_head"
LARGEST_INPUT = 64  # that static FP8 holds, in place of a calibration


class Rounded(NamedTuple):
    tensors: dict[str, Tensor]  # by what follows the module's name
    held: Codes | Nvfp4Codes | Fp8


def words(entries: Tensor) -> Tensor:
    """Eight adjacent entries of a row to a 32-bit word, the first in its lowest bits."""
    return (entries[:, 0::2] | entries[:, 1::2] << 4).flatten().view(torch.int32).view(len(entries), -1)


def to_gptq(weight: Tensor, group: int) -> Rounded:
    held = Codes.nearest(weight, group, torch.float16)
    tensors = {
        "qweight": words(held.codes).T,
        "qzeros": words(held.zeros.T - 1),
        "scales": held.scales.T,
        "g_idx": held.groups.int(),
    }
    return Rounded(tensors, held)


def to_nvfp4(weight: Tensor) -> Rounded:
    held = Nvfp4Codes.nearest(weight)
    return Rounded({"weight": held.octets, "weight_scale": held.scales, "weight_scale_2": held.global_scale[0]}, held)


def to_fp8(weight: Tensor) -> Rounded:
    scale = weight.abs().max().float() / E4M3_MAX
    codes = narrowed(weight.float() / scale, torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(LARGEST_INPUT / E4M3_MAX)}
    return Rounded(tensors, Fp8(codes, scale.expand(len(codes), 1)))


def choose_algorithm(module: str, weight: Tensor, args: argparse.Namespace) -> str | None:
    is_quantized = MATMUL.fullmatch(module) or (module == HEAD and args.format == "mixed")
    if not is_quantized:
        return None
    if args.format == "gptq":
        return None if weight.shape[1] % args.group else "GPTQ"
    if args.format == "mixed" and "_attn." in module:
        return "FP8"
    return None if weight.shape[1] % NVFP4_BLOCK else "W4A16_NVFP4"


def convert_file(path: Path, args: argparse.Namespace, algorithms: dict[str, str]) -> dict[str, Tensor]:
    """Enters each module that it quantizes in `algorithms`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stored = load_file(path, device)
    converted = {}
    for name, tensor in stored.items():
        if name.endswith("_scale_inv"):
            continue
        if f"{name}_scale_inv" in stored:
            tensor = Fp8(tensor, stored[f"{name}_scale_inv"].float(), block_rows=FP8_BLOCK).dense(torch.bfloat16)
        module = name.removesuffix(".weight")
        algorithm = choose_algorithm(module, tensor, args) if module != name else None
        if algorithm is None:
            converted[name] = tensor
            continue
        algorithms[module] = algorithm
        if algorithm == "GPTQ":
            rounded = to_gptq(tensor, args.group)
        else:
            rounded = to_fp8(tensor) if algorithm == "FP8" else to_nvfp4(tensor)
        parts = {"weight": rounded.held.dense(tensor.dtype)} if args.dense else rounded.tensors
        converted |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
    return {name: tensor.contiguous().cpu() for name, tensor in converted.items()}


def quantization_config(args: argparse.Namespace, algorithms: dict[str, str]) -> dict[str, Any]:
    if args.format == "gptq":
        return {"quant_method": "gptq", "bits": 4, "group_size": args.group, "desc_act": False, "sym": False}
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def write_copy(args: argparse.Namespace) -> None:
    destination = args.destination
    destination.mkdir(parents=True)
    index: dict[str, str] = {}
    algorithms: dict[str, str] = {}
    for path in sorted(filter(Path.is_file, args.source.iterdir())):
        if path.suffix != ".safetensors":
            shutil.copyfile(path, destination / path.name)
            continue
        tensors = convert_file(path, args, algorithms)
        save_file(tensors, destination / path.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, path.name)

    keys = json.loads((args.source / "config.json").read_bytes())
    keys.pop("quantization_config", None)
    if not args.dense:
        keys["quantization_config"] = quantization_config(args, algorithms)
    (destination / "config.json").write_text(json.dumps(keys, indent=2))
    (destination / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--format", choices=["gptq", "nvfp4", "mixed"], default="gptq")
    parser.add_argument("--group", type=int, default=128, help="of GPTQ")
    parser.add_argument("--dense", action="store_true")
    write_copy(parser.parse_args())
