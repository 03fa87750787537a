"""The inner loop of a matmul, for each weight format. Dense matmuls and the experts share it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.experts import MX_BLOCK
from banyan_kernel.nibbles import RUN
from banyan_kernel.tuning import TritonTile
from banyan_kernel.weights import FP8_BLOCK, NVFP4_BLOCK, NVFP4_SCALE_RUN, Coded, Fp8, Int4, Nvfp4

MX = tl.constexpr(MX_BLOCK)
CODE_RUN = tl.constexpr(RUN)
SCALE_RUN = tl.constexpr(NVFP4_SCALE_RUN)
# In the low bits of a float16's exponent, a 4-bit float reads as its value over this, subnormals too.
FP4_UNIT = tl.constexpr(2.0**14)
MOST_UNPACKED = 8192  # weights that a block unpacks at a time, which happens in its registers


class WeightTensors(NamedTuple):
    """A weight as the kernels' arguments."""

    weight: Tensor | None
    scales: Tensor | None = None
    row_scales: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor | Coded | None, exponents: Tensor | None = None) -> "WeightTensors":
        match weight:
            case Fp8():
                return cls(weight.codes, weight.scales)
            case Int4():
                return cls(weight.words, weight.groups)
            case Nvfp4():
                return cls(weight.words, weight.scales, weight.row_scales)
        return cls(weight, exponents)


def describe(weight: Tensor | Coded, tile: TritonTile, exponents: Tensor | None = None) -> dict[str, Any]:
    """The arguments of a kernel that passes them on to `accumulate`. With `exponents`, the weight is MXFP4."""
    columns = tile.columns
    step = tile.inputs
    block_rows = 1
    match weight:
        case Fp8():
            kind = "fp8"
            group = weight.span
            block_rows = weight.block_rows
            if weight.scales.shape[-1] > 1:  # each step has one scale
                step = FP8_BLOCK
            elif weight.rounds_inputs:  # both operands take half the bytes
                step *= 2
        case Int4():
            kind = "int4"
            group = weight.group
        case Nvfp4():
            kind = "nvfp4"
            group = NVFP4_BLOCK
        case _:
            kind = "plain" if exponents is None else "mxfp4"
            group = MX_BLOCK
    if kind in ("int4", "nvfp4", "mxfp4"):
        columns = min(columns, 128)
        most_unpacked = MOST_UNPACKED // 2 if kind == "mxfp4" else MOST_UNPACKED
        step = min(step, max(64, most_unpacked // columns))
    return WeightTensors.of(weight, exponents)._asdict() | {
        "KIND": kind,
        "GROUP": group,
        "BLOCK_ROWS": block_rows,
        "COLUMNS": columns,
        "STEP": step,
        "FLIPPED": tile.flipped,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@triton.jit
def _code_pairs(words: tl.tensor) -> tl.tensor:
    """Four shifts of each word, with two adjacent codes in the low bits of its halves."""
    pairs = tl.join(words, words >> 8)  # joins keep a word's codes in one thread, where a broadcast would not
    return tl.join(pairs, pairs >> 4)


@triton.jit
def _in_order(halves: tl.tensor, COLUMNS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Puts the halves of `_code_pairs` in the inputs' order."""
    return halves.reshape(COLUMNS, STEP // CODE_RUN, 4, 4, 2).permute(0, 1, 3, 2, 4)


@triton.jit
def load_weights(
    weight: tl.tensor, scales: tl.tensor, row: tl.tensor, step: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COLUMNS, STEP] of these rows, from input step * STEP on, and zeros past the last.

    FP8 is left unscaled, and NVFP4 in the units that `load_row_units` gives.
    """
    IN_WORDS: tl.constexpr = KIND == "int4" or KIND == "nvfp4"
    PER_ELEMENT: tl.constexpr = 8 if IN_WORDS else 2 if KIND == "mxfp4" else 1
    PADDED: tl.constexpr = (INPUTS + CODE_RUN - 1) // CODE_RUN * CODE_RUN if IN_WORDS else INPUTS
    element = (step * (STEP // PER_ELEMENT) + tl.arange(0, STEP // PER_ELEMENT))[None, :]
    at = weight + row[:, None] * (PADDED // PER_ELEMENT) + element
    if PADDED % STEP:
        found = tl.load(at, element < PADDED // PER_ELEMENT, 0 if PER_ELEMENT > 1 else 0.0)
    else:
        found = tl.load(at)
    if KIND == "mxfp4":
        block = tl.arange(0, STEP // MX)[None, :] + step * (STEP // MX)
        exponents = tl.load(scales + row[:, None] * (INPUTS // MX) + block, block < INPUTS // MX, 0).to(tl.int32)
        codes = tl.join(found & 15, found >> 4).reshape(COLUMNS, STEP // MX, MX).to(tl.uint16)
        small = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32)
        factors = (exponents << 23).to(tl.float32, bitcast=True) * FP4_UNIT
        found = (small * factors[:, :, None]).reshape(COLUMNS, STEP)
    if KIND == "nvfp4":
        tl.static_assert(STEP <= GROUP * SCALE_RUN)  # so that a step's scales lie within the padded row
        ROW_SCALES: tl.constexpr = (INPUTS // GROUP + SCALE_RUN - 1) // SCALE_RUN * SCALE_RUN
        block = tl.arange(0, STEP // GROUP)[None, :] + step * (STEP // GROUP)
        scale_bits = tl.load(scales + row[:, None] * ROW_SCALES + block).to(tl.uint16)
        factors = (scale_bits << 7).to(tl.float16, bitcast=True)
        pairs = _code_pairs(found)
        pairs = ((pairs & 0x00080008) << 12) | ((pairs & 0x00070007) << 9)
        small = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        small = _in_order(small, COLUMNS, STEP).reshape(COLUMNS, STEP // GROUP, GROUP)
        found = (small * factors[:, :, None]).reshape(COLUMNS, STEP)  # exact: six bits, and none below 2 ** -24
    if KIND == "int4":
        SPAN: tl.constexpr = min(STEP, GROUP & -GROUP)  # so many adjacent inputs always share a group
        first = (step * STEP + tl.arange(0, STEP // SPAN) * SPAN)[None, :]
        group = scales + (row[:, None] * (INPUTS // GROUP) + first // GROUP) * 2
        scale = tl.load(group, first < INPUTS, 0.0)
        zero = tl.load(group + 1, first < INPUTS, 0.0)
        pairs = _code_pairs(found)
        codes = _in_order(tl.join(pairs, pairs >> 16) & 15, COLUMNS, STEP).reshape(COLUMNS, STEP // SPAN, SPAN)
        # In the low bits of 2 ** 23, a code needs no conversion.
        raised = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        found = (raised - (zero.to(tl.float32) + 8388608.0)[:, :, None]) * scale.to(tl.float32)[:, :, None]
        found = found.reshape(COLUMNS, STEP)
    return found


@triton.jit
def load_row_units(row_scales: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(row_scales + row) * FP4_UNIT


@triton.jit
def accumulate(
    x: tl.tensor, x_scales: tl.tensor, x_rows: int, token: tl.tensor, real: tl.tensor, order: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, row: tl.tensor, scale_row: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, FLIPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, COLUMNS] float32: the real ones of these tokens of x, times these rows of the weight.

    `scale_row` is each row's own among FP8's scales, and x_scales is [blocks, x_rows].
    FLIPPED multiplies the other way round, so that the weights fill the side that tensor cores want 64 of.
    """
    SPANS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BLOCKED: tl.constexpr = KIND == "fp8" and SPANS > 1
    sums = tl.zeros([COLUMNS, ROWS] if FLIPPED else [ROWS, COLUMNS], tl.float32)
    for step in range(first_step, end_step):
        element = step * STEP + tl.arange(0, STEP)[None, :]
        inside = real[:, None] & (element < INPUTS) if INPUTS % STEP else real[:, None]
        if order is not None:
            element = tl.load(order + element, element < INPUTS, 0)
        a = tl.load(x + token[:, None] * INPUTS + element, inside, 0.0)
        b = load_weights(weight, scales, row, step, KIND, GROUP, INPUTS, COLUMNS, STEP).to(a.dtype)
        if BLOCKED:
            block_sums = tl.dot(b, a.T, input_precision="ieee") if FLIPPED else tl.dot(a, b.T, input_precision="ieee")
            sums += _scaled(
                block_sums, x_scales, step * x_rows + token, real, scales, scale_row * SPANS + step, FLIPPED
            )
        elif FLIPPED:
            sums = tl.dot(b, a.T, sums, input_precision="ieee")
        else:
            sums = tl.dot(a, b.T, sums, input_precision="ieee")
    if KIND == "fp8" and not BLOCKED:
        sums = _scaled(sums, x_scales, token, real, scales, scale_row, FLIPPED)
    if KIND == "nvfp4":
        sums *= tl.expand_dims(load_row_units(row_scales, row), 1 if FLIPPED else 0)
    return sums.T if FLIPPED else sums


@triton.jit
def _scaled(
    block_sums: tl.tensor, x_scales: tl.tensor, x_at: tl.tensor, real: tl.tensor, scales: tl.tensor, at: tl.tensor,
    FLIPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    block_sums *= tl.expand_dims(tl.load(scales + at), 1 if FLIPPED else 0)
    if x_scales is not None:
        block_sums *= tl.expand_dims(tl.load(x_scales + x_at, real, 0.0), 0 if FLIPPED else 1)
    return block_sums
