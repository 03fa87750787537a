"""Operations on one token at a time. Memory bounds them on large steps, and launch latency on small ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.fusion import Activation, Rope
from banyan_kernel.triton.launch import chained, follow, release, wait


@triton.jit
def sum_parts(first: tl.tensor, inside: tl.tensor, stride: int, PARTS: tl.constexpr) -> tl.tensor:
    parts = tl.load(first, inside, 0.0).to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        first += stride
        parts += tl.load(first, inside, 0.0).to(tl.float32)
    return parts


def parts_of(parts: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Partial sums [parts, ...] as a kernel's three arguments: the tensor, the stride between parts and their count."""
    if parts is None:
        return None, 0, 0
    stride = parts.stride(0) if len(parts) > 1 else 0
    return parts, stride, len(parts)


def rms_norm(total: Tensor, pending: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    """For contiguous [tokens, hidden]. A block takes one token."""
    out = torch.empty_like(total)
    tokens, hidden = total.shape
    block = triton.next_power_of_2(hidden)
    warps = min(16, max(1, block // 256))
    _rms_norm[(tokens,)](
        total, *parts_of(pending), weight, bias, out, eps, hidden, block, num_warps=warps, **chained(out)
    )
    return out


@triton.jit
def _rms_norm(
    total: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, eps: tl.float32, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    column = tl.arange(0, BLOCK)
    gain = tl.load(weight + column, column < HIDDEN).to(tl.float32)
    wait(CHAINED)
    x, _ = add_and_norm(total, pending, stride, PARTS, gain, bias, eps, HIDDEN, BLOCK)
    tl.store(out + tl.program_id(0).to(tl.int64) * HIDDEN + column, x, column < HIDDEN)


@triton.jit
def add_and_norm(
    total: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, gain: tl.tensor, bias: tl.tensor,
    eps: tl.float32, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":  # fmt: skip
    """The norm of this block's token, and the factor that made it."""
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    dtype = total.dtype.element_ty
    x = tl.load(total + at, inside, 0.0).to(tl.float32)
    if PARTS:
        x = (x + sum_parts(pending + at, inside, stride, PARTS)).to(dtype).to(tl.float32)
        tl.store(total + at, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / HIDDEN, 0.0)
    factor = tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)
    if bias is None:
        x = (x * factor).to(dtype).to(tl.float32) * gain
    else:
        x = x * factor * gain + tl.load(bias + column, inside, 0.0).to(tl.float32)
    return x, factor


def take_rows(total: Tensor, pending: Tensor | None, rows: Tensor | None, out: Tensor) -> None:
    hidden = total.shape[1]
    block = 1024
    grid = len(out), triton.cdiv(hidden, block)
    _take_rows[grid](total, *parts_of(pending), rows, out, hidden, block, **chained(out))


@triton.jit
def _take_rows(
    total: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, rows: tl.tensor, out: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HIDDEN
    token = row if rows is None else tl.load(rows + row).to(tl.int64)
    at = token * HIDDEN + column
    x = tl.load(total + at, inside, 0.0).to(tl.float32)
    if PARTS:
        x += sum_parts(pending + at, inside, stride, PARTS)
    tl.store(out + row * HIDDEN + column, x, inside)


def gated_activation(projected: Tensor, activation: Activation) -> Tensor:
    """For contiguous [tokens, 2 * width]."""
    tokens = projected.shape[0]
    width = projected.shape[1] // 2
    block = 1024
    out = projected.new_empty(tokens, width)
    _gate[(tokens * triton.cdiv(width, block),)](projected, out, width, activation, block, **chained(out))
    return out


@triton.jit
def _gate(
    projected: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    source = projected + token * 2 * WIDTH + column
    inside = column < WIDTH
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activate(gate, up, ACTIVATION), inside)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # (1 + tanh(z)) / 2 is sigmoid(2z).
    opening = tl.sigmoid(gate if ACTIVATION == "silu" else 1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    return gate * opening * up


def rope_and_store(parts: Tensor, rope: Rope) -> Tensor:
    """For contiguous [parts, tokens, q | k | v]. A block takes a bundle, which is kv_heads heads of a token."""
    _, kv_heads, page_size, head_dim = rope.keys.shape
    _, tokens, width = parts.shape
    planes = 2 if rope.gated else 1
    kv_projections = len(rope.projections) - 1
    heads = (width // head_dim - kv_projections * kv_heads) // planes
    bundles = heads // kv_heads + (2 if kv_projections else 0)
    out = parts.new_empty(planes, tokens, heads, head_dim)
    block_heads = triton.next_power_of_2(kv_heads)
    block_half = triton.next_power_of_2(head_dim // 2)
    _rope[(tokens * bundles,)](
        *parts_of(parts), out[0], out[1] if rope.gated else None, rope.keys, rope.values, rope.cos_sin, rope.positions,
        rope.kv_addresses, rope.q_norm, rope.k_norm, rope.eps, rope.kv_scales,
        BUNDLES=bundles,
        Q_BUNDLES=heads // kv_heads,
        KV_PROJECTIONS=kv_projections,
        V_NORM=rope.v_norm,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        ROTARY=rope.cos_sin.shape[1],
        PAGE=page_size,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=block_half,
        num_warps=min(8, max(1, block_heads * block_half // 256)),
        **chained(out),
    )  # fmt: skip
    return out if rope.gated else out[0]


@triton.jit
def _rope(
    parts: tl.tensor, part_stride: int, PARTS: tl.constexpr, q: tl.tensor, gates: tl.tensor, keys: tl.tensor,
    values: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor, kv_addresses: tl.tensor, q_norm: tl.tensor,
    k_norm: tl.tensor, eps: tl.float32, kv_scales: tl.tensor,
    BUNDLES: tl.constexpr, Q_BUNDLES: tl.constexpr, KV_PROJECTIONS: tl.constexpr, V_NORM: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    HALF: tl.constexpr = HEAD_DIM // 2
    token = (tl.program_id(0) // BUNDLES).to(tl.int64)
    bundle = tl.program_id(0) % BUNDLES
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    element = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < KV_HEADS) & (element < HALF)
    dtype = q.dtype.element_ty
    lower = element
    upper = element + HALF
    turns = element < ROTARY // 2
    if ROTARY < HEAD_DIM:  # the other elements pair up too, and turn by no angle
        lower = tl.where(turns, element, element + ROTARY // 2)
        upper = tl.where(turns, element + ROTARY // 2, upper)
    # Positions and addresses are older than the matmul that this kernel waits for.
    angle = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY + element
    cos = tl.load(angle, turns, 1.0)
    sin = tl.load(angle + ROTARY // 2, turns, 0.0)
    address = tl.load(kv_addresses + token).to(tl.int64)
    if q_norm is not None:
        norm = q_norm
        if k_norm is not None:
            norm = q_norm if bundle < Q_BUNDLES else k_norm
        low_scale = tl.load(norm + lower, element < HALF, 0.0).to(tl.float32)
        high_scale = tl.load(norm + upper, element < HALF, 0.0).to(tl.float32)
    wait(CHAINED)

    HEADS: tl.constexpr = Q_BUNDLES * KV_HEADS
    own_head = bundle * KV_HEADS + head
    INPUT_BUNDLES: tl.constexpr = Q_BUNDLES + KV_PROJECTIONS
    input_bundle = bundle
    if KV_PROJECTIONS == 1:  # the values are read from the keys' columns
        input_bundle = tl.minimum(bundle, Q_BUNDLES)
    source = parts + ((token * INPUT_BUNDLES + input_bundle) * KV_HEADS + head) * HEAD_DIM
    if gates is not None:  # the gates of earlier tokens and of earlier heads lie before it
        source += (token * HEADS + tl.minimum(own_head, HEADS)) * HEAD_DIM
    low = sum_parts(source + lower, inside, part_stride, PARTS)
    high = sum_parts(source + upper, inside, part_stride, PARTS)
    if gates is not None:
        has_gate = inside & (own_head < HEADS)
        low_gate = sum_parts(source + HEAD_DIM + element, has_gate, part_stride, PARTS)
        high_gate = sum_parts(source + HEAD_DIM + HALF + element, has_gate, part_stride, PARTS)
        gate = gates + (token * HEADS + own_head) * HEAD_DIM + element
        tl.store(gate, tl.sigmoid(low_gate), has_gate)
        tl.store(gate + HALF, tl.sigmoid(high_gate), has_gate)
    if bundle <= Q_BUNDLES:
        if q_norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
            low = (low * scale).to(dtype).to(tl.float32) * low_scale
            high = (high * scale).to(dtype).to(tl.float32) * high_scale
        low, high = low * cos - high * sin, high * cos + low * sin
    elif V_NORM:
        v_scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        low = low * v_scale
        high = high * v_scale
    if kv_scales is not None:
        divisor = tl.load(kv_scales + bundle // (Q_BUNDLES + 1))
        factor = tl.where(bundle < Q_BUNDLES, divisor, 1 / divisor)
        low = low * factor
        high = high * factor
    if bundle < Q_BUNDLES:
        query = q + (token * HEADS + own_head) * HEAD_DIM
        tl.store(query + lower, low, inside)
        tl.store(query + upper, high, inside)
    else:  # a conversion to FP8 saturates
        cache = keys if bundle == Q_BUNDLES else values
        cell = cache + ((address // PAGE * KV_HEADS + head) * PAGE + address % PAGE) * HEAD_DIM
        tl.store(cell + lower, low, inside)
        tl.store(cell + upper, high, inside)
