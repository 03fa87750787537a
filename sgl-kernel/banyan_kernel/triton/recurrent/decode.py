"""Short rows: the convolution, the recurrence and the gated norm in one kernel.

A block holds one head's state of one row in registers, and takes it past the row's tokens. Moving that state once in
each direction bounds the speed. Only the inputs come from the kernel before, so all else is read before the wait.
"""

import triton
import triton.language as tl

from banyan_kernel import state_rows
from banyan_kernel.state_rows import StateRows
from banyan_kernel.triton.launch import release, wait
from banyan_kernel.triton.recurrent.conv import convolve_token, load_conv_weights, load_window, store_window
from banyan_kernel.triton.recurrent.layer import (
    Layer,
    LayerSizes,
    beta_and_g,
    gate_index,
    qkv_channels,
    qkv_pointers,
    shorten,
    silu,
    unit_length,
    z_start,
)
from banyan_kernel.triton.recurrent.matrix import clear_pending, load_matrix, store_matrix
from banyan_kernel.triton.recurrent.rows import (
    ENDS,
    FIRST_TOKEN,
    LENGTH,
    ROUTE_COLUMNS,
    SEGMENTS,
    SHORT_ROW_COUNT,
    SOURCE,
    TARGETS,
    div_mod,
    segment_start,
)
from banyan_kernel.triton.recurrent.states import Paged

MAX_KEY_HEADS = tl.constexpr(state_rows.MAX_KEY_HEADS)


@triton.jit
def decode(
    layer: Layer,
    conv_state: Paged,
    ssm_state: Paged,
    pending: Paged,
    rows: StateRows,
    sizes: LayerSizes,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    items = tl.load(rows.counts + SHORT_ROW_COUNT) * sizes.heads
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        row, head = div_mod(item, sizes.heads)
        _run_row(layer, conv_state, ssm_state, pending, rows, row, head, sizes, CHAINED)
    if tl.program_id(0) == 0:
        wait(CHAINED)


@triton.jit
def _run_row(
    layer: Layer, conv_state: Paged, ssm_state: Paged, pending: Paged, rows: StateRows, row: tl.tensor, head: tl.tensor,
    sizes: LayerSizes, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    route = rows.short_routes + row * ROUTE_COLUMNS
    length = tl.load(route + LENGTH)
    first_token = tl.load(route + FIRST_TOKEN).to(tl.int64)
    source = tl.load(route + SOURCE)
    value = tl.arange(0, sizes.value_tile)
    has_value = value < sizes.value_dim
    channels, has_channel, shared = qkv_channels(head, sizes)

    state = load_matrix(ssm_state, pending, source, head, value, sizes)
    window = load_window(conv_state, source, channels, has_channel & (source > 0), sizes)
    conv_weights = load_conv_weights(layer, channels, has_channel, sizes)
    norm_weight = tl.load(layer.norm_weight + value, has_value, 0.0).to(tl.float32)
    A_log = tl.load(layer.A_log + head)
    dt_bias = tl.load(layer.dt_bias + head)

    wait(CHAINED)
    x = tl.load(qkv_pointers(layer, first_token, head, sizes), has_channel, 0.0)
    for segment in tl.range(SEGMENTS, disable_licm=True):
        for offset in range(segment_start(route, segment), tl.load(route + ENDS + segment)):
            token = first_token + offset
            next_x = tl.load(qkv_pointers(layer, token + 1, head, sizes), has_channel & (offset + 1 < length), 0.0)
            z = tl.load(z_start(layer, head, sizes) + token * layer.z_token_stride + value, has_value, 0.0)
            gate = token * layer.gate_token_stride + gate_index(layer, head, sizes)
            b = tl.load(layer.b + gate)
            a = tl.load(layer.a + gate)

            mixed, window = convolve_token(window, x, conv_weights, sizes)
            q, k, v = _split_qkv(mixed, sizes, x.dtype)
            beta, g = beta_and_g(b, a, A_log, dt_bias, sizes)
            state *= tl.exp(g)
            written = v - tl.sum(k[:, None] * state, 0) if sizes.delta_rule else v
            state += k[:, None] * (beta * written)[None, :]
            out = tl.sum(q[:, None] * state, 0)
            if sizes.delta_rule:
                out *= tl.rsqrt(tl.sum(out * out) / sizes.value_dim + layer.norm_eps) * norm_weight
                out *= silu(z.to(tl.float32))
            else:
                out += tl.load(layer.D + head) * v
            tl.store(layer.out + (token * sizes.heads + head) * sizes.value_dim + value, out, has_value)
            x = next_x

        target = tl.load(route + TARGETS + segment)
        if target > 0:
            store_matrix(ssm_state, target, head, value, state, sizes)
            if sizes.delta_rule:
                clear_pending(pending, target, head, sizes)
            writes_shared = _writes_shared_channels(head, target == source, rows.arrivals + row * MAX_KEY_HEADS, sizes)
            store_window(conv_state, target, window, channels, has_channel & (writes_shared | ~shared), sizes)


@triton.jit
def _split_qkv(mixed: tl.tensor, sizes: LayerSizes, DTYPE: tl.constexpr) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """q, k and v from the convolution's tile, rounded as those of a long row are."""
    if sizes.delta_rule:
        mixed = unit_length(mixed, tl.arange(0, 4)[:, None], sizes)
    lines = tl.reshape(mixed.to(DTYPE).to(tl.float32).T, [sizes.head_tile, 2, 2])
    q_and_v, k_and_unused = tl.split(lines)
    q, v = tl.split(q_and_v)
    k, _ = tl.split(k_and_unused)
    return shorten(q, sizes.key_tile), shorten(k, sizes.key_tile), shorten(v, sizes.value_tile)


@triton.jit
def _writes_shared_channels(head: tl.tensor, in_place: tl.tensor, arrivals: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    """Picks the one head of a group that writes the conv state of q and k, which all of them read.

    In place, that is the last to arrive here, since the others have then used what it overwrites.
    """
    chosen = head % sizes.group == 0
    if in_place:
        counter = arrivals + head // sizes.group
        tl.debug_barrier()
        chosen = tl.atomic_add(counter, 1, sem="relaxed") == sizes.group - 1
        tl.store(counter, 0, chosen)
    return chosen
