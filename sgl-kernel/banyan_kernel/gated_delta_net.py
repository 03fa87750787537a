"""The operands of a Gated DeltaNet layer. Each key head serves a group of adjacent value heads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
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
    # Whether these inputs were written before the step's StateRows were planned. The kernel then need not wait for the
    # layer before. Layers that overlap in this way each need their own `StateRows.arrivals`.
    are_ready: bool = False

    def b_and_a(self) -> tuple[Tensor, ...]:
        """Two views [tokens, key heads, group]."""
        assert isinstance(self.ba, Tensor)
        key_heads = self.q.shape[1]
        if self.interleaved:
            return self.ba.unflatten(1, (key_heads, 2, -1)).unbind(2)
        return self.ba.unflatten(1, (2, key_heads, -1)).unbind(1)


class KeptInputs(NamedTuple):
    """Where a step leaves the inputs of the rows that verify drafts, so that a commit can run the accepted ones again.

    Those rows write no final state, so their routes have no last target.
    """

    tokens: Tensor  # [kept] int32: ascending, and then zeros. Every token of those rows is among them.
    max_row_tokens: int  # of those rows
    qkv: Tensor  # [kept, q | k | v]
    ba: Tensor  # [kept, b | a]

    def as_inputs(self, key_heads: int, key_dim: int) -> DeltaNetInputs:
        """Good for advancing states, but not for outputs: v stands in for the output gate z, which is not kept."""
        keys = key_heads * key_dim
        parts = self.qkv.split([keys, keys, self.qkv.shape[1] - 2 * keys], 1)
        q, k, v = (part.unflatten(1, (key_heads, -1)) for part in parts)
        return DeltaNetInputs(q=q, k=k, v=v, z=v, ba=self.ba, are_ready=True)

    def copy_from(self, inputs: DeltaNetInputs) -> None:
        kept = self.as_inputs(*inputs.q.shape[1:])
        sources = inputs.q, inputs.k, inputs.v, *inputs.b_and_a()
        targets = kept.q, kept.k, kept.v, *kept.b_and_a()
        for source, target in zip(sources, targets):
            torch.index_select(source, 0, self.tokens, out=target)


@dataclass(frozen=True)
class DeltaNetWeights:
    conv_weight: Tensor  # [q | k | v, 1, conv_kernel], the last for the token itself
    A_log: Tensor  # [value heads] float32
    dt_bias: Tensor  # [value heads] float32
    norm_weight: Tensor  # [value_dim]
    norm_eps: float
