"""The gated delta rule over ragged rows, whose extents and pages are read on the device.

A block owns some value columns of one head's state. For a row of one token, moving that state bounds the speed. A
longer row goes CHUNK tokens at a time on tensor cores, and the latency of its chain of chunks does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import recurrence
from banyan_kernel.recurrence import Delta, Route, StateRows
from banyan_kernel.states import PagedState
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.states import locate, state_arguments

COLUMNS, LEGS = tl.constexpr(recurrence.ROUTE_COLUMNS), tl.constexpr(recurrence.LEGS)
SOURCE, ENDS, PAGES = (tl.constexpr(column.value) for column in (Route.SOURCE, Route.ENDS, Route.PAGES))
LEVELS, CHUNK = tl.constexpr(5), tl.constexpr(1 << 5)
LONG_ROWS_AT_ONCE = 8


def delta_rule(
    x: Tensor, controls: Tensor, delta: Delta, conv_state: PagedState, ssm_state: PagedState, rows: StateRows
) -> Tensor:
    (tokens, width), (kept, channels), (heads, key_dim, value_dim) = x.shape, conv_state.shape, ssm_state.shape
    recent, states = state_arguments(conv_state), state_arguments(ssm_state)
    mixed, out = x.new_empty(tokens, channels), x.new_empty(tokens, heads * value_dim)
    block, count, options = min(1024, triton.next_power_of_2(channels)), len(rows.routes), chained(x)
    blocks, sizes = triton.cdiv(channels, block), (width, channels, kept, block)
    _convolve[(tokens, blocks)](
        x, delta.taps, *recent, rows.sources, rows.token_slots, rows.offsets, mixed, *sizes, **options
    )
    _keep_recent[(count, blocks)](x, *recent, rows.routes, *sizes, triton.next_power_of_2(kept), **options)

    keys, values = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    columns, key_heads = min(32, values), (channels - heads * value_dim) // (2 * key_dim)
    blocks, shape = triton.cdiv(value_dim, columns), (key_heads, heads, key_dim, value_dim, keys, columns)
    operands = mixed, controls, delta.log_rates, delta.rate_bias, *states, out, rows.routes
    _step[(blocks, heads, count)](*operands, *shape, **options)
    if tokens > 1:
        precision = "ieee" if x.dtype == torch.float32 else "tf32"
        _scan[(blocks, heads, min(count, LONG_ROWS_AT_ONCE))](
            *operands, rows.long_rows, *shape, precision, num_warps=4, num_stages=1, **options
        )
    _gate[(tokens,)](
        out, x, delta.norm, delta.eps, width, heads, value_dim, triton.next_power_of_2(heads), values, **options
    )
    return out


@triton.jit(do_not_specialize=["pages", "start"])
def _convolve(
    x: tl.tensor, taps: tl.tensor, pool: tl.tensor, page_lists: tl.tensor, pages: tl.tensor, start: tl.tensor,
    LANES: tl.constexpr, STRETCH: tl.constexpr,
    sources: tl.tensor, token_slots: tl.tensor, offsets: tl.tensor,
    mixed: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset, source = tl.load(offsets + token), tl.load(sources + tl.load(token_slots + token)).to(tl.int64)
    inside, total = channel < CHANNELS, tl.zeros([BLOCK], tl.float32)
    for back in tl.static_range(KEPT + 1):
        new = tl.load(x + (token - back) * WIDTH + channel, inside & (offset >= back), 0.0)
        wanted = inside & (offset < back) & (source > 0)
        before = locate(
            source, (KEPT + offset - back) * CHANNELS + channel, wanted, pool, page_lists, pages, start, LANES, STRETCH
        )
        old = tl.load(before, wanted, 0.0)
        tap = tl.load(taps + channel * (KEPT + 1) + (KEPT - back), inside, 0.0)
        total += (new.to(tl.float32) + old.to(tl.float32)) * tap.to(tl.float32)
    tl.store(mixed + token * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["pages", "start"])
def _keep_recent(
    x: tl.tensor, pool: tl.tensor, page_lists: tl.tensor, pages: tl.tensor, start: tl.tensor,
    LANES: tl.constexpr, STRETCH: tl.constexpr,
    routes: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    BLOCK: tl.constexpr, PLACES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    route = routes + tl.program_id(0) * COLUMNS
    first, source = tl.load(route).to(tl.int64), tl.load(route + SOURCE).to(tl.int64)
    place, channel = tl.arange(0, PLACES)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (place < KEPT) & (channel < CHANNELS)
    for leg in tl.static_range(LEGS):
        page, at = tl.load(route + PAGES + leg).to(tl.int64), tl.load(route + ENDS + leg) - KEPT + place
        if (page > 0) & (tl.load(route + ENDS + leg) > 0):
            new = tl.load(x + (first + at) * WIDTH + channel, inside & (at >= 0), 0.0)
            wanted = inside & (at < 0) & (source > 0)
            before = locate(
                source, (KEPT + at) * CHANNELS + channel, wanted, pool, page_lists, pages, start, LANES, STRETCH
            )
            old = tl.load(before, wanted, 0.0)
            tl.debug_barrier()  # the page may be the source
            after = locate(page, place * CHANNELS + channel, inside, pool, page_lists, pages, start, LANES, STRETCH)
            tl.store(after, tl.where(at >= 0, new, old), inside)


@triton.jit
def _controls(
    controls: tl.tensor, log_rates: tl.tensor, rate_bias: tl.tensor, token: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":  # fmt: skip
    """How strongly a token writes, and the logarithm of what it leaves of the state."""
    at = controls + token * (2 * HEADS) + head
    rate = tl.load(at + HEADS).to(tl.float32) + tl.load(rate_bias + head)
    softplus = tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))
    return tl.sigmoid(tl.load(at).to(tl.float32)), -tl.exp(tl.load(log_rates + head)) * softplus


@triton.jit(do_not_specialize=["pages", "start"])
def _step(
    mixed: tl.tensor, controls: tl.tensor, log_rates: tl.tensor, rate_bias: tl.tensor,
    pool: tl.tensor, page_lists: tl.tensor, pages: tl.tensor, start: tl.tensor,
    LANES: tl.constexpr, STRETCH: tl.constexpr,
    out: tl.tensor, routes: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    route, head = routes + tl.program_id(2) * COLUMNS, tl.program_id(1)
    if tl.load(route + ENDS + LEGS - 1) != 1:
        return
    token, source = tl.load(route).to(tl.int64), tl.load(route + SOURCE).to(tl.int64)
    key, value = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    cells = (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    inside = (key < KEY_DIM)[:, None] & (value < VALUE_DIM)[None, :]
    before = locate(source, cells, inside & (source > 0), pool, page_lists, pages, start, LANES, STRETCH)
    state = tl.load(before, inside & (source > 0), 0.0).to(tl.float32)

    mixed += token * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    at = mixed + head // (HEADS // KEY_HEADS) * KEY_DIM + key
    q = tl.load(at, key < KEY_DIM, 0.0).to(tl.float32)
    k = tl.load(at + KEY_HEADS * KEY_DIM, key < KEY_DIM, 0.0).to(tl.float32)
    v = tl.load(mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value, value < VALUE_DIM, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    strength, fade = _controls(controls, log_rates, rate_bias, token, head, HEADS)
    state *= tl.exp(fade)
    state += k[:, None] * (strength * (v - tl.sum(k[:, None] * state, 0)))[None, :]
    tl.store(out + (token * HEADS + head) * VALUE_DIM + value, tl.sum(q[:, None] * state, 0), value < VALUE_DIM)
    for leg in tl.static_range(LEGS):
        page = tl.load(route + PAGES + leg).to(tl.int64)
        if page > 0:
            tl.store(locate(page, cells, inside, pool, page_lists, pages, start, LANES, STRETCH), state, inside)


@triton.jit(do_not_specialize=["pages", "start"])
def _scan(
    mixed: tl.tensor, controls: tl.tensor, log_rates: tl.tensor, rate_bias: tl.tensor,
    pool: tl.tensor, page_lists: tl.tensor, pages: tl.tensor, start: tl.tensor,
    LANES: tl.constexpr, STRETCH: tl.constexpr,
    out: tl.tensor, routes: tl.tensor, long_rows: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    head, place = tl.program_id(1), tl.arange(0, CHUNK)
    key, value = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    has_key, has_value = (key < KEY_DIM)[None, :], (value < VALUE_DIM)[None, :]
    cells = (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    inside = (key < KEY_DIM)[:, None] & has_value
    for row in range(tl.program_id(2), tl.load(long_rows), tl.num_programs(2)):
        route = routes + row * COLUMNS
        first, source = tl.load(route).to(tl.int64), tl.load(route + SOURCE).to(tl.int64)
        is_long = tl.load(route + ENDS + LEGS - 1) > 1
        wanted = inside & (source > 0) & is_long
        before = locate(source, cells, wanted, pool, page_lists, pages, start, LANES, STRETCH)
        state = tl.load(before, wanted, 0.0).to(tl.float32)
        for leg in range(tl.where(is_long, LEGS, 0)):
            # Not carried from the leg before: Triton 3.6 drops a carried value that only bounds an inner loop.
            done = tl.max(tl.load(route + ENDS + place, place < leg, 0))
            end, page = tl.load(route + ENDS + leg), tl.load(route + PAGES + leg).to(tl.int64)
            for begin in range(done, end, CHUNK):
                # Places past the end repeat the last token, and neither write nor fade.
                token, real = first + tl.minimum(begin + place, end - 1), begin + place < end
                own = mixed + token[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
                at = own + head // (HEADS // KEY_HEADS) * KEY_DIM + key[None, :]
                q, k = tl.load(at, has_key, 0.0), tl.load(at + KEY_HEADS * KEY_DIM, has_key, 0.0)
                v = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value[None, :], has_value, 0.0)
                strength, fade = _controls(controls, log_rates, rate_bias, token, head, HEADS)
                strength, fade = tl.where(real, strength, 0.0), tl.where(real, fade, 0.0)
                read, state = _chunk(q, k, v, strength, fade, state, KEY_DIM, PRECISION)
                to = out + (token[:, None] * HEADS + head) * VALUE_DIM + value[None, :]
                tl.store(to, read, real[:, None] & has_value)
            if page > 0:
                tl.store(locate(page, cells, inside, pool, page_lists, pages, start, LANES, STRETCH), state, inside)


@triton.jit
def _chunk(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, strength: tl.tensor, fade: tl.tensor, state: tl.tensor,
    KEY_DIM: tl.constexpr, PRECISION: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":  # fmt: skip
    """What a token writes depends linearly on what those before it wrote, which makes a triangular system."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
    q_scale = tl.rsqrt((tl.sum(wide_q * wide_q, 1) + 1e-6) * KEY_DIM)
    k_scale = tl.rsqrt(tl.sum(wide_k * wide_k, 1) + 1e-6)
    faded, total = tl.cumsum(fade, 0), tl.sum(fade)
    between = tl.where(i >= j, tl.exp(tl.minimum(faded[:, None] - faded[None, :], 0.0)), 0.0) * k_scale[None, :]
    system = tl.dot(k, k.T, input_precision=PRECISION) * between * (strength * k_scale)[:, None]

    # The inverses of two adjacent diagonal blocks give that of the block which holds both. No term grows on the way.
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -system, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner = tl.where((i > j) & ((i ^ j) >> level == 1), system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)

    recalled = tl.dot(wide_k, state, input_precision=PRECISION) * (k_scale * tl.exp(faded))[:, None]
    written = tl.dot(inverse, strength[:, None] * (v.to(tl.float32) - recalled), input_precision=PRECISION)
    read = tl.dot(wide_q, state, input_precision=PRECISION) * tl.exp(faded)[:, None]
    read = tl.dot(tl.dot(q, k.T, input_precision=PRECISION) * between, written, read, input_precision=PRECISION)
    lasting = written * (k_scale * tl.exp(total - faded))[:, None]
    return read * q_scale[:, None], tl.dot(wide_k.T, lasting, state * tl.exp(total), input_precision=PRECISION)


@triton.jit
def _gate(
    out: tl.tensor, x: tl.tensor, norm: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    token, head, value = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, VALUES)[None, :]
    cell, inside = head * VALUE_DIM + value, (head < HEADS) & (value < VALUE_DIM)
    read = tl.load(out + token * (HEADS * VALUE_DIM) + cell, inside, 0.0).to(tl.float32)
    gate = tl.load(x + token * WIDTH + (WIDTH - HEADS * VALUE_DIM) + cell, inside, 0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read, 1) / VALUE_DIM + eps)[:, None]
    read *= tl.load(norm + value, value < VALUE_DIM, 0.0).to(tl.float32)
    tl.store(out + token * (HEADS * VALUE_DIM) + cell, read * gate * tl.sigmoid(gate), inside)
