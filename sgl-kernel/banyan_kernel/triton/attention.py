"""Attention over a work list: one kernel, launched with a wide and a narrow tile, and a merge.

A block takes one item for one KV head, with that head's whole group of query heads packed into its rows.
Tensor cores bound the wide launch, and reading KV bounds the narrow one.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.attention.worklist import ALIGNMENT, WorkItem, WorkList, latent_bundles
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.merge import NOTHING, merge
from banyan_kernel.triton.tokens import count_bits
from banyan_kernel.tuning import tuning

COLUMNS = tl.constexpr(len(WorkItem))
ALIGN = tl.constexpr(ALIGNMENT)
LOG2_E = tl.constexpr(math.log2(math.e))


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    work: WorkList,
    cap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gates: Tensor | None = None,
    out: Tensor | None = None,
    wide: Callable[..., None] | None = None,
) -> Tensor:
    """As `AttentionBackend.run`, for contiguous q and pages. `wide`, if given, launches the wide items instead."""
    tokens, heads, _ = q.shape
    _, kv_heads, page_size, head_dim = values.shape
    extra = keys.shape[3] - head_dim
    if extra:  # MLA: a key is its value and then the rotated part
        kv_heads = latent_bundles(heads)
    group = heads // kv_heads
    if out is None:
        out = q.new_empty(tokens, heads, head_dim)
    partials = q.new_empty(max(1, work.size.parts), heads, head_dim)
    log_sums = q.new_empty(max(1, work.size.parts), heads, dtype=torch.float32)

    tiles = tuning(q.device)
    block_dim = max(16, triton.next_power_of_2(head_dim))
    bias_positions = work.positions if work.bias_positions is None else work.bias_positions
    lanes = (tiles.latent if extra else tiles.wide, work.size.wide_items), (tiles.narrow, work.size.narrow_items)
    for lane, (tile, items) in enumerate(lanes):
        if not items:
            continue
        if wide and lane == 0:
            wide(q, keys, values, scale, window, work, (out, partials, log_sums), cap=cap, sinks=sinks, gates=gates)
            continue
        # The tables are for 16-bit heads of up to 128, and larger ones take fewer keys to fit shared memory.
        shrink = max(1, block_dim * q.element_size() // (1024 if tile is tiles.latent else 256))
        stages = 1 if q.element_size() > 2 and shrink > 2 else tile.stages
        _attend[(items * kv_heads,)](
            q, keys, values, out, partials, log_sums, work.bounds, work.items, work.part_starts, work.positions,
            work.skips, work.pages, work.pages.stride(0), scale * LOG2_E.value, sinks, gates, bias,
            bias_positions=None if bias is None else bias_positions,
            REACH=0 if bias is None else bias.shape[1] // 2,
            LANE=lane,
            WINDOW=window or 0,
            CAP=cap or 0,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            EXTRA=extra,
            EXTRA_DIM=max(16, triton.next_power_of_2(extra)),
            PAGE=page_size,
            ROWS=max(tile.rows, triton.next_power_of_2(group)),
            KEYS=max(16, tile.keys // shrink**2),
            DIM=block_dim,
            num_warps=tile.warps,
            num_stages=stages,
            **chained(q),
        )  # fmt: skip
    if work.size.parts:
        merge(out, partials, log_sums, work.part_starts)
    return out


@triton.jit
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    bounds: tl.tensor, items: tl.tensor, part_starts: tl.tensor, positions: tl.tensor, skips: tl.tensor,
    pages: tl.tensor, pages_stride: int, scale: tl.float32, sinks: tl.tensor, gates: tl.tensor, bias: tl.tensor,
    bias_positions: tl.tensor, REACH: tl.constexpr,
    LANE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, EXTRA: tl.constexpr, EXTRA_DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax over one item: `peak` is each row's running maximum, and `mass` its running sum."""
    # The work list, the page tables and the positions are older than the kernel that this one waits for.
    release(CHAINED)
    index = tl.load(bounds + LANE) + tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    if index >= tl.load(bounds + LANE + 1):
        if tl.program_id(0) == 0:
            wait(CHAINED)
        return
    item = items + index * COLUMNS
    first = tl.load(item)
    tokens = tl.load(item + 1)
    slot = tl.load(item + 2)
    start = tl.load(item + 3)
    end = tl.load(item + 4)
    part = tl.load(item + 5)
    row = tl.arange(0, ROWS)
    element = tl.arange(0, DIM)
    token = first + tl.minimum(row // GROUP, tokens - 1)
    head = kv_head * GROUP + row % GROUP
    position = tl.load(positions + token)
    destination = (tl.load(part_starts + token) + part).to(tl.int64) * KV_HEADS * GROUP + head
    end = tl.minimum(end, tl.max(position) + 1)
    skipped = None
    earliest = tl.min(position)
    if skips is not None:
        skipped = tl.load(skips + token)
        earliest = earliest - 63
    clear = start  # every row sees every key before this one
    if WINDOW:
        start = tl.maximum(start, tl.maximum(earliest - WINDOW + 1, 0) // ALIGN * ALIGN)
        clear = start
    elif LANE == 0:
        clear += tl.maximum(tl.minimum(end, earliest + 1) - start, 0) // KEYS * KEYS
    pages += slot.to(tl.int64) * pages_stride
    if not EXTRA:
        keys += kv_head * PAGE * HEAD_DIM
        values += kv_head * PAGE * HEAD_DIM
    wait(CHAINED)

    own = token.to(tl.int64) * KV_HEADS * GROUP + head
    q += own[:, None] * (HEAD_DIM + EXTRA)
    query = tl.load(q + element[None, :], (element < HEAD_DIM)[None, :], 0.0)
    rest = None
    if EXTRA:
        beyond = tl.arange(0, EXTRA_DIM)[None, :]
        rest = tl.load(q + HEAD_DIM + beyond, beyond < EXTRA, 0.0)
    result = tl.zeros([ROWS, DIM], tl.float32)
    peak = tl.full([ROWS], NOTHING, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # of a token's items, exactly one starts at key 0
        takes = tl.load(item + 3) == 0
        peak = tl.where(takes, tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        mass = tl.where(takes, 1.0, mass)
    biases = None
    bias_position = None
    if REACH:
        biases = bias + head * (2 * REACH + 1) + REACH
        bias_position = tl.load(bias_positions + token)
    if LANE == 0 and not WINDOW:
        result, peak, mass = _scan(
            result, peak, mass, query, rest, keys, values, pages, position, None, start, clear, scale,
            biases, bias_position, REACH, False,
            WINDOW, CAP, 1 if EXTRA else KV_HEADS, HEAD_DIM, EXTRA, EXTRA_DIM, PAGE, KEYS, DIM,
        )  # fmt: skip
    result, peak, mass = _scan(
        result, peak, mass, query, rest, keys, values, pages, position, skipped, clear, end, scale,
        biases, bias_position, REACH, True,
        WINDOW, CAP, 1 if EXTRA else KV_HEADS, HEAD_DIM, EXTRA, EXTRA_DIM, PAGE, KEYS, DIM,
    )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    result *= (1 / mass)[:, None]
    real = row // GROUP < tokens
    inside = real[:, None] & (element < HEAD_DIM)[None, :]
    if gates is not None:  # a gate on each partial result comes to the same as on their merge
        result *= tl.load(gates + own[:, None] * HEAD_DIM + element[None, :], inside, 0.0).to(tl.float32)
    result = result.to(out.dtype.element_ty)
    if part < 0:
        tl.store(out + own[:, None] * HEAD_DIM + element[None, :], result, inside)
    else:
        tl.store(partials + destination[:, None] * HEAD_DIM + element[None, :], result, inside)
        tl.store(log_sums + destination, peak + tl.log2(mass), real)


@triton.jit
def _scan(
    result: tl.tensor, peak: tl.tensor, mass: tl.tensor, query: tl.tensor, rest: tl.tensor, keys: tl.tensor,
    values: tl.tensor, pages: tl.tensor, position: tl.tensor, skipped: tl.tensor, start: tl.tensor, end: tl.tensor,
    scale: tl.tensor, biases: tl.tensor, bias_position: tl.tensor, REACH: tl.constexpr,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, EXTRA: tl.constexpr, EXTRA_DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":  # fmt: skip
    """Folds keys start:end into a running softmax, in base 2. A latent key is its value and EXTRA elements more."""
    WIDTH: tl.constexpr = HEAD_DIM + EXTRA
    element = tl.arange(0, DIM)[None, :]
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        if PAGE >= KEYS and ALIGN >= KEYS:
            base = tl.load(pages + first // PAGE).to(tl.int64) * KV_HEADS * PAGE + first % PAGE
            base = base * WIDTH
            within = tl.arange(0, KEYS)[:, None] * WIDTH
            at = base + (within + element)
            row = base + within
        else:
            page = tl.load(pages + (tl.minimum(key, end - 1) if MASKED else key) // PAGE).to(tl.int64)
            row = (page * KV_HEADS * PAGE + key % PAGE)[:, None] * WIDTH
            at = row + element
        if EXTRA:
            k = tl.load(keys + at, (key < end)[:, None] & (element < HEAD_DIM), 0.0)
            v = k
        elif MASKED or HEAD_DIM < DIM:  # what lies past the end may be another request's NaN
            inside = (key < end)[:, None] & (element < HEAD_DIM)
            k = tl.load(keys + at, inside, 0.0)
            v = tl.load(values + at, inside, 0.0)
        else:
            k = tl.load(keys + at)
            v = tl.load(values + at)
        k = k.to(query.dtype)  # the cache may be FP8
        v = v.to(query.dtype)
        scores = tl.dot(query, k.T, input_precision="ieee")
        if EXTRA:
            beyond = tl.arange(0, EXTRA_DIM)[None, :]
            tail = tl.load(keys + row + HEAD_DIM + beyond, (key < end)[:, None] & (beyond < EXTRA), 0.0)
            scores = tl.dot(rest, tail.to(rest.dtype).T, scores, input_precision="ieee")
        if REACH:
            ahead = tl.minimum(tl.maximum(key[None, :] - bias_position[:, None], -REACH), REACH)
            scores += tl.load(biases[:, None] + ahead).to(tl.float32) * (LOG2_E / scale)
        if CAP > 0:  # tanh(z) is 2 sigmoid(2z) - 1
            unscaled_cap = CAP * LOG2_E / scale
            scores = (2 * tl.sigmoid(scores * (2 / unscaled_cap)) - 1) * unscaled_cap
        if MASKED:
            visible = key[None, :] <= tl.minimum(position, end - 1)[:, None]
            age = position[:, None] - key[None, :]
            if skipped is not None:
                visible &= (age > 63) | (((skipped[:, None] >> (age & 63)) & 1) == 0)
                age -= count_bits(skipped)[:, None]
            if WINDOW:
                visible &= age < WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        fade = tl.exp2(peak - higher)
        result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
        peak = higher
        mass = mass * fade + tl.sum(weights, 1)
    return result, peak, mass
