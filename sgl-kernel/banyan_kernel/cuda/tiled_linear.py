"""The matmul backend for block FP8 on Hopper, at any number of rows. Its specification is `linear` on a CPU."""

import functools

from torch import Tensor

from banyan_kernel.cuda.tiled_matmul import ACTIVATIONS, Format, Problem, launch, line_map, new_rounded, takes_fp8
from banyan_kernel.fusion import Gate, InputRows, Matmul, PartialSums
from banyan_kernel.prologue import operand_for
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import DenseTiling, MatmulTile, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, Fp8, Rounded, Weight

TILE_OVERHEAD = 4  # what starting and writing a tile costs, in steps


def supports(rows: InputRows, weight: Weight) -> bool:
    return takes_fp8(weight) and rows.is_16_bit and bool(tuning(rows.device).block_fp8)


def run(matmul: Matmul) -> Tensor | Rounded | PartialSums:
    weight = matmul.weight
    x = operand_for(matmul.x, weight)
    assert isinstance(x, Rounded) and isinstance(weight, Fp8)
    tokens = len(x.codes)
    outputs, inputs = weight.shape
    device = x.codes.device
    tilings = tuning(device).block_fp8
    tiling = next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])
    gate = matmul.foldable_gate if outputs % (2 * FP8_BLOCK) == 0 else None
    tile = tiling.tile
    splits = _choose_splits(tiling, outputs, inputs, multiprocessors(device)) if matmul.may_split else 1

    width = outputs // 2 if gate else outputs
    rounded = None
    if gate and isinstance(matmul.epilogue, Gate) and matmul.epilogue.may_round and tile.half == FP8_BLOCK:
        rounded = new_rounded(tokens, width, x.dtype, device)
    out = rounded.codes if rounded else x.codes.new_empty(splits, tokens, width, dtype=x.dtype)
    problem = Problem(
        x=x.codes,
        x_scales=x.scales,
        weight_scales=weight.scales,
        shared_scales=None,
        bias=matmul.bias,
        out=out,
        out_scales=rounded.scales if rounded else None,
        tokens=tokens,
        x_rows=tokens,
        out_rows=tokens,
        inputs=inputs,
        outputs=outputs,
        splits=splits,
        activation=ACTIVATIONS[gate],
    )
    maps = line_map(weight.codes, tile.half) + line_map(x.codes, tile.tokens)
    launch(tile, Format.BLOCK_FP8, x.dtype, maps, problem, _count_tiles(tile, tokens, outputs) * splits)
    return rounded or (out[0] if gate else PartialSums(out))


def _count_tiles(tile: MatmulTile, tokens: int, outputs: int) -> int:
    return cdiv(tokens, tile.tokens * tile.cluster) * tile.cluster * cdiv(outputs, 2 * tile.half)


@functools.cache
def _choose_splits(tiling: DenseTiling, outputs: int, inputs: int, sms: int) -> int:
    """The number of splits of the inputs that keeps the multiprocessors busiest.

    The next kernel is compiled for each number of partial sums. So the choice is the same for all the step sizes of a
    tiling, of which the start-up rehearses one.
    """
    tile = tiling.tile
    steps = cdiv(inputs, FP8_BLOCK)
    slots = sms * tile.blocks_per_sm
    sizes = range(tiling.tokens, tiling.tokens // 2, -tile.tokens)

    def cost(splits: int) -> int:
        waves = sum(cdiv(_count_tiles(tile, tokens, outputs) * splits, slots) for tokens in sizes)
        return waves * (cdiv(steps, splits) + TILE_OVERHEAD)

    return min(range(1, min(tiling.max_splits, steps) + 1), key=cost)
