"""Quantizes tiny checkpoints. A writer gives a weight's stored tensors, and the weight that they stand for."""

import json
import re
import shutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

PRODUCT = re.compile(r"(.+(?:_proj|_mqa|\.w[123]))\.weight|(.+\.experts\.\w+_proj)")


class Writer(NamedTuple):
    config: dict
    write: Callable  # from a weight to its tensors, by what follows the module's name, and their value


def quantize_checkpoint(source, folder, writer, ignore="^$"):
    """Returns the quantized folder, and one with the same weights expanded."""
    stored, expanded = {}, load_file(source / "model.safetensors")
    for name, weight in list(expanded.items()):
        if (match := PRODUCT.fullmatch(name)) and not re.search(ignore, name):
            tensors, expanded[name] = writer.write(weight)
            stored |= {(match[1] or match[2]) + suffix: tensor for suffix, tensor in tensors.items()}
        else:
            stored[name] = weight
    for name, tensors in ("quantized", stored), ("expanded", expanded):
        shutil.copytree(source, folder / name)
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    keys = json.loads((source / "config.json").read_text()) | {"quantization_config": writer.config}
    (folder / "quantized" / "config.json").write_text(json.dumps(keys))
    return folder / "quantized", folder / "expanded"


def unstack_experts(path):
    """As the published checkpoints have them, and as the 4-bit writer takes them."""
    tensors = load_file(path)
    for stem in [name.removesuffix(".gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        stacks = *tensors.pop(f"{stem}.gate_up_proj").chunk(2, 1), tensors.pop(f"{stem}.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks):
            tensors |= {f"{stem}.{expert}.{part}_proj.weight": x.clone() for expert, x in enumerate(stack)}
    save_file(tensors, path, metadata={"format": "pt"})


def fp8_tensor(static):
    def write(weight):
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        inputs = {".input_scale": 0.1 + weight.flatten()[0].abs() / 10} if static else {}
        return {".weight": codes, ".weight_scale": scale} | inputs, codes.float() * scale

    return Writer({"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}, write)


def fp8_block(rows=128, columns=128):
    """By transformers, which takes only whole blocks."""

    def write(weight):
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        config = SimpleNamespace(weight_block_size=(rows, columns), scale_fmt="float")
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[-1] % columns, 0, -weight.shape[-2] % rows))
        codes, scales = (
            Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"m.weight": [padded]}).values()
        )
        value = codes.float() * scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        kept, name = (..., slice(weight.shape[-2]), slice(weight.shape[-1])), ".weight" if weight.ndim == 2 else ""
        return {name: codes[kept], f"{name}_scale_inv": scales}, value[kept]

    return Writer({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}, write)


def compressed(weights, activations=None):
    """By compressed-tensors, with random scales about the size that calibration would give."""

    def write(weight):
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False)).requires_grad_(False)
        model[0].weight.copy_(weight)
        apply_quantization_config(model, QuantizationConfig(config_groups=groups))
        generator = torch.Generator().manual_seed(weight.numel())
        step = float(weight.abs().max()) / (448 if weights["type"] == "float" else 10)
        model[0].weight_scale.uniform_(step, 1.5 * step, generator=generator)
        if not weights.get("symmetric", True):
            model[0].weight_zero_point.random_(-2, 3, generator=generator)
        if hasattr(model[0], "input_scale"):
            model[0].input_scale.fill_(0.1 + weight[0, 0].abs() / 10)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {name.removeprefix("0"): tensor.clone() for name, tensor in model.state_dict().items()}
        compressor.decompress_model(model)
        return tensors, model[0].weight.data.float()

    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}}
    return Writer({"quant_method": "compressed-tensors", "config_groups": groups}, write)


def compressed_nvfp4(scheme="NVFP4"):
    """By compressed-tensors, with its own choice of scales. Its decompression would round them to bfloat16."""

    def write(weight):
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False)).requires_grad_(False)
        apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}))
        module, numbers = model[0], model[0].quantization_scheme.weights
        global_scale = generate_gparam(weight.min(), weight.max())
        blocks = weight.unflatten(1, (-1, 16))
        scales, zeros = calculate_qparams(blocks.amin(2), blocks.amax(2), numbers, global_scale)
        module.weight.copy_(weight)
        module.weight_scale.copy_(scales)
        module.weight_global_scale.copy_(global_scale)
        ModelCompressor.from_pretrained_model(model).compress_model(model)
        tensors = {name.removeprefix("0"): tensor.clone() for name, tensor in model.state_dict().items()}
        return tensors, fake_quantize(weight, scales, zeros, numbers, global_scale=global_scale)

    numbers = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
    activations = numbers | {"dynamic": "local"} if scheme == "NVFP4" else None
    return Writer(compressed(numbers, activations).config | {"ignore": ["lm_head"]}, write)


def modelopt(algorithm, write):
    return Writer({"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}, write)


def modelopt_nvfp4():
    """Each tensor has its own global scale, where ModelOpt gives fused pieces the same."""

    def write(weight):
        values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
        global_scale = weight.abs().max() / (6 * 448)
        scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / global_scale).to(torch.float8_e4m3fn)
        spread = scales.float().repeat_interleave(16, 1)
        codes = ((weight / spread / global_scale)[..., None] - values).abs().argmin(2)
        tensors = {
            ".weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(),
            ".weight_scale": scales,
            ".weight_scale_2": global_scale,
            ".input_scale": torch.tensor(0.01),
        }
        return tensors, values[codes] * spread * global_scale

    return modelopt("NVFP4", write)


def modelopt_fp8_blocks():
    def write(weight):
        tensors, value = fp8_block().write(weight)
        return {".weight": tensors[".weight"], ".weight_scale": tensors[".weight_scale_inv"][:, None, :, None]}, value

    return modelopt("FP8_PB_WO", write)


def on_grid(weight, groups):
    """Codes, scales and zeros for inputs in these groups, and their value."""
    generator, shape = torch.Generator().manual_seed(weight.numel()), (len(weight), int(groups.max()) + 1)
    scales = (weight.abs().max() / 10 * (1 + torch.rand(shape, generator=generator))).half()
    zeros = torch.randint(5, 12, shape, generator=generator)
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def words(entries, order=range(8)):
    """Along the last dimension. Nibble i of a word is entry order[i] of its eight."""
    return sum(entries[:, entry::8] << 4 * nibble for nibble, entry in enumerate(order)).int()


def gptq(group, act_order=False, version="gptq"):
    """Its tensors equal AutoRound's, as do those of the next: see test_packing_is_that_of_another_library."""

    def write(weight):
        inputs = weight.shape[1]
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        groups = (shuffled if act_order else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, scales, zeros, value = on_grid(weight, groups)
        tensors = {".qweight": words(codes).T, ".qzeros": words(zeros.T - int(version == "gptq")), ".scales": scales.T}
        return tensors | {".g_idx": groups.int()}, value

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": act_order, "sym": False}
    return Writer(config | {"checkpoint_format": version}, write)


def compressed_act_order(group):
    """The library's current release no longer writes this."""

    def write(weight):
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // group
        codes, scales, zeros, value = on_grid(weight, groups)
        tensors = {"packed": words(codes), "scale": scales, "zero_point": words(zeros.T).T, "g_idx": groups.int()}
        return {f".weight_{key}": x for key, x in (tensors | {"shape": torch.tensor(weight.shape)}).items()}, value

    return Writer(compressed({"num_bits": 4, "group_size": group, "symmetric": False}).config, write)


def awq(group):
    def write(weight):
        codes, scales, zeros, value = on_grid(weight, torch.arange(weight.shape[1]) // group)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {".qweight": words(codes.T, order), ".qzeros": words(zeros.T, order), ".scales": scales.T}, value

    return Writer({"quant_method": "awq", "w_bit": 4, "q_group_size": group, "version": "GEMM"}, write)


def bitsandbytes(kind, nested=False):
    def write(weight):
        import bitsandbytes.functional as bnb

        if kind == "int8":
            codes, absmax, _ = bnb.int8_vectorwise_quant(weight.half())
            tensors = {".weight": codes, ".SCB": absmax, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
            return tensors, bnb.int8_vectorwise_dequant(codes, absmax)
        codes, state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
        tensors = {f".weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
        return tensors | {".weight": codes}, bnb.dequantize_4bit(codes, state)

    return Writer({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4" if kind == "int8" else kind}, write)
