"""The operations around multi-head latent attention (MLA). banyan_kernel/mla.py gives their shapes.

In decoding, launches bound them all, so each reads its weights before it waits for the kernel ahead. On long steps,
memory bounds the store and the projections, and tensor cores bound the expansion.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.mla import LatentNorms, Rotation
from banyan_kernel.triton.expanded_rows import expanded_range, expanded_row
from banyan_kernel.triton.launch import chained, follow, release, wait
from banyan_kernel.tuning import multiprocessors


def store_latents(
    projected: Tensor, norms: LatentNorms, rotation: Rotation, kv_addresses: Tensor, rows: Tensor
) -> Tensor:
    """A block takes a token."""
    tokens = len(projected)
    rank = len(norms.latent)
    query_width = projected.shape[1] - rows.shape[3]
    rotary = rows.shape[3] - rank
    query = projected[:, :query_width] if norms.query is None else projected.new_empty(tokens, query_width)
    _store_latents[(tokens,)](
        projected, query, rows, norms.latent, norms.query, norms.eps, rotation.cos_sin, rotation.positions,
        kv_addresses,
        QUERY=query_width,
        RANK=rank,
        HALF=rotary // 2,
        INTERLEAVED=rotation.interleaved,
        BLOCK_QUERY=triton.next_power_of_2(query_width),
        BLOCK_RANK=triton.next_power_of_2(rank),
        BLOCK_HALF=triton.next_power_of_2(rotary // 2),
        **chained(projected),
    )  # fmt: skip
    return query


@triton.jit
def _store_latents(
    projected: tl.tensor, query: tl.tensor, rows: tl.tensor, latent_norm: tl.tensor, query_norm: tl.tensor,
    eps: tl.float32, cos_sin: tl.tensor, positions: tl.tensor, kv_addresses: tl.tensor,
    QUERY: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_QUERY: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_HALF: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    element = tl.arange(0, BLOCK_RANK)
    pair = tl.arange(0, BLOCK_HALF)
    # Positions and addresses are older than the matmul that this kernel waits for.
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * 2 * HALF + pair
    cos = tl.load(angles, pair < HALF, 0.0)
    sin = tl.load(angles + HALF, pair < HALF, 0.0)
    row = rows + tl.load(kv_addresses + token).to(tl.int64) * (RANK + 2 * HALF)
    latent_gain = tl.load(latent_norm + element, element < RANK, 0.0)
    if query_norm is not None:
        column = tl.arange(0, BLOCK_QUERY)
        query_gain = tl.load(query_norm + column, column < QUERY, 0.0)
    wait(CHAINED)

    source = projected + token * (QUERY + RANK + 2 * HALF)
    latent = tl.load(source + QUERY + element, element < RANK, 0.0)
    low, high = _rotated(source + QUERY + RANK, pair, pair < HALF, cos, sin, HALF, INTERLEAVED)
    if query_norm is not None:
        own = tl.load(source + column, column < QUERY, 0.0)
        tl.store(query + token * QUERY + column, _normed(own, query_gain, eps, QUERY), column < QUERY)
    # A conversion to FP8 saturates.
    tl.store(row + element, _normed(latent, latent_gain, eps, RANK), element < RANK)
    tl.store(row + RANK + pair, low, pair < HALF)
    tl.store(row + RANK + HALF + pair, high, pair < HALF)


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    return unit.to(x.dtype).to(tl.float32) * gain.to(tl.float32)


@triton.jit
def _rotated(
    source: tl.tensor, pair: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":  # fmt: skip
    STEP: tl.constexpr = 2 if INTERLEAVED else 1
    PARTNER: tl.constexpr = 1 if INTERLEAVED else HALF
    low = tl.load(source + pair * STEP, inside, 0.0).to(tl.float32)
    high = tl.load(source + pair * STEP + PARTNER, inside, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


class ProjectionTile(NamedTuple):
    """What a block of a projection takes, in steps of up to `most_tokens`."""

    most_tokens: int
    tokens: int
    outputs: int
    inputs: int  # at a time, at most
    warps: int
    stages: int


PROJECTING = [
    ProjectionTile(most_tokens=16, tokens=16, outputs=64, inputs=512, warps=4, stages=1),
    ProjectionTile(most_tokens=256, tokens=64, outputs=64, inputs=128, warps=4, stages=3),
    ProjectionTile(most_tokens=1 << 30, tokens=128, outputs=128, inputs=64, warps=8, stages=3),
]
EXPANDING = ProjectionTile(most_tokens=0, tokens=128, outputs=128, inputs=64, warps=4, stages=3)
EXPANDING_BLOCKS_PER_SM = 2


def absorb_queries(q: Tensor, to_keys: Tensor, rotation: Rotation) -> Tensor:
    return _project(q, to_keys, rotation)


def project_heads(x: Tensor, weight: Tensor) -> Tensor:
    return _project(x, weight, None)


def _project(x: Tensor, weight: Tensor, rotation: Rotation | None) -> Tensor:
    """Multiplies each head's first elements by its weight. Any further elements are rotated, and follow the result."""
    tokens, heads, width = x.shape
    _, inputs, outputs = weight.shape
    rotary = width - inputs
    out = x.new_empty(tokens, heads, outputs + rotary)
    blocks = next(blocks for blocks in PROJECTING if tokens <= blocks.most_tokens)
    block_inputs = min(blocks.inputs * 2 // x.itemsize, max(16, triton.next_power_of_2(inputs)))
    _project_heads[(triton.cdiv(outputs, blocks.outputs) * heads * triton.cdiv(tokens, blocks.tokens),)](
        x, weight, out, rotation and rotation.cos_sin, rotation and rotation.positions, tokens, x.stride(0),
        *weight.stride(),
        HEADS=heads,
        INPUTS=inputs,
        OUTPUTS=outputs,
        HALF=rotary // 2,
        INTERLEAVED=rotation is not None and rotation.interleaved,
        BLOCK_TOKENS=blocks.tokens,
        BLOCK_INPUTS=block_inputs,
        BLOCK_OUTPUTS=blocks.outputs,
        BLOCK_HALF=triton.next_power_of_2(rotary // 2),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        **chained(x),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _project_heads(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor, tokens: int,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    OUTPUT_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    output_block = tl.program_id(0) % OUTPUT_BLOCKS
    head = tl.program_id(0) // OUTPUT_BLOCKS % HEADS
    token = tl.program_id(0) // (OUTPUT_BLOCKS * HEADS) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    output = output_block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    step = tl.arange(0, BLOCK_INPUTS)
    is_real = token < tokens
    x += token.to(tl.int64) * TOKEN_STRIDE + head * (INPUTS + 2 * HALF)
    out += (token.to(tl.int64) * HEADS + head) * (OUTPUTS + 2 * HALF)
    weight += head * HEAD_STRIDE + step[:, None] * INPUT_STRIDE + output * OUTPUT_STRIDE

    if INPUTS <= BLOCK_INPUTS:
        matrix = tl.load(weight, (step[:, None] < INPUTS) & (output < OUTPUTS), 0.0)
        wait(CHAINED)
        own = tl.load(x + step[None, :], is_real & (step[None, :] < INPUTS), 0.0)
        sums = tl.dot(own, matrix, input_precision="ieee")
    else:
        wait(CHAINED)
        sums = tl.zeros([BLOCK_TOKENS, BLOCK_OUTPUTS], tl.float32)
        for first in range(0, INPUTS, BLOCK_INPUTS):
            is_input = first + step < INPUTS
            matrix = tl.load(weight + first * INPUT_STRIDE, is_input[:, None] & (output < OUTPUTS), 0.0)
            own = tl.load(x + first + step[None, :], is_real & is_input[None, :], 0.0)
            sums = tl.dot(own, matrix, sums, input_precision="ieee")
    tl.store(out + output, sums, is_real & (output < OUTPUTS))

    if HALF > 0:  # noqa: SIM102 - the first condition is settled at compile time
        if output_block == 0:
            pair = tl.arange(0, BLOCK_HALF)[None, :]
            inside = is_real & (pair < HALF)
            angles = cos_sin + tl.load(positions + token, is_real, 0).to(tl.int64) * 2 * HALF + pair
            cos = tl.load(angles, inside, 0.0)
            sin = tl.load(angles + HALF, inside, 0.0)
            low, high = _rotated(x + INPUTS, pair, inside, cos, sin, HALF, INTERLEAVED)
            tl.store(out + OUTPUTS + pair, low, inside)
            tl.store(out + OUTPUTS + HALF + pair, high, inside)


def expand_latents(rows: Tensor, weight: Tensor, work: WorkList, keys: Tensor, values: Tensor) -> None:
    """A fixed number of blocks share out the work, whose size only the device knows."""
    heads, own_width, rank = weight.shape
    value_dim = values.shape[3]
    rotary = rows.shape[3] - rank
    _expand_latents[(multiprocessors(rows.device) * EXPANDING_BLOCKS_PER_SM,)](
        rows, weight, keys, values, work.bounds, work.items, work.positions, work.pages, work.pages.stride(0),
        HEADS=heads,
        RANK=rank,
        ROTARY=rotary,
        PLAIN=own_width - value_dim,
        VALUE_DIM=value_dim,
        PAGE=rows.shape[2],
        BLOCK_KEYS=keys.shape[2],
        BLOCK_INPUTS=EXPANDING.inputs,
        BLOCK_OUTPUTS=EXPANDING.outputs,
        BLOCK_ROTARY=triton.next_power_of_2(rotary),
        num_warps=EXPANDING.warps,
        num_stages=EXPANDING.stages,
        **chained(rows),
    )  # fmt: skip


@triton.jit
def _expand_latents(
    rows: tl.tensor, weight: tl.tensor, keys: tl.tensor, values: tl.tensor, bounds: tl.tensor, items: tl.tensor,
    positions: tl.tensor, pages: tl.tensor, pages_stride: int,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PLAIN: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one page of the workspace and some rows of the weight, which may be those of two heads."""
    tl.static_assert(RANK % BLOCK_INPUTS == 0)
    OUTPUTS: tl.constexpr = HEADS * (PLAIN + VALUE_DIM)
    OUTPUT_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    KEY_DIM: tl.constexpr = PLAIN + ROTARY
    follow(CHAINED)
    offset = tl.arange(0, BLOCK_KEYS)[:, None]
    step = tl.arange(0, BLOCK_INPUTS)
    first_item, end_item = expanded_range(bounds)
    for index in range(first_item, end_item):
        length, page_table, first_page = expanded_row(items, index, positions, pages, pages_stride)
        for task in range(tl.program_id(0), tl.cdiv(length, BLOCK_KEYS) * OUTPUT_BLOCKS, tl.num_programs(0)):
            output_block = task % OUTPUT_BLOCKS
            key = tl.minimum(task // OUTPUT_BLOCKS * BLOCK_KEYS + offset, length - 1)
            cached = rows + (tl.load(page_table + key // PAGE).to(tl.int64) * PAGE + key % PAGE) * (RANK + ROTARY)
            output = output_block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
            sums = tl.zeros([BLOCK_KEYS, BLOCK_OUTPUTS], tl.float32)
            for first in range(0, RANK, BLOCK_INPUTS):
                matrix = tl.load(weight + output * RANK + first + step[:, None], output < OUTPUTS, 0.0)
                latents = tl.load(cached + first + step[None, :]).to(matrix.dtype)
                sums = tl.dot(latents, matrix, sums, input_precision="ieee")

            page = first_page + task // OUTPUT_BLOCKS
            key_page = keys + page * (HEADS * BLOCK_KEYS * KEY_DIM)
            value_page = values + page * (HEADS * BLOCK_KEYS * VALUE_DIM)
            line = output // (PLAIN + VALUE_DIM) * BLOCK_KEYS + offset
            column = output % (PLAIN + VALUE_DIM)
            result = sums.to(keys.dtype.element_ty)
            tl.store(key_page + (line * KEY_DIM + column), result, (output < OUTPUTS) & (column < PLAIN))
            tl.store(value_page + (line * VALUE_DIM + column - PLAIN), result, (output < OUTPUTS) & (column >= PLAIN))

            element = tl.arange(0, BLOCK_ROTARY)[None, :]
            for head in range(output_block, HEADS, OUTPUT_BLOCKS):  # every head's key ends with the rotated one
                rotated = tl.load(cached + RANK + element, element < ROTARY).to(keys.dtype.element_ty)
                tl.store(key_page + (head * BLOCK_KEYS + offset) * KEY_DIM + PLAIN + element, rotated, element < ROTARY)
