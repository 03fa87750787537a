"""The scales of an FP8 KV cache, under the several names that checkpoints give them."""

import re
from dataclasses import replace

import torch

from banyan.settings.config import StartupError
from banyan.weights.files import FLOATS, Stored

_SCALE = re.compile(
    r"(?P<module>.+\.self_attn)\."
    r"((attn\.|[kv]_proj\.)?(?P<of>k|v|kv)_scale|(?P<output_of>[kv])_proj\.output_scale)"
)
_UNUSED = re.compile(r".+\.self_attn\.(attn\.|q_proj\.)?(q_scale|prob_scale|output_scale|[qkv]_zero_point)")


def gather_kv_scales(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Leaves one `kv_scales` for each attention block that has any. Scales for each head give way to their largest."""
    rest: dict[str, Stored] = {}
    scales: dict[str, dict[str, float]] = {}
    for name, stored in tensors.items():
        match = _SCALE.fullmatch(name)
        if match:
            pair = scales.setdefault(match["module"], {})
            for side in match["of"] or match["output_of"]:  # "kv" is for both
                pair[side] = _largest(name, stored)
        elif not _UNUSED.fullmatch(name):
            rest[name] = stored
    for module, pair in scales.items():
        if len(pair) < 2:
            raise StartupError(f"{module} needs both a k_scale and a v_scale, and has only a {next(iter(pair))}_scale.")
        rest[f"{module}.kv_scales"] = replace(Stored.of(torch.tensor([pair["k"], pair["v"]])), spare=True)
    return rest


def _largest(name: str, scales: Stored) -> float:
    largest = float(scales.load().max()) if scales.type_name in FLOATS and scales.size else 0.0
    if not 0 < largest < torch.inf:
        raise StartupError(f"{name} must be a positive number.")
    return largest
