"""The matmul backend for block FP8 on Hopper, at any number of rows. Its specification is `linear` on a CPU."""

import functools

import torch
from torch import Tensor

from banyan_kernel.cuda.tiled_matmul import (
    ACTIVATIONS,
    CONSUMERS,
    Format,
    Problem,
    blocks_for,
    launch,
    line_map,
    new_rounded,
    takes_fp8,
)
from banyan_kernel.fusion import Gate, InputRows, Matmul, PartialSums, Residual
from banyan_kernel.prologue import operand_for
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import DenseTiling, MatmulTile, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, Fp8, Rounded, Weight

LEAST_SPLIT_INPUTS = 1024
TILE_OVERHEAD = 4  # what starting and writing a tile costs, in steps
HANDOVER_OVERHEAD = 2  # what sharing tiles between blocks costs, in steps
MAX_STREAMED_BYTES = 20 << 20  # of x. Blocks that share tiles read it at different places, so it has to stay in L2


def supports(rows: InputRows, weight: Weight) -> bool:
    return takes_fp8(weight) and rows.is_16_bit and bool(tuning(rows.device).block_fp8)


def run(matmul: Matmul) -> Tensor | Rounded | PartialSums:
    weight = matmul.weight
    epilogue = matmul.epilogue
    rows = InputRows.of(matmul.x)
    tokens = rows.count
    device = rows.device
    tilings = tuning(device).block_fp8
    tiling = next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])
    x = operand_for(matmul.x, weight, tiling.keeps_remainders)
    assert isinstance(x, Rounded) and isinstance(weight, Fp8)
    outputs, inputs = weight.shape
    splits = _choose_splits(tiling, outputs, inputs, multiprocessors(device)) if matmul.may_split else 1

    # The up rows must start a block of scales.
    gate = matmul.foldable_gate if outputs % (2 * FP8_BLOCK) == 0 else None
    if gate and isinstance(epilogue, Gate) and epilogue.may_round and tiling.tile.half == FP8_BLOCK:
        rounded = new_rounded(tokens, outputs // 2, x.dtype, device, keeps_remainders=x.remainders is not None)
        _multiply(tiling.tile, x, matmul, rounded, activation=ACTIVATIONS[gate])
        return rounded
    if gate:
        activated = x.codes.new_empty(tokens, outputs // 2, dtype=x.dtype)
        _multiply(tiling.tile, x, matmul, activated, activation=ACTIVATIONS[gate])
        return activated
    if isinstance(epilogue, Residual) and splits == 1 and not matmul.has_lora_delta:
        _multiply(tiling.tile, x, matmul, epilogue.total, adds_to_out=True)
        return epilogue.total
    parts = x.codes.new_empty(splits, tokens, outputs, dtype=x.dtype)
    _multiply(tiling.tile, x, matmul, parts, splits=splits)
    return PartialSums(parts)


def _multiply(
    tile: MatmulTile,
    x: Rounded,
    matmul: Matmul,
    out: Tensor | Rounded,
    activation: int = 0,
    splits: int = 1,
    adds_to_out: bool = False,
) -> None:
    weight = matmul.weight
    assert isinstance(weight, Fp8)
    tokens = len(x.codes)
    outputs, inputs = weight.shape
    device = x.codes.device
    sms = multiprocessors(device)
    token_tiles = cdiv(tokens, tile.tokens)
    blocks = blocks_for(token_tiles * cdiv(outputs, 2 * tile.half) * splits, device)
    handed_sums = None
    streamed_steps = _steps_if_streamed(tile, tokens, outputs, inputs, sms)
    if splits == 1 and streamed_steps < _steps_in_whole_tiles(tile, tokens, outputs, inputs, sms, 1):
        blocks = sms // token_tiles * token_tiles
        handed_sums = x.codes.new_empty(blocks, tile.tokens, 2 * tile.half, dtype=torch.float32)
    out_scales = None
    out_remainders = None
    if isinstance(out, Rounded):
        out_scales = out.scales
        out_remainders = out.remainders
        out = out.codes
    problem = Problem(
        x=x.codes,
        x_scales=x.scales,
        weight_scales=weight.scales,
        shared_scales=None,
        bias=matmul.bias,
        out=out,
        out_scales=out_scales,
        out_remainders=out_remainders,
        handed_sums=handed_sums,
        handed_flags=_handover_flags(device),
        tokens=tokens,
        x_rows=tokens,
        out_rows=tokens,
        inputs=inputs,
        outputs=outputs,
        splits=splits,
        activation=activation,
        adds_to_out=adds_to_out,
    )
    maps = line_map(weight.codes, tile.half) + line_map(x.codes, tile.tokens)
    if x.remainders is not None:
        maps += line_map(x.remainders, tile.tokens)
    launch(tile, Format.BLOCK_FP8, x.dtype, maps, problem, blocks, has_remainders=x.remainders is not None)


@functools.cache
def _handover_flags(device: torch.device) -> Tensor:
    """Stream-K's flags, which each launch leaves zero. All launches share them, so no two may run at once."""
    return torch.zeros(multiprocessors(device), CONSUMERS // 32, dtype=torch.int32, device=device)


def _steps_in_whole_tiles(tile: MatmulTile, tokens: int, outputs: int, inputs: int, sms: int, splits: int) -> float:
    """How long the busiest block takes, if each tile of each split is one block's."""
    tiles = cdiv(tokens, tile.tokens) * cdiv(outputs, 2 * tile.half) * splits
    return cdiv(tiles, sms) * (cdiv(inputs, FP8_BLOCK * splits) + TILE_OVERHEAD)


def _steps_if_streamed(tile: MatmulTile, tokens: int, outputs: int, inputs: int, sms: int) -> float:
    """How long a block takes under stream-K, where blocks share tiles evenly. Infinite where they cannot."""
    teams = sms // cdiv(tokens, tile.tokens)
    panels = cdiv(outputs, 2 * tile.half)
    if not tile.transposed or not 0 < teams <= panels or tokens * inputs > MAX_STREAMED_BYTES:
        return float("inf")
    return panels * cdiv(inputs, FP8_BLOCK) / teams + cdiv(panels, teams) * TILE_OVERHEAD + HANDOVER_OVERHEAD


@functools.cache
def _choose_splits(tiling: DenseTiling, outputs: int, inputs: int, sms: int) -> int:
    """The number of splits of the inputs that keeps the multiprocessors busiest.

    The next kernel is compiled for each number of partial sums. So the choice is the same for all the step sizes of a
    tiling, of which the start-up rehearses one.
    """
    tile = tiling.tile

    def steps(tokens: int, splits: int) -> float:
        whole = _steps_in_whole_tiles(tile, tokens, outputs, inputs, sms, splits)
        return whole if splits > 1 else min(whole, _steps_if_streamed(tile, tokens, outputs, inputs, sms))

    sizes = range(tiling.tokens, tiling.tokens // 2, -tile.tokens)
    candidates = range(1, min(tiling.max_splits, cdiv(inputs, LEAST_SPLIT_INPUTS)) + 1)
    return min(candidates, key=lambda splits: sum(steps(tokens, splits) for tokens in sizes))
