"""Mamba-2, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.mamba2 import Mamba2Inputs, Mamba2Weights
from banyan_kernel.reference.causal_conv import causal_conv
from banyan_kernel.reference.state_rows import each_row
from banyan_kernel.state_rows import StateRows
from banyan_kernel.states import PagedState


def selective_scan(
    projected: Tensor, weights: Mamba2Weights, conv_state: PagedState, ssm_state: PagedState, rows: StateRows
) -> Tensor:
    heads, state_size, head_dim = ssm_state.shape
    inputs = Mamba2Inputs.split(projected, ssm_state.shape)
    groups = inputs.B.shape[1]
    xBC = torch.cat([inputs.x.flatten(1), inputs.B.flatten(1), inputs.C.flatten(1)], 1)
    dt = F.softplus(inputs.dt.flatten(1).float() + weights.dt_bias)[:, :, None, None]
    decay = (-weights.A_log.exp()[:, None, None] * dt).exp()

    out = dt.new_zeros(len(projected), heads, head_dim)
    for row in each_row(rows):
        mixed = causal_conv(xBC[row.tokens], weights.conv_weight, weights.conv_bias, conv_state, row)
        x, B, C = mixed.to(xBC.dtype).float().split([heads * head_dim, groups * state_size, groups * state_size], 1)
        x = x.unflatten(1, (heads, 1, head_dim))
        B = B.unflatten(1, (groups, state_size, 1)).repeat_interleave(heads // groups, 1)
        C = C.unflatten(1, (groups, 1, state_size)).repeat_interleave(heads // groups, 1)

        state = ssm_state.read(row.source).float() if row.source else dt.new_zeros(ssm_state.shape)
        for at, token in enumerate(range(row.tokens.start, row.tokens.stop)):
            state *= decay[token]
            state.baddbmm_(B[at], dt[token] * x[at])
            out[token] = (C[at] @ state + weights.D[:, None, None] * x[at])[:, 0]
            for end, target in row.saves:
                if end == at + 1:
                    ssm_state.write(target, state)

    gated = out.view(inputs.z.shape) * F.silu(inputs.z.float())
    normed = F.rms_norm(gated, gated.shape[2:], eps=weights.norm_eps)
    return (normed.flatten(1) * weights.norm_weight).to(projected.dtype)
