"""Mamba-2 on the recurrent kernels, to which C, B and x are q, k and v. Its norm spans a group, and follows them."""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.mamba2 import Mamba2Inputs, Mamba2Weights
from banyan_kernel.state_rows import StateRows
from banyan_kernel.states import PagedState
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.recurrent.layer import new_layer, silu, sizes_of
from banyan_kernel.triton.recurrent.run import run_long_rows, run_short_rows


def selective_scan(
    projected: Tensor, weights: Mamba2Weights, conv_state: PagedState, ssm_state: PagedState, rows: StateRows
) -> Tensor:
    z, x, B, C, dt = Mamba2Inputs.split(projected, ssm_state.shape)
    tokens, groups, width = z.shape
    out = z.new_empty(tokens, groups * width)
    layer = new_layer(q=C, k=B, v=x, z=z, b=dt, a=dt, weights=weights, out=out)
    layer = layer._replace(conv_bias=weights.conv_bias, D=weights.D)
    sizes = sizes_of(conv_state, ssm_state, delta_rule=False)
    run_short_rows(layer, sizes, rows, conv_state, ssm_state)
    run_long_rows(layer, sizes, rows, conv_state, ssm_state)

    tile = triton.next_power_of_2(width)
    _gate_and_norm[(tokens, groups)](
        out, z, z.stride(0), weights.norm_weight, weights.norm_eps, width, tile, **chained(z)
    )
    return out


@triton.jit
def _gate_and_norm(
    out: tl.tensor, z: tl.tensor, z_stride: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, TILE) < WIDTH
    channel = tl.program_id(1) * WIDTH + tl.arange(0, TILE)
    out += token * tl.num_programs(1) * WIDTH + channel
    gate = tl.load(z + token * z_stride + channel, inside, 0.0).to(tl.float32)
    gated = tl.load(out, inside, 0.0).to(tl.float32) * silu(gate)
    normed = gated * tl.rsqrt(tl.sum(gated * gated) / WIDTH + eps)
    tl.store(out, normed * tl.load(weight + channel, inside, 0.0), inside)
