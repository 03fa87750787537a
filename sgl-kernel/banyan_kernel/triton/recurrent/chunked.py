"""Long rows, a chunk at a time on tensor cores.

Under the delta rule, what a token writes depends linearly on what those before it wrote. With S the state before the
chunk, and G the running sum of g:

    U  = solve @ (V - exp(G) K S)                     what the tokens write, before beta
    O  = exp(G) Q S + scores @ U                      what they read
    S' = exp(G[-1]) S + K.T @ (exp(G[-1] - G) beta U)

For Mamba-2, U is V. `solve` and `scores` do not depend on S, so `prepare` makes them for all chunks at once. `scan`
then walks each row's chunks in order, and the latency of that chain bounds the speed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from banyan_kernel import state_rows
from banyan_kernel.state_rows import StateRows
from banyan_kernel.triton.launch import follow, release, wait
from banyan_kernel.triton.recurrent.conv import save_conv_states
from banyan_kernel.triton.recurrent.layer import Layer, LayerSizes, beta_and_g, gate_index
from banyan_kernel.triton.recurrent.matrix import load_matrix, store_matrix
from banyan_kernel.triton.recurrent.rows import (
    CHUNK,
    CHUNK_COLUMNS,
    CHUNK_COUNT,
    CHUNK_FIRST_TOKEN,
    CHUNK_LENGTH,
    ENDS,
    FIRST_TOKEN,
    LONG_ROW_COUNT,
    ROUTE_COLUMNS,
    SEGMENTS,
    SOURCE,
    TARGETS,
    div_mod,
    segment_start,
)
from banyan_kernel.triton.recurrent.states import Paged

LEVELS = tl.constexpr(state_rows.CHUNK.bit_length() - 1)


class Prepared(NamedTuple):
    """What one kernel leaves for the next. A token's line of a matrix has a column for each token of its chunk."""

    mixed: tl.tensor  # [tokens, channels], after the convolution
    solve: tl.tensor  # [tokens, heads, CHUNK]
    scores: tl.tensor  # [tokens, heads, CHUNK]
    decays: tl.tensor  # [tokens, heads, 2] float32: exp(G), and exp(G[-1] - G) beta


@triton.jit
def prepare(
    layer: Layer, conv_state: Paged, rows: StateRows, prepared: Prepared, sizes: LayerSizes, CHAINED: tl.constexpr
) -> None:
    items = tl.load(rows.counts + CHUNK_COUNT) * sizes.heads
    follow(CHAINED)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        index, head = div_mod(item, sizes.heads)
        chunk = rows.chunks + index * CHUNK_COLUMNS
        first_token = tl.load(chunk + CHUNK_FIRST_TOKEN).to(tl.int64)
        _prepare_chunk(layer, first_token, tl.load(chunk + CHUNK_LENGTH), head, prepared, sizes)

    # The last blocks have the fewest chunks, so they take the conv states.
    items = tl.load(rows.counts + LONG_ROW_COUNT) * sizes.heads
    for item in range(tl.num_programs(0) - 1 - tl.program_id(0), items, tl.num_programs(0)):
        row, head = div_mod(item, sizes.heads)
        save_conv_states(layer, conv_state, rows.long_routes + row * ROUTE_COLUMNS, head, sizes)


@triton.jit
def _prepare_chunk(
    layer: Layer, first_token: tl.tensor, length: tl.tensor, head: tl.tensor, prepared: Prepared, sizes: LayerSizes
) -> None:
    in_chunk = tl.arange(0, CHUNK)
    real = in_chunk < length
    i = in_chunk[:, None]
    j = in_chunk[None, :]
    q, k = _load_q_and_k(prepared, first_token, real, head, sizes)

    gate = (first_token + in_chunk) * layer.gate_token_stride + gate_index(layer, head, sizes)
    b = tl.load(layer.b + gate, real, 0.0)
    a = tl.load(layer.a + gate, real, 0.0)
    beta, g = beta_and_g(b, a, tl.load(layer.A_log + head), tl.load(layer.dt_bias + head), sizes)
    g = tl.where(real, g, 0.0)
    summed = tl.cumsum(g, 0)
    line = first_token * sizes.heads + head
    decays = prepared.decays + line * 2 + in_chunk * (sizes.heads * 2)
    tl.store(decays, tl.exp(summed), real)
    tl.store(decays + 1, tl.exp(tl.minimum(tl.sum(g) - summed, 0.0)) * beta, real)

    # beta stays out of the diagonal of `solve`. Rounding that would add an error for each token of a repeated run.
    between = tl.where(i >= j, tl.exp(tl.minimum(summed[:, None] - summed[None, :], 0.0)), 0.0) * beta[None, :]
    cells = i * (sizes.heads * CHUNK) + j
    scores = _dot(q, k.T) * between
    if not sizes.delta_rule:
        scores += tl.where(i == j, tl.load(layer.D + head), 0.0)
    tl.store(prepared.scores + line * CHUNK + cells, scores, real[:, None])
    if sizes.delta_rule:
        system = (_dot(k, k.T) * between).to(k.dtype)
        tl.store(prepared.solve + line * CHUNK + cells, _invert(system), real[:, None])


@triton.jit
def _invert(system: tl.tensor) -> tl.tensor:
    """The inverse of the identity plus what lies below `system`'s diagonal.

    The inverses of two adjacent diagonal blocks give that of the block which holds both. No term grows on the way.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    distance = tl.where(i > j, i ^ j, 0)  # its highest bit is the size of the two blocks that an entry joins
    inverse = tl.where(i == j, 1.0, tl.where(distance == 1, -system, 0.0)).to(system.dtype)
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(distance >> level == 1, system, 0.0).to(system.dtype)
        inverse -= _dot(_dot(inverse, corners).to(system.dtype), inverse).to(system.dtype)
    return inverse


@triton.jit
def scan(
    layer: Layer, ssm_state: Paged, pending: Paged, rows: StateRows, prepared: Prepared, sizes: LayerSizes,
    VALUES: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes VALUES columns of one head's state along one row, and leaves the outputs before their norm."""
    PARTS: tl.constexpr = (sizes.value_dim + VALUES - 1) // VALUES
    items = tl.load(rows.counts + LONG_ROW_COUNT) * sizes.heads * PARTS
    release(CHAINED)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        row_and_head, part = div_mod(item, PARTS)
        row, head = div_mod(row_and_head, sizes.heads)
        route = rows.long_routes + row * ROUTE_COLUMNS
        value = part * VALUES + tl.arange(0, VALUES)
        _scan_row(layer, ssm_state, pending, route, head, value, prepared, sizes, STAGES, CHAINED)
    if tl.program_id(0) == 0:
        wait(CHAINED)


@triton.jit
def _scan_row(
    layer: Layer, ssm_state: Paged, pending: Paged, route: tl.tensor, head: tl.tensor, value: tl.tensor,
    prepared: Prepared, sizes: LayerSizes, STAGES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    first_token = tl.load(route + FIRST_TOKEN).to(tl.int64)
    state = load_matrix(ssm_state, pending, tl.load(route + SOURCE), head, value, sizes).T

    wait(CHAINED)
    for segment in tl.range(SEGMENTS, disable_licm=True):
        start = segment_start(route, segment)
        end = tl.load(route + ENDS + segment)
        if start < end:  # a pipelined loop starts its loads even if it has no turns
            for offset in tl.range(start, end, CHUNK, num_stages=STAGES):
                length = tl.minimum(end - offset, CHUNK)
                state = _scan_chunk(layer, state, first_token + offset, length, head, value, prepared, sizes)
        target = tl.load(route + TARGETS + segment)
        if target > 0:
            store_matrix(ssm_state, target, head, value, state.T, sizes)


@triton.jit
def _scan_chunk(
    layer: Layer, state: tl.tensor, first_token: tl.tensor, length: tl.tensor, head: tl.tensor, value: tl.tensor,
    prepared: Prepared, sizes: LayerSizes,
) -> tl.tensor:  # fmt: skip
    """Returns the state [values, keys] after a chunk.

    All matmuls are transposed. What depends on the state is then always the left operand, and stays in registers.
    """
    in_chunk = tl.arange(0, CHUNK)
    real = in_chunk < length
    has_value = real[:, None] & (value < sizes.value_dim)[None, :]
    line = first_token * sizes.heads + head
    q, k = _load_q_and_k(prepared, first_token, real, head, sizes)
    v_start = prepared.mixed + first_token * sizes.channels + sizes.v_channel + head * sizes.value_dim
    v = tl.load(v_start + (in_chunk[:, None] * sizes.channels + value[None, :]), has_value, 0.0)
    cells = in_chunk[:, None] * (sizes.heads * CHUNK) + in_chunk[None, :]
    scores = tl.load(prepared.scores + line * CHUNK + cells, real[:, None], 0.0)
    decays = prepared.decays + line * 2
    pairs = decays + (in_chunk[:, None] * (sizes.heads * 2) + tl.arange(0, 2)[None, :])
    from_start, to_end = tl.split(tl.load(pairs, real[:, None], 0.0))
    whole_decay = tl.load(decays + (length - 1) * (sizes.heads * 2))

    rounded = state.to(k.dtype)
    out = _dot(rounded, q.T) * from_start[None, :]
    if sizes.delta_rule:
        solve = tl.load(prepared.solve + line * CHUNK + cells, real[:, None], 0.0)
        recalled = _dot(rounded, k.T) * from_start[None, :]
        written = _dot((-recalled).to(k.dtype), solve.T, _dot(v.T, solve.T))
    else:
        written = v.T
    out = _dot(written.to(k.dtype), scores.T, out)
    state = _dot((written * to_end[None, :]).to(k.dtype), k, state * whole_decay)

    out_cells = in_chunk[:, None] * (sizes.heads * sizes.value_dim) + value[None, :]
    tl.store(layer.out + line * sizes.value_dim + out_cells, out.to(k.dtype).T, has_value)
    return state


@triton.jit
def _load_q_and_k(
    prepared: Prepared, first_token: tl.tensor, real: tl.tensor, head: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, tl.tensor]":
    key = tl.arange(0, sizes.key_tile)[None, :]
    start = prepared.mixed + first_token * sizes.channels + head // sizes.group * sizes.key_dim
    cells = start + (tl.arange(0, CHUNK)[:, None] * sizes.channels + key)
    wanted = real[:, None] & (key < sizes.key_dim)
    return tl.load(cells + sizes.q_channel, wanted, 0.0), tl.load(cells + sizes.k_channel, wanted, 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """float32 operands keep their precision, as three tf32 matmuls."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else "tf32")
