"""Launches unpacking_linear.cu. Its specification is the torch path of `linear`, with inputs that are not rounded."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.cuda.split_linear import GATES
from banyan_kernel.fusion import InputRows, Matmul, PartialSums
from banyan_kernel.prologue import evaluate
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import Unpacking, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, Fp8, Int4, Weight


def supports(rows: InputRows, weight: Weight) -> bool:
    needs_unpacking = isinstance(weight, Int4)
    if isinstance(weight, Fp8):
        needs_unpacking = weight.block_rows == 1 and not weight.suits_row_scaled_cores
    return needs_unpacking and rows.is_16_bit and weight.shape[1] % 16 == 0 and _settings(rows) is not None


def run(matmul: Matmul) -> Tensor | PartialSums:
    weight = matmul.weight
    x = evaluate(matmul.x)
    if isinstance(weight, Int4):
        x = weight.ordered(x)
        bits, codes, scales, group = 4, weight.words, weight.groups, weight.group
    else:
        assert isinstance(weight, Fp8)
        bits, codes, scales, group = 8, weight.codes, weight.scales, cdiv(weight.span, FP8_BLOCK) * FP8_BLOCK
    x = x.contiguous()
    tokens = len(x)
    outputs, inputs = weight.shape
    settings = _settings(InputRows.of(x))
    assert settings is not None

    sms = multiprocessors(x.device)
    warpgroups = settings.warpgroups if outputs > 128 * sms else settings.narrow_warpgroups
    tiles = cdiv(tokens, settings.rows) * cdiv(outputs, 64 * warpgroups)
    splits = max(1, min(sms // tiles, inputs // settings.least_inputs)) if matmul.may_split else 1
    x_lines = 16 // bits  # for each line of codes
    stage_bytes = (64 * warpgroups + x_lines * settings.rows) * LINE * 2
    stages = settings.ring_bytes // stage_bytes
    gate = matmul.foldable_gate
    launch = kernel(
        "unpacking_linear",
        threads=128 * warpgroups + 32,
        shared_bytes=stages * stage_bytes,
        fp16=x.dtype == torch.float16,
        bits=bits,
        group=group,
        rows=settings.rows,
        warpgroups=warpgroups,
        batch=settings.batch,
        stages=stages,
        gate=GATES[gate],
        biased=matmul.bias is not None,
    )
    width = outputs // 2 if gate else outputs
    out = x.new_empty(splits, tokens, width)
    maps = box_map(x[None], settings.rows), box_map(codes.view(x.dtype)[None], 32 * warpgroups)
    launch(tiles * splits, *maps, scales, matmul.bias, out, tokens, inputs, width, splits)
    return out[0] if gate else PartialSums(out)


def _settings(rows: InputRows) -> Unpacking | None:
    return next((settings for settings in tuning(rows.device).unpacking if rows.count <= settings.tokens), None)
