"""What a mixture of experts is made of: a router that picks a few experts for each token, and the experts' weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from banyan_kernel.fusion import Activation
from banyan_kernel.weights import Fp8, Int4

MX_BLOCK = 32  # weights that share a scale


@dataclass(frozen=True)
class Routing:
    """A token goes to the `top_k` experts of highest score, and weighs their outputs by those scores."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen scores, so that they sum to 1
    scale: float = 1.0  # of the weights, after that
    groups: int = 1  # of adjacent experts. Only the best groups are open to a token
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 2  # a group is worth the sum of so many of its best


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None  # [experts], added to the logits
    preference: Tensor | None = None  # [experts] float32, added to the scores for the choice alone


@dataclass(frozen=True)
class Stack:
    """One product's weights, for every expert.

    With `scales` they are MXFP4: `weight` is [experts, outputs, blocks, MX_BLOCK / 2] bytes, each two 4-bit floats
    (a sign, two bits of exponent, one of mantissa), the low one first. A block is multiplied by 2 ** (scale - 127).
    """

    weight: Tensor | Fp8 | Int4  # [experts, outputs, inputs]
    bias: Tensor | None = None  # [experts, outputs]
    scales: Tensor | None = None  # [experts, outputs, blocks] uint8


class Clamp(NamedTuple):
    """Makes the activation gate * sigmoid(sharpness * gate) * (up + 1), after gate <= limit and |up| <= limit."""

    limit: float
    sharpness: float


@dataclass(frozen=True)
class Experts:
    gate_up: Stack  # the gate's rows, then up's
    down: Stack
    activation: Activation | Clamp
    among: tuple[int, int] | None = None  # if they are only some of the router's: the first one, and how many there are


Terms = Callable[[Tensor, Tensor], Tensor]
"""What a product of the experts gains before its epilogue, [picks, outputs], given its input and `Routes.chosen`.

The input has a row for each token, or for each pick, and is not rounded to FP8.
"""


class Routes(NamedTuple):
    """A pick is one token's choice of one expert. Its number is token * top_k + rank."""

    chosen: Tensor  # [tokens, top_k] int32, best first
    weights: Tensor  # [tokens, top_k] float32
    # For kernels that take an expert's tokens together:
    counts: Tensor | None = None  # [experts] int32, strided
    picks: Tensor | None = None  # [experts, tokens] int32: the first counts[e] of row e, in no order

    def within(self, first: int, count: int) -> "Routes":
        """For a stack of `count` experts from `first` on. A pick of any other expert names the one past its end."""
        own = slice(first, first + count)
        chosen = (self.chosen - first).masked_fill_((self.chosen < own.start) | (self.chosen >= own.stop), count)
        if self.counts is None or self.picks is None:
            return self._replace(chosen=chosen)
        return Routes(chosen, self.weights, self.counts[own], self.picks[own].clone())  # a clone is always aligned
