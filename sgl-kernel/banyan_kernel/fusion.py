"""What may come before and after a matmul. `linear` folds these in, or runs them as kernels of their own."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from banyan_kernel.weights import Rounded, Weight

Activation = Literal["silu", "gelu_tanh"]
Projections = Literal["qkv", "qk", "q"]


@dataclass
class Residual:
    """The residual stream, `total` plus every part of `pending`. As an epilogue, it takes a matmul's result.

    A result that cannot be added in place waits in `pending`, and the next norm adds it on its way.
    """

    total: Tensor  # [tokens, hidden]
    pending: Tensor | None = None  # [parts, tokens, hidden]

    def value(self) -> Tensor:
        return self.total if self.pending is None else self.total + self.pending.sum(0)

    def defer(self, parts: Tensor) -> None:
        """Leaves these parts for the next norm to add."""
        self.pending = parts if self.pending is None else torch.cat([self.pending, parts])


@dataclass
class Deferred:
    """A sum that no kernel has added up yet, such as a block's output on its way to an output norm."""

    pending: Tensor | None = None  # [parts, tokens, hidden]

    def defer(self, parts: Tensor) -> None:
        self.pending = parts if self.pending is None else torch.cat([self.pending, parts])


Accumulator = Residual | Deferred


@dataclass(frozen=True)
class Normed:
    """A prologue: the RMS norm of the residual stream. With a bias, it is the layer norm."""

    stream: Residual
    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Gated:
    """A prologue: the activation that a Gate left undone, of an earlier matmul's result [gate | up]."""

    projected: Tensor
    activation: Activation


Input = Tensor | Normed | Gated | Rounded


def rows_of(x: Input) -> Tensor:
    """What the prologue reads."""
    match x:
        case Normed():
            return x.stream.total
        case Gated():
            return x.projected
        case Rounded():
            return x.codes
    return x


@dataclass(frozen=True)
class InputRows:
    """What the choice of a backend needs to know of an input."""

    count: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Input) -> Self:
        rows = rows_of(x)
        return cls(len(rows), x.dtype if isinstance(x, Rounded) else rows.dtype, rows.device)

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Gate:
    """An epilogue for a result laid out as [gate | up]: activation(gate) * up."""

    activation: Activation = "silu"
    may_round: bool = False  # the result may be block FP8, which the next matmul would round it to anyway


@dataclass(frozen=True)
class Rope:
    """An epilogue for a result laid out as [q | k | v]: norm and rotate q and k, store k and v, return q.

    A head's first `rotary` elements turn, element i with element i + rotary / 2. If `gated`, each head of q is followed
    by a gate of its size, and the result is [2, tokens, heads, head_dim]: q, and then the gates' sigmoids.
    """

    cos_sin: Tensor  # [positions, rotary] float32: the cosines, then the sines
    positions: Tensor  # [tokens] int32
    kv_addresses: Tensor  # [tokens] int32: page * page_size + offset
    keys: Tensor  # [pages, kv_heads, page_size, head_dim]
    values: Tensor
    q_norm: Tensor | None = None  # [head_dim]; given together with k_norm, if there are keys
    k_norm: Tensor | None = None
    eps: float = 0.0
    kv_scales: Tensor | None = None  # [2] float32: k and v are stored divided by these, and q is multiplied by k's
    gated: bool = False
    v_norm: bool = False  # an RMS norm without weights
    projections: Projections = "qkv"  # without v, the values are k before its norm; without k, nothing is stored

    @property
    def pairwise(self) -> bool:
        """Whether an element's result depends only on it and on the element half a head away, and is not FP8."""
        turns_whole_head = self.cos_sin.shape[1] == self.keys.shape[3]
        is_plain = self.projections == "qkv" and self.q_norm is None and not self.v_norm and not self.gated
        return turns_whole_head and is_plain and self.keys.itemsize > 1


Epilogue = Residual | Gate | Rope | None


@dataclass(frozen=True)
class Matmul:
    """epilogue(x @ weight.T + bias), as a backend is asked for it."""

    x: Input
    weight: Weight
    bias: Tensor | None
    epilogue: Epilogue
    has_lora_delta: bool = False  # a delta is added before the epilogue, so the backend must return PartialSums
    wants_parts: bool = False  # the caller adds partial sums up itself

    @property
    def may_split(self) -> bool:
        """Whether the kernel that follows can add up several partial sums."""
        return self.wants_parts or isinstance(self.epilogue, Rope | Residual)

    @property
    def foldable_gate(self) -> Activation | None:
        if isinstance(self.epilogue, Gate) and not self.has_lora_delta:
            return self.epilogue.activation
        return None


class PartialSums(NamedTuple):
    """A matmul before its epilogue."""

    parts: Tensor  # [parts, tokens, outputs]; there is one unless the matmul `may_split`
    leaves_room: bool = False  # the next kernel can run beside the matmul's own, as LoraDelta's `beside` says


class LoraDelta(Protocol):
    def __call__(self, x: Tensor, out: Tensor, /, beside: bool = False) -> None:
        """Given a matmul's input x [tokens, inputs], adds to its result `out` [tokens, outputs], before the epilogue.

        `beside` says that the next kernel starts once x is ready, and runs beside the matmul's own kernel.
        """
