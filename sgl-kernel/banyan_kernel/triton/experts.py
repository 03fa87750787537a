"""The experts' two matmuls, as one kernel: gate and up with the activation, then down with the routing weight.

A block takes a tile of one expert's picks against some of its weight rows, and finds which from the experts' counts.
So the grid depends on the step's size alone, and blocks past the last tile leave at once. Reading the chosen experts
bounds it until each has a few hundred picks, and tensor cores do from there.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.experts import Clamp, ExpertActivation, Experts, Routes, Stack, Terms
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import activate
from banyan_kernel.triton.rounding import round_input
from banyan_kernel.triton.routing import COUNT_STRIDE
from banyan_kernel.triton.tiles import WeightTensors, accumulate, describe
from banyan_kernel.tuning import TritonTile, mixing
from banyan_kernel.weights import Fp8, Int4


def run_experts(
    x: Tensor, routes: Routes, experts: Experts, lora_terms: Sequence[Terms | None] = (None, None)
) -> Tensor:
    """For contiguous x [tokens, hidden]. The parts of a token that is in no expert's list are left unwritten."""
    tokens, top_k = routes.chosen.shape
    routed_top_k = top_k - (experts.gate_up.shared is not None)
    tiles = mixing(x, routed_top_k, experts.routed)
    outputs = experts.gate_up.weight.shape[1]
    activated = x.new_empty(tokens * top_k, outputs // 2 if experts.gated else outputs)
    _launch(x, experts.gate_up, routes, experts.activation, lora_terms[0], tiles.rows, tiles.up, activated)
    parts = x.new_empty(top_k, tokens, x.shape[1])
    _launch(activated, experts.down, routes, None, lora_terms[1], tiles.rows, tiles.down, parts)
    return parts


def _launch(
    x: Tensor, stack: Stack, routes: Routes, activation: ExpertActivation | None, lora_terms: Terms | None,
    rows: int, tile: TritonTile, out: Tensor,
) -> None:  # fmt: skip
    """Runs the gate and up matmul if there is an activation, and otherwise the down matmul."""
    weight = stack.weight
    terms = lora_terms(x, routes.chosen) if lora_terms else None
    x_scales = None
    if isinstance(weight, Fp8) and weight.rounds_inputs:
        rounded = round_input(x, weight.span, weight.input_scale)
        x = rounded.operand()
        x_scales = rounded.scales
    order = weight.order if isinstance(weight, Int4) else None
    shared = WeightTensors.of(stack.shared)
    gating = ("clamped", *activation) if isinstance(activation, Clamp) else (activation, 0, 0)

    tokens, top_k = routes.chosen.shape
    experts, outputs = weight.shape[:2]
    lists = experts + (stack.shared is not None)
    most_tiles = tokens * top_k
    if routes.counts is not None:
        most_tiles = min(most_tiles, (most_tiles + lists * (rows - 1)) // rows)
    described = describe(weight, tile, stack.scales)
    _multiply[(most_tiles * triton.cdiv(outputs, described["COLUMNS"]),)](
        x, x_scales, order, *shared, stack.bias, terms, out, *routes, tokens, *gating,
        TOP_K=top_k,
        EXPERTS=lists,
        EVERY_EXPERT=triton.next_power_of_2(lists),
        OUTPUTS=outputs,
        INPUTS=x.shape[1],
        ROWS=rows,
        **described,
        **chained(x),
    )  # fmt: skip


@triton.jit
def _find_tile(
    chosen: tl.tensor, counts: tl.tensor, picks: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, EVERY_EXPERT: tl.constexpr, PANELS: tl.constexpr, ROWS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":  # fmt: skip
    """This block's expert, its panel of weight rows, its picks, and how many of those are real."""
    block = tl.program_id(0)
    row = tl.arange(0, ROWS)
    if counts is None:
        expert = tl.load(chosen + block // PANELS, cache_modifier=".cg")
        panel = block % PANELS
        pick = block // PANELS + 0 * row
        size = 1
    else:
        every = tl.arange(0, EVERY_EXPERT)
        loads = tl.load(counts + every * COUNT_STRIDE, every < EXPERTS, 0, cache_modifier=".cg")
        blocks = tl.cdiv(loads, ROWS) * PANELS
        before = tl.cumsum(blocks) <= block
        expert = tl.sum(before.to(tl.int32))
        within = block - tl.sum(tl.where(before, blocks, 0))
        load = tl.sum(tl.where(every == expert, loads, 0))
        # An expert's tiles for one panel are neighbours, so that the panel leaves memory once.
        tiles = tl.maximum(tl.cdiv(load, ROWS), 1)
        panel = within // tiles
        first = within % tiles * ROWS
        size = load - first
        pick = tl.load(picks + expert * tokens + first + row, row < size, 0, cache_modifier=".cg")
    return expert, panel, pick, size


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, order: tl.tensor, shared: tl.tensor, shared_scales: tl.tensor,
    shared_row_scales: tl.tensor, bias: tl.tensor, terms: tl.tensor, out: tl.tensor,
    chosen: tl.tensor, weights: tl.tensor, counts: tl.tensor, picks: tl.tensor, tokens: int,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr, TOP_K: tl.constexpr, EXPERTS: tl.constexpr,
    EVERY_EXPERT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, weight: tl.tensor,
    scales: tl.tensor, row_scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, FLIPPED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    FIRST: tl.constexpr = ACTIVATION is not None
    GATED: tl.constexpr = FIRST and ACTIVATION != "relu2"
    PANELS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    # The first matmul waits before it releases the second, which may therefore read the routes without waiting.
    if FIRST:
        wait(CHAINED)
    release(CHAINED)
    expert, panel, pick, size = _find_tile(chosen, counts, picks, tokens, EXPERTS, EVERY_EXPERT, PANELS, ROWS)
    if expert >= EXPERTS:
        if tl.program_id(0) == 0:
            wait(CHAINED)
        return
    pick = pick.to(tl.int64)
    is_real = tl.arange(0, ROWS) < size
    column = panel * COLUMNS + tl.arange(0, COLUMNS)
    real = is_real[:, None]
    weight_row = column % OUTPUTS if OUTPUTS % COLUMNS else column
    if GATED:  # gate and up take turns, which leaves each pair in one thread's registers
        weight_row = weight_row // 2 + weight_row % 2 * (OUTPUTS // 2)
    if not FIRST:
        share = tl.load(weights + pick, cache_modifier=".cg")
        wait(CHAINED)
    if shared is not None:
        is_shared = expert == EXPERTS - 1
        if is_shared:
            weight = shared
            if shared_scales is not None:
                scales = shared_scales
            if shared_row_scales is not None:
                row_scales = shared_row_scales
        expert = tl.where(is_shared, 0, expert)
    scale_row = expert.to(tl.int64) * ((OUTPUTS + BLOCK_ROWS - 1) // BLOCK_ROWS) + weight_row // BLOCK_ROWS
    weight_row += expert.to(tl.int64) * OUTPUTS
    if order is not None:
        order += expert * INPUTS
    sums = accumulate(
        source, source_scales, tokens if FIRST else tokens * TOP_K, pick // TOP_K if FIRST else pick, is_real, order,
        weight, scales, row_scales, weight_row, scale_row, 0, (INPUTS + STEP - 1) // STEP,
        KIND, GROUP, INPUTS, ROWS, COLUMNS, STEP, FLIPPED,
    )  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + weight_row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(sums.reshape(ROWS, COLUMNS // 2, 2))
        if terms is not None:
            own = (panel * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
            at = terms + pick[:, None] * OUTPUTS + own
            inside = real & (own < OUTPUTS // 2)
            gate += tl.load(at, inside, 0.0).to(tl.float32)
            up += tl.load(at + OUTPUTS // 2, inside, 0.0).to(tl.float32)
        if ACTIVATION == "clamped":
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            opened = gate * tl.sigmoid(SHARPNESS * gate) * (up + 1)
        else:
            opened = activate(gate, up, ACTIVATION)
        half = (panel * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        target = out + pick[:, None] * (OUTPUTS // 2) + half
        tl.store(target, opened, real & (half < OUTPUTS // 2))
    else:
        if terms is not None:
            at = terms + pick[:, None] * OUTPUTS + column[None, :]
            sums += tl.load(at, real & (column < OUTPUTS)[None, :], 0.0).to(tl.float32)
        if FIRST:
            target = out + pick[:, None] * OUTPUTS + column[None, :]
            sums = tl.maximum(sums, 0.0)
            sums *= sums
        else:
            target = out + (pick % TOP_K * tokens + pick // TOP_K)[:, None] * OUTPUTS + column[None, :]
            sums *= share[:, None]
        tl.store(target, sums, real & (column < OUTPUTS)[None, :])
