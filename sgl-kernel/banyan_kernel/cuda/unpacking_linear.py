"""Launches unpacking_linear.cu. Its specification is the torch path of `linear`, with inputs that are not rounded."""

from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.cuda.split_linear import GATES
from banyan_kernel.fusion import InputRows, Matmul, PartialSums
from banyan_kernel.prologue import evaluate
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import Unpacking, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, NVFP4_BLOCK, Fp8, Int4, Nvfp4, Weight

LINE_BYTES = 2 * LINE
BLOCK_START = 4  # what a block spends before its first matmul, in lines of one warpgroup


class _Codes(NamedTuple):
    bits: int
    codes: Tensor
    scales: Tensor
    group: int  # inputs that 32 bits of the scales are for
    row_scales: Tensor | None = None


class _Grid(NamedTuple):
    warpgroups: int  # in a block, with 64 weight rows each
    tiles: int
    splits: int


def supports(rows: InputRows, weight: Weight) -> bool:
    needs_unpacking = isinstance(weight, Int4 | Nvfp4)
    if isinstance(weight, Fp8):
        needs_unpacking = weight.block_rows == 1 and not weight.suits_row_scaled_cores
    return needs_unpacking and rows.is_16_bit and weight.shape[1] % 16 == 0 and _settings(rows) is not None


def run(matmul: Matmul) -> Tensor | PartialSums:
    weight = matmul.weight
    x = evaluate(matmul.x)
    if isinstance(weight, Int4):
        x = weight.ordered(x)
    bits, codes, scales, group, row_scales = _codes(weight)
    x = x.contiguous()
    tokens = len(x)
    outputs, inputs = weight.shape
    settings = _settings(InputRows.of(x))
    assert settings is not None

    warpgroups, tiles, splits = choose_grid(weight, tokens, matmul.may_split, settings, multiprocessors(x.device))
    x_lines = 16 // bits  # for each line of codes
    stage_bytes = (64 * warpgroups + x_lines * settings.rows) * LINE_BYTES
    stages = settings.ring_bytes // stage_bytes
    batch = settings.batch
    if isinstance(weight, Nvfp4) and settings.nvfp4_batch:
        batch = settings.nvfp4_batch
    gate = matmul.foldable_gate
    launch = kernel(
        "unpacking_linear",
        threads=128 * warpgroups + 32,
        shared_bytes=stages * stage_bytes,
        fp16=x.dtype == torch.float16,
        nvfp4=row_scales is not None,
        bits=bits,
        group=group,
        rows=settings.rows,
        warpgroups=warpgroups,
        batch=batch,
        stages=stages,
        gate=GATES[gate],
        biased=matmul.bias is not None,
    )
    width = outputs // 2 if gate else outputs
    out = x.new_empty(splits, tokens, width)
    maps = box_map(x[None], settings.rows), box_map(codes.view(x.dtype)[None], 32 * warpgroups)
    launch(tiles * splits, *maps, scales, matmul.bias, out, tokens, inputs, width, splits, row_scales)
    return out[0] if gate else PartialSums(out)


def choose_grid(weight: Weight, tokens: int, may_split: bool, settings: Unpacking, sms: int) -> _Grid:
    outputs, inputs = weight.shape

    def grid_with(warpgroups: int) -> _Grid:
        tiles = cdiv(tokens, settings.rows) * cdiv(outputs, 64 * warpgroups)
        splits = max(1, min(sms // tiles, inputs // settings.least_inputs)) if may_split else 1
        return _Grid(warpgroups, tiles, splits)

    def duration(grid: _Grid) -> int:
        """How long the busiest multiprocessor takes. It runs one block at a time."""
        waves = cdiv(grid.tiles * grid.splits, sms)
        lines = cdiv(inputs // 2, LINE_BYTES * grid.splits)
        return waves * (BLOCK_START + lines * grid.warpgroups)

    if isinstance(weight, Nvfp4):
        return min(map(grid_with, settings.nvfp4_warpgroups), key=duration)
    return grid_with(settings.warpgroups if outputs > 128 * sms else settings.narrow_warpgroups)


def _codes(weight: Weight) -> _Codes:
    if isinstance(weight, Int4):
        return _Codes(4, weight.words, weight.groups, weight.group)
    if isinstance(weight, Nvfp4):
        return _Codes(4, weight.words, weight.scales, 4 * NVFP4_BLOCK, weight.row_scales)
    assert isinstance(weight, Fp8)
    return _Codes(8, weight.codes, weight.scales, cdiv(weight.span, FP8_BLOCK) * FP8_BLOCK)


def _settings(rows: InputRows) -> Unpacking | None:
    return next((settings for settings in tuning(rows.device).unpacking if rows.count <= settings.tokens), None)
