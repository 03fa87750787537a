"""Gated DeltaNet, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.gated_delta_net import (
    L2_NORM_EPS,
    MAX_PENDING,
    PENDING_HEADER,
    DeltaNetInputs,
    DeltaNetState,
    DeltaNetWeights,
    KeptInputs,
)
from banyan_kernel.reference.causal_conv import causal_conv
from banyan_kernel.reference.state_rows import each_row
from banyan_kernel.state_rows import StateRows


def gated_delta_rule(
    inputs: DeltaNetInputs,
    weights: DeltaNetWeights,
    state: DeltaNetState,
    rows: StateRows,
    kept: KeptInputs | None = None,
) -> Tensor:
    if kept:
        kept.copy_from(inputs)
    heads, key_dim, value_dim = state.ssm.shape
    key_heads = inputs.q.shape[1]
    qkv = torch.cat([inputs.q.flatten(1), inputs.k.flatten(1), inputs.v.flatten(1)], 1)
    b, a = inputs.b_and_a()
    beta = b.flatten(1).float().sigmoid()
    g = -weights.A_log.exp() * F.softplus(a.flatten(1).float() + weights.dt_bias)

    out = g.new_zeros(len(qkv), heads, value_dim)
    for row in each_row(rows):
        mixed = causal_conv(qkv[row.tokens], weights.conv_weight, None, state.conv, row)
        q, k, v = mixed.split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], 1)
        q = _l2_norm(q.unflatten(1, (key_heads, 1, key_dim))) * key_dim**-0.5
        k = _l2_norm(k.unflatten(1, (key_heads, 1, key_dim)))
        v = v.unflatten(1, (heads, 1, value_dim))
        q, k, v = (part.to(qkv.dtype).float() for part in (q, k, v))
        q, k = (part.repeat_interleave(heads // key_heads, 1) for part in (q, k))

        matrices = read_matrices(state, row.source) if row.source else g.new_zeros(state.ssm.shape)
        for at, token in enumerate(range(row.tokens.start, row.tokens.stop)):
            matrices *= g[token, :, None, None].exp()
            correction = beta[token, :, None, None] * (v[at] - k[at] @ matrices)
            matrices.baddbmm_(k[at].mT, correction)
            out[token] = (q[at] @ matrices)[:, 0]
            for end, target in row.saves:
                if end == at + 1:
                    state.ssm.write(target, matrices)
                    state.pending.write(target, g.new_zeros(state.pending.shape))

    normed = F.rms_norm(out, [value_dim], weights.norm_weight.float(), weights.norm_eps)
    return (normed.flatten(1) * F.silu(inputs.z.flatten(1).float())).to(qkv.dtype)


def read_matrices(state: DeltaNetState, state_id: int) -> Tensor:
    """Every head's matrix in float32, with its pending updates applied."""
    matrices = state.ssm.read(state_id).float()
    pending = state.pending.read(state_id)
    lengths = pending[:, 0]
    updates = pending[:, PENDING_HEADER:].unflatten(1, (MAX_PENDING, -1))
    for index in range(int(lengths.max())):
        k, written = updates[:, index].split(state.ssm.shape[1:], 1)
        updated = matrices * pending[:, 1 + index, None, None] + k[:, :, None] * written[:, None, :]
        matrices = torch.where(lengths[:, None, None] > index, updated, matrices)
    return matrices


def _l2_norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
