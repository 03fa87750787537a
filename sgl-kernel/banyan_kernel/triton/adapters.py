"""LoRA adapters, one for each token, without sorting the tokens.

A tile of tokens is multiplied by each adapter that one of them has, with the others' rows masked. Latency bounds a
decode step, and reading and writing the base layer's output bounds a prefill. Both kernels read `choices` and the bank
before they wait, so no chained kernel may write either.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.adapters import BAND, LoraBank
from banyan_kernel.sizes import round_up
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import sum_parts, take_rows
from banyan_kernel.tuning import tuning


class Shrinking(NamedTuple):
    """A block takes `rows` tokens against `pieces` of one band, over one split of the inputs, `inputs` at a time."""

    rows: int
    pieces: int
    inputs: int
    least_inputs: int  # in a split
    splits: int  # at most
    warps: int
    stages: int
    sums: bool = False  # a kernel adds up the splits, where otherwise each block of `expand` would


class Expanding(NamedTuple):
    """A block takes `rows` tokens and `columns` outputs of one piece, against `lora_slots` adapters at a time."""

    rows: int
    columns: int
    lora_slots: int
    warps: int


# For steps of up to so many tokens. The last entry takes all larger ones.
# benchmark/kernels/adapter_kernels.py tries others.
TILES = {
    256: (
        Shrinking(rows=64, pieces=1, inputs=256, least_inputs=1024, splits=16, warps=4, stages=4),
        Expanding(rows=64, columns=64, lora_slots=8, warps=4),
    ),
    1024: (
        Shrinking(rows=64, pieces=4, inputs=128, least_inputs=512, splits=8, warps=4, stages=3, sums=True),
        Expanding(rows=64, columns=128, lora_slots=2, warps=4),
    ),
    2048: (
        Shrinking(rows=64, pieces=4, inputs=128, least_inputs=512, splits=8, warps=4, stages=3, sums=True),
        Expanding(rows=64, columns=128, lora_slots=1, warps=4),
    ),
}
# This one fits in the shared memory that the base layer's matmul leaves free.
BESIDE_MATMUL = Shrinking(rows=64, pieces=1, inputs=64, least_inputs=1024, splits=8, warps=4, stages=4)


def _tiles(tokens: int) -> tuple[Shrinking, Expanding]:
    return TILES[min((most for most in TILES if tokens <= most), default=max(TILES))]


def shrink(x: Tensor, bank: LoraBank, choices: Tensor, beside: bool = False) -> Tensor:
    """As `reference.shrink`, for x [tokens, inputs] whose rows are contiguous."""
    tokens, inputs = x.shape
    lora_slots, bands, pieces, *_ = bank.down.shape
    tile = BESIDE_MATMUL if beside else _tiles(tokens)[0]
    step = min(tile.inputs, tuning(x.device).adapter_inputs) * 2 // x.dtype.itemsize
    split_inputs = max(triton.cdiv(inputs, tile.splits), min(tile.least_inputs, inputs))
    span = round_up(split_inputs, step)
    together = min(tile.pieces, triton.next_power_of_2(pieces))
    low = x.new_empty(triton.cdiv(inputs, span), tokens, bands, pieces, BAND, dtype=torch.float32)
    grid = lora_slots * bands * triton.cdiv(pieces, together), len(low), triton.cdiv(tokens, tile.rows)
    _shrink[grid](
        x, x.stride(0), bank.down, bank.down.stride(0), bank.down.stride(1), choices, low, tokens,
        INPUTS=inputs,
        BANDS=bands,
        WIDTH=pieces * BAND,
        ROWS=tile.rows,
        COLUMNS=together * BAND,
        SPAN=span,
        STEP=step,
        BESIDE=beside,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chained(x),
    )  # fmt: skip
    if not tile.sums or len(low) == 1:
        return low
    summed = x.new_empty(1, *low.shape[1:])
    take_rows(low[0].flatten(1), low[1:].flatten(2), None, summed[0].flatten(1))
    return summed


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor, x_stride: int, down: tl.tensor, slot_stride: int, band_stride: int, choices: tl.tensor,
    low: tl.tensor, tokens: int, INPUTS: tl.constexpr, BANDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr, BESIDE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    lora_slot = tl.program_id(0) // (BLOCKS * BANDS)
    band = tl.program_id(0) // BLOCKS % BANDS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(1)
    token = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    lora_slots, bands = _choices(choices, token, tokens)
    own = ((lora_slots == lora_slot) & (band < bands))[:, None]
    used = tl.max(own.to(tl.int32)) > 0
    if not BESIDE:
        wait(CHAINED)
    if used:
        rows = x + token[:, None].to(tl.int64) * x_stride
        ranks = down + lora_slot.to(tl.int64) * slot_stride + band.to(tl.int64) * band_stride + column[:, None] * INPUTS
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, SPAN, STEP):
            k = (split * SPAN + step + tl.arange(0, STEP))[None, :]
            given = tl.load(rows + k, own & (k < INPUTS), 0.0)
            weights = tl.load(ranks + k, (column[:, None] < WIDTH) & (k < INPUTS), 0.0)
            sums = tl.dot(given, weights.T, sums, input_precision="ieee")
        at = ((split * tokens + token[:, None]) * BANDS + band) * WIDTH + column[None, :]
        tl.store(low + at, sums, own & (column[None, :] < WIDTH))
    blocks = tl.num_programs(0) + tl.num_programs(1) + tl.num_programs(2)
    last = tl.program_id(0) + tl.program_id(1) + tl.program_id(2) + 3 == blocks
    if BESIDE and last:  # `expand` waits for this kernel, and so for the base layer's matmul
        wait(CHAINED)


@triton.jit
def _choices(choices: tl.tensor, token: tl.tensor, tokens: int) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(choices + 2 * token, token < tokens, 0), tl.load(choices + 2 * token + 1, token < tokens, 0)


def expand(low: Tensor, bank: LoraBank, choices: Tensor, out: Tensor) -> None:
    """As `reference.expand`, for `out` [tokens, outputs] whose rows are contiguous."""
    splits, tokens, bands, pieces, _ = low.shape
    tile = _tiles(len(out))[1]
    together = min(tile.lora_slots, triton.next_power_of_2(len(bank.up)))
    _expand[(triton.cdiv(max(bank.widths), tile.columns), pieces, triton.cdiv(tokens, tile.rows))](
        low, bank.up, bank.up.stride(0), bank.up.stride(1), bank.edges, choices, out, out.stride(0), tokens,
        OUTPUTS=out.shape[1],
        ALIGNED=math.gcd(16, *bank.widths),
        SPLITS=splits,
        BANDS=bands,
        PIECES=pieces,
        BAND=BAND,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        LORA_SLOTS=together,
        ONCE=bands == 1 and together >= len(bank.up),
        num_warps=tile.warps,
        num_stages=1,
        **chained(low),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    low: tl.tensor, up: tl.tensor, slot_stride: int, band_stride: int, edges: tl.tensor, choices: tl.tensor,
    out: tl.tensor, out_stride: int, tokens: int, OUTPUTS: tl.constexpr, ALIGNED: tl.constexpr,
    SPLITS: tl.constexpr, BANDS: tl.constexpr, PIECES: tl.constexpr, BAND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, LORA_SLOTS: tl.constexpr, ONCE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    piece = tl.program_id(1)
    token = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    start = tl.load(edges + piece) // ALIGNED * ALIGNED + tl.program_id(0) * COLUMNS  # rounded, for wide loads
    stop = tl.load(edges + piece + 1) // ALIGNED * ALIGNED
    column = (start + tl.arange(0, COLUMNS))[None, :]
    lora_slots, bands = _choices(choices, token, tokens)
    first = tl.min(tl.where(bands > 0, lora_slots, 1 << 30))
    last = tl.max(tl.where(bands > 0, lora_slots, -1))
    if (first <= last) & (start < stop):
        at = out + token[:, None].to(tl.int64) * out_stride + column
        inside = (token < tokens)[:, None] & (column < stop)
        before = tl.zeros((ROWS, COLUMNS), up.dtype.element_ty)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        rounds = (last - first) // LORA_SLOTS + 1
        rank = tl.arange(0, LORA_SLOTS * BAND)[:, None]
        for turn in range(1 if ONCE else rounds * tl.max(bands)):
            band = turn // rounds
            base = first + turn % rounds * LORA_SLOTS
            lora_slot = base + rank // BAND
            ranks = (
                up
                + lora_slot.to(tl.int64) * slot_stride
                + tl.cast(band, tl.int64) * band_stride
                + rank % BAND * OUTPUTS
            )
            weights = tl.load(ranks + column, (lora_slot <= last) & (column < stop), 0.0)
            wait(CHAINED)  # which passes at once after the first turn
            if turn == 0:
                before = tl.load(at, inside, 0.0)
            lows = low + ((token[:, None] * BANDS + band) * PIECES + piece) * BAND + tl.arange(0, BAND)[None, :]
            own = sum_parts(lows, (band < bands)[:, None], tokens * BANDS * PIECES * BAND, SPLITS).to(weights.dtype)
            # A token's ranks go in the columns of its LoRA slot. Triton repeats them best by a matmul.
            copies = (tl.arange(0, BAND)[:, None] == rank.T % BAND).to(weights.dtype)
            spread = tl.where(lora_slots[:, None] == lora_slot.T, tl.dot(own, copies, input_precision="ieee"), 0.0)
            sums = tl.dot(spread.to(weights.dtype), weights, sums, input_precision="ieee")
        tl.store(at, before.to(tl.float32) + sums, inside)
    else:
        wait(CHAINED)
