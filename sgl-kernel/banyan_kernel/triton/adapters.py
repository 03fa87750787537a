"""Low-rank adapters, one for each token, without sorting the tokens.

A tile of tokens is multiplied by each adapter that one of them has, with the others' rows masked. Latency bounds a
decode step, and the product's trip through memory a prompt's. Both kernels read `choices` and the bank before they
wait, so no chained kernel may write either.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.adapters import BAND, Bank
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
    """A block takes `rows` tokens and `columns` outputs of one piece, against `places` adapters at a time."""

    rows: int
    columns: int
    places: int
    warps: int


# For steps of up to so many tokens. The last entry takes all larger ones.
# benchmark/kernels/adapter_kernels.py tries others.
TILES = {
    256: (Shrinking(64, 1, 256, 1024, 16, 4, 4), Expanding(64, 64, 8, 4)),
    1024: (Shrinking(64, 4, 128, 512, 8, 4, 3, True), Expanding(64, 128, 2, 4)),
    2048: (Shrinking(64, 4, 128, 512, 8, 4, 3, True), Expanding(64, 128, 1, 4)),
}
BESIDE_PRODUCT = Shrinking(64, 1, 64, 1024, 8, 4, 4)  # for what a product leaves of a multiprocessor's shared memory


def _tiles(tokens: int) -> tuple[Shrinking, Expanding]:
    return TILES[min((most for most in TILES if tokens <= most), default=max(TILES))]


def shrink(x: Tensor, bank: Bank, choices: Tensor, beside: bool = False) -> Tensor:
    """For x [tokens, inputs] whose rows are contiguous."""
    (tokens, inputs), (places, bands, pieces, *_), tile = x.shape, bank.down.shape, _tiles(len(x))[0]
    tile = BESIDE_PRODUCT if beside else tile
    step = min(tile.inputs, tuning(x.device).adapter_inputs) * 2 // x.dtype.itemsize
    span = triton.cdiv(max(triton.cdiv(inputs, tile.splits), min(tile.least_inputs, inputs)), step) * step
    together = min(tile.pieces, triton.next_power_of_2(pieces))
    low = x.new_empty(triton.cdiv(inputs, span), tokens, bands, pieces, BAND, dtype=torch.float32)
    _shrink[(places * bands * triton.cdiv(pieces, together), len(low), triton.cdiv(tokens, tile.rows))](
        x, x.stride(0), bank.down, bank.down.stride(0), bank.down.stride(1), choices, low, tokens, inputs, bands,
        pieces * BAND, tile.rows, together * BAND, span, step, beside,
        num_warps=tile.warps, num_stages=tile.stages, **chained(x),
    )  # fmt: skip
    if not tile.sums or len(low) == 1:
        return low
    summed = x.new_empty(1, *low.shape[1:])
    take_rows(low[0].flatten(1), low[1:].flatten(2), None, summed[0].flatten(1))
    return summed


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor, x_stride: int, down: tl.tensor, place_stride: int, band_stride: int, choices: tl.tensor,
    low: tl.tensor, tokens: int, INPUTS: tl.constexpr, BANDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr, BESIDE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    place, band = tl.program_id(0) // (BLOCKS * BANDS), tl.program_id(0) // BLOCKS % BANDS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    split, token = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    places, bands = _choices(choices, token, tokens)
    own = ((places == place) & (band < bands))[:, None]
    used = tl.max(own.to(tl.int32)) > 0
    if not BESIDE:
        wait(CHAINED)
    if used:
        rows = x + token[:, None].to(tl.int64) * x_stride
        ranks = down + place.to(tl.int64) * place_stride + band.to(tl.int64) * band_stride + column[:, None] * INPUTS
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
    if BESIDE and last:  # `expand` waits for this kernel, and so for the product
        wait(CHAINED)


@triton.jit
def _choices(choices: tl.tensor, token: tl.tensor, tokens: int) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(choices + 2 * token, token < tokens, 0), tl.load(choices + 2 * token + 1, token < tokens, 0)


def expand(low: Tensor, bank: Bank, choices: Tensor, product: Tensor) -> None:
    """For a product [tokens, outputs] whose rows are contiguous."""
    (splits, tokens, bands, pieces, _), tile = low.shape, _tiles(len(product))[1]
    together = min(tile.places, triton.next_power_of_2(len(bank.up)))
    _expand[(triton.cdiv(max(bank.widths), tile.columns), pieces, triton.cdiv(tokens, tile.rows))](
        low, bank.up, bank.up.stride(0), bank.up.stride(1), bank.edges, choices, product, product.stride(0), tokens,
        product.shape[1], math.gcd(16, *bank.widths), splits, bands, pieces, BAND, tile.rows, tile.columns,
        together, bands == 1 and together >= len(bank.up), num_warps=tile.warps, num_stages=1, **chained(low),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    low: tl.tensor, up: tl.tensor, place_stride: int, band_stride: int, edges: tl.tensor, choices: tl.tensor,
    product: tl.tensor, product_stride: int, tokens: int, OUTPUTS: tl.constexpr, ALIGNED: tl.constexpr,
    SPLITS: tl.constexpr, BANDS: tl.constexpr, PIECES: tl.constexpr, BAND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, PLACES: tl.constexpr, ONCE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    piece, token = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    start = tl.load(edges + piece) // ALIGNED * ALIGNED + tl.program_id(0) * COLUMNS  # rounded, for wide loads
    stop = tl.load(edges + piece + 1) // ALIGNED * ALIGNED
    column = (start + tl.arange(0, COLUMNS))[None, :]
    places, bands = _choices(choices, token, tokens)
    first, last = tl.min(tl.where(bands > 0, places, 1 << 30)), tl.max(tl.where(bands > 0, places, -1))
    if (first <= last) & (start < stop):
        at = product + token[:, None].to(tl.int64) * product_stride + column
        inside = (token < tokens)[:, None] & (column < stop)
        before, sums = tl.zeros((ROWS, COLUMNS), up.dtype.element_ty), tl.zeros((ROWS, COLUMNS), tl.float32)
        rounds, rank = (last - first) // PLACES + 1, tl.arange(0, PLACES * BAND)[:, None]
        for turn in range(1 if ONCE else rounds * tl.max(bands)):
            band, base = turn // rounds, first + turn % rounds * PLACES
            place = base + rank // BAND
            ranks = (
                up + place.to(tl.int64) * place_stride + tl.cast(band, tl.int64) * band_stride + rank % BAND * OUTPUTS
            )
            weights = tl.load(ranks + column, (place <= last) & (column < stop), 0.0)
            wait(CHAINED)  # which passes at once after the first turn
            if turn == 0:
                before = tl.load(at, inside, 0.0)
            lows = low + ((token[:, None] * BANDS + band) * PIECES + piece) * BAND + tl.arange(0, BAND)[None, :]
            own = sum_parts(lows, (band < bands)[:, None], tokens * BANDS * PIECES * BAND, SPLITS).to(weights.dtype)
            # A token's ranks go in the columns of its place. Triton repeats them best by a product.
            copies = (tl.arange(0, BAND)[:, None] == rank.T % BAND).to(weights.dtype)
            spread = tl.where(places[:, None] == place.T, tl.dot(own, copies, input_precision="ieee"), 0.0)
            sums = tl.dot(spread.to(weights.dtype), weights, sums, input_precision="ieee")
        tl.store(at, before.to(tl.float32) + sums, inside)
    else:
        wait(CHAINED)
