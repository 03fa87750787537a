"""The gated delta rule, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.recurrence import LEGS, Delta, StateRows
from banyan_kernel.states import PagedState


def delta_rule(
    x: Tensor, controls: Tensor, delta: Delta, conv_state: PagedState, ssm_state: PagedState, rows: StateRows
) -> Tensor:
    kept, channels = conv_state.shape
    heads, key_dim, value_dim = ssm_state.shape
    strengths, rates = controls.float().chunk(2, 1)
    strengths, fades = strengths.sigmoid(), (-delta.log_rates.exp() * F.softplus(rates + delta.rate_bias)).exp()
    out = x.new_zeros(len(x), heads, value_dim)
    for first, source, *legs in rows.routes.tolist():
        ends, pages = legs[:LEGS], legs[LEGS:]
        if not ends[-1]:
            continue
        before = conv_state.read(source) if source else x.new_zeros(conv_state.shape)
        inputs = torch.cat([before, x[first : first + ends[-1], :channels]])
        mixed = F.silu((inputs.float().unfold(0, kept + 1, 1) * delta.taps[:, 0]).sum(2)).to(x.dtype).float()
        qk, v = mixed.tensor_split([channels - heads * value_dim], 1)
        qk, v = qk.unflatten(1, (2, -1, key_dim)), v.unflatten(1, (heads, 1, value_dim))
        qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(heads // qk.shape[2], 2)[:, :, :, None].unbind(1)
        state = ssm_state.read(source).float() if source else fades.new_zeros(ssm_state.shape)
        for at, token in enumerate(range(first, first + ends[-1])):
            state *= fades[token, :, None, None]
            state.baddbmm_(k[at].mT, strengths[token, :, None, None] * (v[at] - k[at] @ state))
            out[token] = (q[at] @ state)[:, 0] * key_dim**-0.5
            for end, page in zip(ends, pages):
                if page and end == at + 1:
                    ssm_state.write(page, state)
                    conv_state.write(page, inputs[end : end + kept])
    read = out.float()
    normed = read * (read.square().mean(2, keepdim=True) + delta.eps).rsqrt() * delta.norm
    return (normed.flatten(1) * F.silu(x[:, channels:].float())).to(x.dtype)
