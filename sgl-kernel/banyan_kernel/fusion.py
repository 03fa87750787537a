"""What may come before and after a matrix product. `linear` folds these in, or runs them as kernels of their own."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]


@dataclass
class Residual:
    """The residual stream, `total` plus every part of `pending`. As an epilogue: add the product to it.

    A product that cannot add in place waits in `pending`, and the next norm adds it on its way.
    """

    total: Tensor  # [tokens, hidden]
    pending: Tensor | None = None  # [parts, tokens, hidden]

    def value(self) -> Tensor:
        return self.total if self.pending is None else self.total + self.pending.sum(0)


@dataclass(frozen=True)
class Normed:
    """A prologue: the RMS norm of the residual stream. With a bias, it is the layer norm."""

    stream: Residual
    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Gated:
    """A prologue: what a Gate makes of an earlier product."""

    product: Tensor
    activation: Activation


Input = Tensor | Normed | Gated


def rows_of(x: Input) -> Tensor:
    """What the prologue reads."""
    return x.stream.total if isinstance(x, Normed) else x.product if isinstance(x, Gated) else x


@dataclass(frozen=True)
class Gate:
    """An epilogue for a product laid out as [gate | up]: activation(gate) * up."""

    activation: Activation = "silu"


@dataclass(frozen=True)
class Rope:
    """An epilogue for a product laid out as [q | k | v]: norm and rotate q and k, store k and v, return q.

    A head's first `rotary` elements turn, element i with element i + rotary / 2.
    """

    cos_sin: Tensor  # [positions, rotary] float32: the cosines, then the sines
    positions: Tensor  # [tokens] int32
    kv_addresses: Tensor  # [tokens] int32: page * page_size + offset
    keys: Tensor  # [pages, kv_heads, page_size, head_dim]
    values: Tensor
    q_norm: Tensor | None = None  # [head_dim]; given together with k_norm
    k_norm: Tensor | None = None
    eps: float = 0.0
    kv_scales: Tensor | None = None  # [2] float32: k and v are stored divided by these, and q is multiplied by k's

    @property
    def pairwise(self) -> bool:
        """Whether an element's result depends only on it and on the element half a head away, and is not FP8."""
        return self.q_norm is None and self.keys.itemsize > 1 and self.cos_sin.shape[1] == self.keys.shape[3]


Epilogue = Residual | Gate | Rope | None


class Amend(Protocol):
    def __call__(self, x: Tensor, product: Tensor, beside: bool = False) -> None:
        """Given a product's input [tokens, inputs], adds to the product [tokens, outputs], before the epilogue.

        `beside` says that the next kernel starts once x is ready, and finds room beside the product's own.
        """
