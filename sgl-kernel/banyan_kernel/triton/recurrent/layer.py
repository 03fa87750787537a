"""One layer as the kernels' argument, and the reads and formulas that short and long rows share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import gated_delta_net
from banyan_kernel.gated_delta_net import DeltaNetWeights
from banyan_kernel.mamba2 import Mamba2Weights
from banyan_kernel.state_rows import MAX_KEY_HEADS
from banyan_kernel.states import PagedState

L2_NORM_EPS = tl.constexpr(gated_delta_net.L2_NORM_EPS)
Q, K, V = map(tl.constexpr, range(3))  # the kinds of head
SMALLEST_TILE = 16  # that tl.dot takes


class LayerSizes(NamedTuple):
    delta_rule: tl.constexpr  # Gated DeltaNet, or else Mamba-2
    key_heads: tl.constexpr
    heads: tl.constexpr  # of values
    group: tl.constexpr  # value heads for each key head
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    key_tile: tl.constexpr  # a power of two that holds key_dim
    value_tile: tl.constexpr
    head_tile: tl.constexpr  # the larger of the two
    kept: tl.constexpr  # inputs in the conv state
    taps_tile: tl.constexpr  # a power of two that holds those and the token itself
    channels: tl.constexpr  # of the convolution
    q_channel: tl.constexpr  # where q begins among those
    k_channel: tl.constexpr
    v_channel: tl.constexpr


def sizes_of(conv_state: PagedState, ssm_state: PagedState, delta_rule: bool) -> LayerSizes:
    kept, channels = conv_state.shape
    heads, key_dim, value_dim = ssm_state.shape
    value_width = heads * value_dim
    key_width = (channels - value_width) // 2
    key_heads = key_width // key_dim
    if key_heads > MAX_KEY_HEADS:
        raise ValueError(f"A recurrent layer has {key_heads} key heads on a device, and the limit is {MAX_KEY_HEADS}.")
    if delta_rule:
        q_channel = 0
        k_channel = key_width
        v_channel = 2 * key_width
    else:
        v_channel = 0
        k_channel = value_width
        q_channel = value_width + key_width
    key_tile = max(SMALLEST_TILE, triton.next_power_of_2(key_dim))
    value_tile = max(SMALLEST_TILE, triton.next_power_of_2(value_dim))
    return LayerSizes(
        delta_rule=delta_rule,
        key_heads=key_heads,
        heads=heads,
        group=heads // key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        key_tile=key_tile,
        value_tile=value_tile,
        head_tile=max(key_tile, value_tile),
        kept=kept,
        taps_tile=triton.next_power_of_2(kept + 1),
        channels=channels,
        q_channel=q_channel,
        k_channel=k_channel,
        v_channel=v_channel,
    )


def constants(sizes: LayerSizes) -> LayerSizes:
    return LayerSizes._make(map(tl.constexpr, sizes))


class Layer(NamedTuple):
    """A call's tensors. The tuple is flat, since Triton 3.6 loses the constexprs of a nested one."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    z: tl.tensor
    b: tl.tensor
    a: tl.tensor
    qkv_token_stride: tl.tensor
    z_token_stride: tl.tensor
    gate_token_stride: tl.tensor
    qk_head_stride: tl.constexpr  # from one key head to the next, as are the next three
    v_head_stride: tl.constexpr
    z_head_stride: tl.constexpr
    gate_head_stride: tl.constexpr
    gate_member_stride: tl.constexpr  # within a group
    conv_weight: tl.tensor
    A_log: tl.tensor
    dt_bias: tl.tensor
    norm_weight: tl.tensor
    norm_eps: tl.tensor
    out: tl.tensor  # [tokens, heads, value_dim]
    conv_bias: tl.tensor = None
    D: tl.tensor = None  # how much of v each head of Mamba-2 passes straight on


def new_layer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaNetWeights | Mamba2Weights,
    out: Tensor,
) -> Layer:
    """From views [tokens, key heads, a key head's share]."""
    return Layer(
        q=q,
        k=k,
        v=v,
        z=z,
        b=b,
        a=a,
        qkv_token_stride=q.stride(0),
        z_token_stride=z.stride(0),
        gate_token_stride=b.stride(0),
        qk_head_stride=tl.constexpr(q.stride(1)),
        v_head_stride=tl.constexpr(v.stride(1)),
        z_head_stride=tl.constexpr(z.stride(1)),
        gate_head_stride=tl.constexpr(b.stride(1)),
        gate_member_stride=tl.constexpr(b.stride(2)),
        conv_weight=weights.conv_weight,
        A_log=weights.A_log,
        dt_bias=weights.dt_bias,
        norm_weight=weights.norm_weight,
        norm_eps=weights.norm_eps,
        out=out,
    )


@triton.jit
def v_start(layer: Layer, head: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    return layer.v + head // sizes.group * layer.v_head_stride + head % sizes.group * sizes.value_dim


@triton.jit
def z_start(layer: Layer, head: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    return layer.z + head // sizes.group * layer.z_head_stride + head % sizes.group * sizes.value_dim


@triton.jit
def gate_index(layer: Layer, head: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    return head // sizes.group * layer.gate_head_stride + head % sizes.group * layer.gate_member_stride


@triton.jit
def beta_and_g(
    b: tl.tensor, a: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, tl.tensor]":
    """How strongly a token writes, and the logarithm of what it leaves of the state."""
    dt = a.to(tl.float32) + dt_bias
    softplus = tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt)))
    beta = tl.sigmoid(b.to(tl.float32)) if sizes.delta_rule else softplus
    return beta, -tl.exp(A_log) * softplus


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit
def unit_length(heads: tl.tensor, kind: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    """Of heads [n, head_tile], scales those of k to length 1 and those of q to key_dim ** -0.5."""
    squares = tl.sum(heads * heads, 1, keep_dims=True) + L2_NORM_EPS
    scale = tl.rsqrt(tl.where(kind == Q, squares * sizes.key_dim, squares))
    return heads * tl.where(kind == V, 1.0, scale)


@triton.jit
def qkv_channels(head: tl.tensor, sizes: LayerSizes) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """A value head's channels, as a tile with a line each for q, k and v, and an unused one.

    Also returns which cells of the tile hold a channel, and which of those the head shares with its group.
    """
    line = tl.arange(0, 4)[:, None]
    element = tl.arange(0, sizes.head_tile)[None, :]
    key_channel = tl.where(line == Q, sizes.q_channel, sizes.k_channel) + head // sizes.group * sizes.key_dim
    first_channel = tl.where(line < V, key_channel, head * sizes.value_dim + sizes.v_channel)
    shared = (line < V) & (element < sizes.key_dim)
    own = (line == V) & (element < sizes.value_dim)
    return first_channel + element, shared | own, shared


@triton.jit
def qkv_pointers(layer: Layer, token: tl.tensor, head: tl.tensor, sizes: LayerSizes) -> tl.tensor:
    """One token's inputs to the channels of `qkv_channels`."""
    line = tl.arange(0, 4)[:, None]
    key_head = head // sizes.group * layer.qk_head_stride
    start = tl.where(
        line == Q, layer.q + key_head, tl.where(line == K, layer.k + key_head, v_start(layer, head, sizes))
    )
    return start + token * layer.qkv_token_stride + tl.arange(0, sizes.head_tile)[None, :]


@triton.jit
def shorten(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first SIZE elements of a vector whose others are zero."""
    if x.shape[0] > SIZE:
        x = tl.sum(tl.reshape(x, [x.shape[0] // SIZE, SIZE]), 0)
    return x
