"""Operations on one token at a time."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.fusion import Activation, Rope
from banyan_kernel.weights import narrowed


def rms_norm(total: Tensor, pending: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    """Adds the parts of `pending` into `total`, and returns the sum's norm. With a bias, it centres the sum first."""
    if pending is not None:
        total += pending.sum(0, dtype=torch.float32)
    if bias is not None:
        return F.layer_norm(total, weight.shape, weight, bias, eps)
    x = total.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).to(total.dtype) * weight


def add_normed(total: Tensor | None, parts: Tensor, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    """scale * (total + the RMS norm of the parts' sum), in place if there is a `total`."""
    x = rms_norm(parts.sum(0, dtype=torch.float32), None, weight.float(), eps)
    if total is not None:
        x += total
    if scale is not None:
        x *= scale
    return x.to(parts.dtype) if total is None else total.copy_(x)


def take_rows(total: Tensor, pending: Tensor | None, rows: Tensor | None, out: Tensor) -> None:
    taken = slice(None) if rows is None else rows
    out[:] = total[taken] if pending is None else total[taken] + pending[:, taken].sum(0, dtype=torch.float32)


def gated_activation(projected: Tensor, activation: Activation) -> Tensor:
    gate, up = projected.float().chunk(2, -1)
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(projected.dtype)


def rope_and_store(parts: Tensor, rope: Rope) -> Tensor:
    projected = parts.sum(0)
    _, kv_heads, page_size, head_dim = rope.keys.shape
    heads = projected.unflatten(1, (-1, head_dim))
    if rope.gated:
        pairs, kv = heads.tensor_split([-2 * kv_heads], 1)
        ungated = torch.cat([pairs[:, 0::2], kv], 1).flatten(1)
        return torch.stack([rope_and_store(ungated[None], replace(rope, gated=False)), pairs[:, 1::2].sigmoid()])
    num_q = heads.shape[1] - (len(rope.projections) - 1) * kv_heads
    q = _norm_and_rotate(heads[:, :num_q], rope.q_norm, rope)
    if rope.kv_scales is not None:
        q = q * rope.kv_scales[0]
    if rope.projections == "q":
        return q.to(projected.dtype).contiguous()

    k = _norm_and_rotate(heads[:, num_q : num_q + kv_heads], rope.k_norm, rope)
    v = heads[:, -kv_heads:]
    if rope.v_norm:
        v = rms_norm(v, None, v.new_ones(head_dim), rope.eps)
    if rope.kv_scales is not None:
        k = k / rope.kv_scales[0]
        v = v.float() / rope.kv_scales[1]
    page = rope.kv_addresses // page_size
    offset = rope.kv_addresses % page_size
    rope.keys[page, :, offset] = narrowed(k, rope.keys.dtype)
    rope.values[page, :, offset] = narrowed(v, rope.keys.dtype)
    return q.to(projected.dtype).contiguous()


def _norm_and_rotate(heads: Tensor, weight: Tensor | None, rope: Rope) -> Tensor:
    if weight is not None:
        heads = rms_norm(heads, None, weight, rope.eps)
    cos, sin = rope.cos_sin[rope.positions, None].chunk(2, -1)
    low, high, rest = heads.float().tensor_split([cos.shape[2], 2 * cos.shape[2]], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
