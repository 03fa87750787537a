"""Launches unpacking_linear.cu. Its specification is the torch path of `linear`, with inputs that are not rounded."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.cuda.split_linear import GATES
from banyan_kernel.fusion import Activation
from banyan_kernel.tuning import Unpacking, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, Fp8, Int4, Weight


def supports(x: Tensor, weight: Weight) -> bool:
    if not isinstance(weight, Fp8 | Int4) or x.dtype not in (torch.bfloat16, torch.float16):
        return False
    suits_fp8_cores = isinstance(weight, Fp8) and weight.rounds_inputs and weight.scales.shape[1] == 1
    return _settings(x) is not None and weight.shape[1] % 16 == 0 and not suits_fp8_cores


def run(x: Tensor, weight: Weight, bias: Tensor | None, gate: Activation | None, may_split: bool) -> Tensor:
    """Partial products [parts, tokens, width]. There is one unless `may_split`, which a gate rules out."""
    if isinstance(weight, Int4):
        x, bits, codes, scales, group = weight.ordered(x), 4, weight.words, weight.groups, weight.group
    else:
        assert isinstance(weight, Fp8)
        bits, codes, scales = 8, weight.codes, weight.scales
        group = -(-weight.span // FP8_BLOCK) * FP8_BLOCK
    settings, tokens, (outputs, inputs), sms = _settings(x), len(x), weight.shape, multiprocessors(x.device)
    assert settings is not None
    warpgroups = settings.warpgroups if outputs > 128 * sms else settings.narrow_warpgroups
    tiles, lines = -(-tokens // settings.rows) * -(-outputs // (64 * warpgroups)), 16 // bits
    splits = max(1, min(sms // tiles, inputs // settings.least_inputs)) if may_split else 1
    stage_bytes = (64 * warpgroups + lines * settings.rows) * LINE * 2
    stages = settings.ring_bytes // stage_bytes
    launch = kernel(
        "unpacking_linear", 128 * warpgroups + 32, stages * stage_bytes, fp16=x.dtype == torch.float16, bits=bits,
        group=group, rows=settings.rows, warpgroups=warpgroups, batch=settings.batch, stages=stages, gate=GATES[gate],
        biased=bias is not None,
    )  # fmt: skip
    x, out = x.contiguous(), x.new_empty(splits, tokens, outputs // 2 if gate else outputs)
    maps = box_map(x[None], settings.rows), box_map(codes.view(x.dtype)[None], 32 * warpgroups)
    launch(tiles * splits, *maps, scales, bias, out, tokens, inputs, out.shape[2], splits)
    return out


def _settings(x: Tensor) -> Unpacking | None:
    return next((settings for settings in tuning(x.device).unpacking if len(x) <= settings.tokens), None)
