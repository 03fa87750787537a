"""LoRA adapters on the experts. A block takes one pick through both factors of one piece.

Picks seldom share both an expert and an adapter in a decode step, so none are grouped. Latency bounds such a step,
and a prompt's is bound by reading the factors from the cache once for each pick.
"""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.adapters import BAND, LoraBank
from banyan_kernel.triton.launch import chained, follow

TILE = 8192  # the elements of a factor that a block takes at a time
WARPS = 8


def expert_terms(x: Tensor, chosen: Tensor, bank: LoraBank, choices: Tensor) -> Tensor:
    """For contiguous x and `chosen`, and pieces of one width."""
    _, bands, experts, pieces, _, inputs = bank.down.shape
    picks = chosen.numel()
    terms = x.new_empty(picks, sum(bank.widths))
    ranks = triton.next_power_of_2(bands) * BAND
    _terms[picks, pieces](
        x, chosen, choices, bank.down, bank.up, bank.down.stride(0), bank.down.stride(1), terms,
        TOP_K=chosen.shape[1],
        PICKS_A_ROW=picks // len(x),
        EXPERTS=experts,
        PIECES=pieces,
        INPUTS=inputs,
        WIDTH=bank.widths[0],
        BAND=BAND,
        RANKS=ranks,
        STEP=TILE // ranks,
        num_warps=WARPS,
        **chained(x),
    )  # fmt: skip
    return terms


@triton.jit
def _terms(
    x: tl.tensor, chosen: tl.tensor, choices: tl.tensor, down: tl.tensor, up: tl.tensor, slot_stride: int,
    band_stride: int, terms: tl.tensor, TOP_K: tl.constexpr, PICKS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    PIECES: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, BAND: tl.constexpr, RANKS: tl.constexpr,
    STEP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    pick = tl.program_id(0).to(tl.int64)
    piece = tl.program_id(1)
    expert = tl.load(chosen + pick).to(tl.int64)
    choice = choices + pick // TOP_K * 2
    lora_slot = tl.load(choice).to(tl.int64)
    bands = tl.load(choice + 1)
    rank = tl.arange(0, RANKS)[:, None]
    element = tl.arange(0, STEP)
    target = terms + (pick * PIECES + piece) * WIDTH
    if (bands > 0) & (expert < EXPERTS):
        band = lora_slot * slot_stride + (rank // BAND).to(tl.int64) * band_stride
        filled = rank < bands * BAND
        downs = down + band + ((expert * PIECES + piece) * BAND + rank % BAND) * INPUTS
        sums = tl.zeros([RANKS, STEP], tl.float32)
        for first in range(0, INPUTS, STEP):
            k = (first + element)[None, :]
            given = tl.load(x + pick // PICKS_A_ROW * INPUTS + k, k < INPUTS, 0.0).to(tl.float32)
            sums += tl.load(downs + k, filled & (k < INPUTS), 0.0).to(tl.float32) * given
        low = tl.sum(sums, 1)[:, None]
        ups = up + band + ((expert * BAND + rank % BAND) * PIECES + piece) * WIDTH
        for first in range(0, WIDTH, STEP):
            column = first + element
            weights = tl.load(ups + column[None, :], filled & (column < WIDTH)[None, :], 0.0).to(tl.float32)
            tl.store(target + column, tl.sum(weights * low, 0), column < WIDTH)
    else:
        for first in range(0, WIDTH, STEP):
            tl.store(target + first + element, 0.0, first + element < WIDTH)
