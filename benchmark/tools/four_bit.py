"""Writes a 4-bit copy of a checkpoint in GPTQ's format, rounded to the nearest and with no calibration.

    python benchmark/tools/four_bit.py SOURCE DESTINATION [--group 128] [--dense]

It is for measuring speed and memory. A calibrated checkpoint has the same layout, and answers better.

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

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from banyan.weights.quant.four_bit import Codes

PRODUCT = re.compile(r"(.+\.layers\.\d+\..*(_proj|\.w[123]))\.weight")


def words(entries: Tensor) -> Tensor:
    """Eight adjacent entries of a row to a 32-bit word, the first in its lowest bits."""
    return (entries[:, 0::2] | entries[:, 1::2] << 4).flatten().view(torch.int32).view(len(entries), -1)


def quantize(weight: Tensor, group: int, dense: bool) -> dict[str, Tensor]:
    rounded = Codes.nearest(weight, group, torch.float16)
    if dense:
        return {"weight": rounded.dense(weight.dtype)}
    return {
        "qweight": words(rounded.codes).T,
        "qzeros": words(rounded.zeros.T - 1),
        "scales": rounded.scales.T,
        "g_idx": rounded.groups.int(),
    }


def write_copy(source: Path, destination: Path, group: int, dense: bool = False) -> None:
    device, index = "cuda" if torch.cuda.is_available() else "cpu", {}
    destination.mkdir(parents=True)
    for path in sorted(filter(Path.is_file, source.iterdir())):
        if path.suffix != ".safetensors":
            shutil.copyfile(path, destination / path.name)
            continue
        tensors = {}
        for name, tensor in load_file(path).items():
            if (match := PRODUCT.fullmatch(name)) and tensor.shape[1] % group == 0:
                parts = quantize(tensor.to(device), group, dense)
                tensors |= {f"{match[1]}.{suffix}": part.contiguous().cpu() for suffix, part in parts.items()}
            else:
                tensors[name] = tensor
        save_file(tensors, destination / path.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, path.name)
    if dense:
        return
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": False, "sym": False}
    keys = json.loads((source / "config.json").read_bytes()) | {"quantization_config": settings}
    (destination / "config.json").write_text(json.dumps(keys, indent=2))
    (destination / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--dense", action="store_true")
    write_copy(**vars(parser.parse_args()))
