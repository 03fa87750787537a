"""The operands of a Gated DeltaNet layer. Each key head serves a group of adjacent value heads."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from banyan_kernel.fusion import Normed
from banyan_kernel.states import PagedState

L2_NORM_EPS = 1e-6
MAX_DEFERRED_TOKENS = 4
MAX_PENDING = 3
PENDING_HEADER = 1 + MAX_PENDING


class DeltaNetState(NamedTuple):
    """A head's matrix is its part of `ssm`, after each of its pending updates: matrix * decay + outer(k, written).

    An update is far smaller than the matrix. So a decoding step may append its own, and only a full list makes it write
    the matrix. A head's list is its length, MAX_PENDING decays, and as many of k | written.
    """

    conv: PagedState  # [conv_kernel - 1, q | k | v], in the inputs' dtype
    ssm: PagedState  # [value heads, key_dim, value_dim] in any float dtype, and rounded only when it is written
    pending: PagedState  # [value heads, pending_width] float32


def pending_width(key_dim: int, value_dim: int) -> int:
    return PENDING_HEADER + MAX_PENDING * (key_dim + value_dim)


class DeferredProjection(NamedTuple):
    """linear(x, weight), left to the operation. In a step of a few tokens, it is too small to be worth a launch."""

    x: Normed
    weight: Tensor


class DeltaNetInputs(NamedTuple):
    """Views of the input projections, so that any checkpoint's order of outputs is read in place."""

    q: Tensor  # [tokens, key heads, key_dim], contiguous along the last dimension, as are the next three
    k: Tensor  # with q's strides
    v: Tensor  # [tokens, key heads, group * value_dim], with q's stride between tokens
    z: Tensor  # the output's gate, shaped as v
    ba: Tensor | DeferredProjection  # [tokens, b | a], which give beta and g
    interleaved: bool = False  # `ba` is [tokens, key heads, b | a] instead

    def b_and_a(self) -> tuple[Tensor, ...]:
        """Two views [tokens, key heads, group]."""
        assert isinstance(self.ba, Tensor)
        key_heads = self.q.shape[1]
        if self.interleaved:
            return self.ba.unflatten(1, (key_heads, 2, -1)).unbind(2)
        return self.ba.unflatten(1, (2, key_heads, -1)).unbind(1)


@dataclass(frozen=True)
class DeltaNetWeights:
    conv_weight: Tensor  # [q | k | v, 1, conv_kernel], the last for the token itself
    A_log: Tensor  # [value heads] float32
    dt_bias: Tensor  # [value heads] float32
    norm_weight: Tensor  # [value_dim]
    norm_eps: float
