"""The experts' two products, as one kernel: gate and up with the activation, then down with the routing weight.

A block takes a tile of one expert's picks against some of its weight rows, and finds which from the experts' counts.
So the grid depends on the step's size alone, and blocks past the last tile leave at once. Reading the chosen experts
bounds it until each has a few hundred picks, and tensor cores do from there.
"""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.experts import MX_BLOCK, Clamp, Experts, Routes
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import activate
from banyan_kernel.triton.routing import COUNT_STRIDE
from banyan_kernel.tuning import mixing

MX = tl.constexpr(MX_BLOCK)
MOST_UNPACKED = 4096  # weights that a block unpacks at a time, which happens in its registers


def run_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """For contiguous x [tokens, hidden]. The parts of a token that is in no expert's list are left unwritten."""
    (tokens, top_k), hidden, (count, both_widths) = routes.chosen.shape, x.shape[1], experts.gate_up.weight.shape[:2]
    tiles, picks = mixing(x, top_k, count), tokens * top_k
    most_tiles = min(picks, (picks + count * (tiles.rows - 1)) // tiles.rows) if tiles.grouped else picks
    opened, parts = x.new_empty(picks, both_widths // 2), x.new_empty(top_k, tokens, hidden)
    gating = ("clamped", *experts.activation) if isinstance(experts.activation, Clamp) else (experts.activation, 0, 0)
    for source, stack, out, activation, tile in (
        (x, experts.gate_up, opened, gating, tiles.up),
        (opened, experts.down, parts, (None, 0, 0), tiles.down),
    ):
        outputs, columns, step = stack.weight.shape[1], tile.columns, tile.inputs
        if stack.scales is not None:
            columns = min(columns, 128)
            step = min(step, max(64, MOST_UNPACKED // columns))
        _multiply[(most_tiles * triton.cdiv(outputs, columns),)](
            source, stack.weight, stack.bias, stack.scales, out, *routes, tokens, *activation, top_k, count,
            triton.next_power_of_2(count), outputs, source.shape[1], tiles.rows, columns, step,
            num_warps=tile.warps, num_stages=tile.stages, **chained(x),
        )  # fmt: skip
    return parts


@triton.jit
def _find_tile(
    chosen: tl.tensor, counts: tl.tensor, picks: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, EVERY_EXPERT: tl.constexpr, PANELS: tl.constexpr, ROWS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":  # fmt: skip
    """This block's expert, its panel of weight rows, its picks, and how many of those are real."""
    block, row = tl.program_id(0), tl.arange(0, ROWS)
    if counts is None:
        expert = tl.load(chosen + block // PANELS, cache_modifier=".cg")
        panel, pick, size = block % PANELS, block // PANELS + 0 * row, 1
    else:
        every = tl.arange(0, EVERY_EXPERT)
        loads = tl.load(counts + every * COUNT_STRIDE, every < EXPERTS, 0, cache_modifier=".cg")
        blocks = tl.cdiv(loads, ROWS) * PANELS
        before = tl.cumsum(blocks) <= block
        expert, within = tl.sum(before.to(tl.int32)), block - tl.sum(tl.where(before, blocks, 0))
        load = tl.sum(tl.where(every == expert, loads, 0))
        # An expert's tiles for one panel are neighbours, so that the panel leaves memory once.
        tiles = tl.maximum(tl.cdiv(load, ROWS), 1)
        panel, first = within // tiles, within % tiles * ROWS
        size = load - first
        pick = tl.load(picks + expert * tokens + first + row, row < size, 0, cache_modifier=".cg")
    return expert, panel, pick, size


@triton.jit
def _load_weights(
    weight: tl.tensor, scales: tl.tensor, row: tl.tensor, step: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COLUMNS, STEP] of these rows, from input step * STEP on, and zeros past the last."""
    PER_ELEMENT: tl.constexpr = 1 if scales is None else 2
    element = (step * (STEP // PER_ELEMENT) + tl.arange(0, STEP // PER_ELEMENT))[None, :]
    at = weight + row[:, None] * (INPUTS // PER_ELEMENT) + element
    found = tl.load(at, element < INPUTS // PER_ELEMENT, 0) if INPUTS % STEP else tl.load(at)
    if scales is not None:
        block = tl.arange(0, STEP // MX)[None, :] + step * (STEP // MX)
        exponents = tl.load(scales + row[:, None] * (INPUTS // MX) + block, block < INPUTS // MX, 0).to(tl.int32)
        # In the low bits of a float16's exponent, a code reads as its value times 2 ** -14, subnormals too.
        codes = tl.join(found & 15, found >> 4).reshape(COLUMNS, STEP // MX, MX).to(tl.uint16)
        small = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32)
        factors = (exponents << 23).to(tl.float32, bitcast=True) * 16384.0
        found = (small * factors[:, :, None]).reshape(COLUMNS, STEP)
    return found


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, scales: tl.tensor, out: tl.tensor, chosen: tl.tensor,
    weights: tl.tensor, counts: tl.tensor, picks: tl.tensor, tokens: int,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr, TOP_K: tl.constexpr, EXPERTS: tl.constexpr,
    EVERY_EXPERT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    GATED: tl.constexpr = ACTIVATION is not None
    PANELS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    # The first product waits before it releases the second, which may therefore read the routes without waiting.
    if GATED:
        wait(CHAINED)
    release(CHAINED)
    expert, panel, pick, size = _find_tile(chosen, counts, picks, tokens, EXPERTS, EVERY_EXPERT, PANELS, ROWS)
    if expert >= EXPERTS:
        if tl.program_id(0) == 0:
            wait(CHAINED)
        return
    pick, real = pick.to(tl.int64), (tl.arange(0, ROWS) < size)[:, None]
    column, element = panel * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)[None, :]
    weight_row = column % OUTPUTS if OUTPUTS % COLUMNS else column
    if GATED:  # gate and up take turns, which leaves each pair in one thread's registers
        weight_row = weight_row // 2 + weight_row % 2 * (OUTPUTS // 2)
    else:
        share = tl.load(weights + pick, cache_modifier=".cg")
        wait(CHAINED)
    source += (pick // TOP_K if GATED else pick)[:, None] * INPUTS + element
    weight += expert.to(tl.int64) * OUTPUTS * (INPUTS if scales is None else INPUTS // 2)
    if scales is not None:
        scales += expert.to(tl.int64) * OUTPUTS * (INPUTS // MX)

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range((INPUTS + STEP - 1) // STEP):
        first = step * STEP
        x = tl.load(source + first, real & (first + element < INPUTS) if INPUTS % STEP else real, 0.0)
        w = _load_weights(weight, scales, weight_row, step, INPUTS, COLUMNS, STEP).to(x.dtype)
        sums = tl.dot(x, w.T, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + expert * OUTPUTS + weight_row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(sums.reshape(ROWS, COLUMNS // 2, 2))
        if ACTIVATION == "clamped":
            gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            opened = gate * tl.sigmoid(SHARPNESS * gate) * (up + 1)
        else:
            opened = activate(gate, up, ACTIVATION)
        half = (panel * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        target = out + pick[:, None] * (OUTPUTS // 2) + half
        tl.store(target, opened, real & (half < OUTPUTS // 2))
    else:
        target = out + (pick % TOP_K * tokens + pick // TOP_K)[:, None] * OUTPUTS + column[None, :]
        tl.store(target, sums * share[:, None], real & (column < OUTPUTS)[None, :])
