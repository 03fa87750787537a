"""What a mixture of experts is made of: a router that picks a few experts for each token, and the experts' weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from banyan_kernel.fusion import Activation
from banyan_kernel.weights import Coded, Fp8, Nvfp4, Weight

MX_BLOCK = 32  # weights that share a scale
MX_SPAN = 128  # inputs that are interleaved among themselves for the CUDA kernel
COUNT_STRIDE = 8  # a count has a 32-byte sector to itself, so that different experts' atomics do not queue


@dataclass(frozen=True)
class Routing:
    """A token goes to the `top_k` experts of highest score, and weighs their outputs by those scores."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # whether the chosen scores are made to sum to 1
    scale: float = 1.0  # multiplies the weights after that
    groups: int = 1  # of adjacent experts. A token chooses only within the best `top_groups`.
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 2  # a group's score is the sum of so many of its best experts' scores


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None  # [experts], added to the logits
    correction_bias: Tensor | None = None  # [experts] float32, added to the scores for the choice alone
    picks_shared: bool = False  # every token's last pick is the shared expert, whose number follows the others'
    shared_gate: Tensor | None = None  # [1, hidden]: that pick's weight is the sigmoid of this logit, and not 1
    norm_weight: Tensor | None = None  # [hidden]: for the router's input, in place of the experts' norm weight
    expert_scales: Tensor | None = None  # [experts] in the model's dtype, which multiply the picks' final weights

    @property
    def picks(self) -> int:
        """How many experts one token goes to."""
        return self.routing.top_k + self.picks_shared


@dataclass(frozen=True)
class Stack:
    """One matmul's weights, for every expert.

    With `scales` they are MXFP4: `weight` is [experts, outputs, blocks, MX_BLOCK / 2] bytes, each two 4-bit floats
    (a sign, two bits of exponent, one of mantissa), the low one first. A block is multiplied by 2 ** (scale - 127).
    """

    weight: Tensor | Coded  # [experts, outputs, inputs]
    bias: Tensor | None = None  # [experts, outputs]
    scales: Tensor | None = None  # [experts, outputs, blocks] uint8
    shared: Tensor | Fp8 | Nvfp4 | None = None  # [outputs, inputs]: the shared expert, in that format, without a bias

    def with_shared(self, shared: Weight) -> "Stack | None":
        """With the shared expert as one more of the stack's, if it has their shape and format."""
        if self.bias is not None or self.scales is not None or tuple(shared.shape) != tuple(self.weight.shape[1:]):
            return None
        if isinstance(shared, Tensor) and isinstance(self.weight, Tensor):
            return replace(self, shared=shared)
        if isinstance(shared, Fp8) and isinstance(self.weight, Fp8) and shared.can_share_input_with(self.weight):
            return replace(self, shared=shared)
        if isinstance(shared, Nvfp4) and isinstance(self.weight, Nvfp4):
            return replace(self, shared=shared)
        return None


class Clamp(NamedTuple):
    """Makes the activation gate * sigmoid(sharpness * gate) * (up + 1), after gate <= limit and |up| <= limit."""

    limit: float
    sharpness: float


ExpertActivation = Activation | Clamp | Literal["relu2"]
"""relu2, the square of a ReLU, is for experts without a gate."""


@dataclass(frozen=True)
class Experts:
    gate_up: Stack  # any gate's rows, then up's
    down: Stack
    activation: ExpertActivation
    among: tuple[int, int] | None = None  # if they are only some of the router's: the first one, and how many there are

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def held(self) -> int:
        """How many routed experts the stacks have."""
        return self.gate_up.weight.shape[0]

    @property
    def routed(self) -> int:
        """How many the router chooses from."""
        return self.among[1] if self.among else self.held

    def own(self, routes: "Routes") -> "Routes":
        return routes.within(self.among[0], self.held) if self.among else routes


Terms = Callable[[Tensor, Tensor], Tensor]
"""The LoRA delta [picks, outputs] of one of the experts' matmuls, given its input and `Routes.chosen`.

The input has a row for each token, or for each pick, and is not rounded to FP8.
"""


class Routes(NamedTuple):
    """A pick is one token's choice of one expert. Its number is token * top_k + rank."""

    chosen: Tensor  # [tokens, top_k] int32, best first
    weights: Tensor  # [tokens, top_k] float32
    # For kernels that take an expert's tokens together:
    counts: Tensor | None = None  # [experts] int32, strided
    picks: Tensor | None = None  # [experts, tokens] int32: the first counts[e] of row e, in no order

    @classmethod
    def allocate(cls, x: Tensor, router: Router, with_lists: bool) -> "Routes":
        """Uninitialized routes for the tokens of x."""
        chosen = x.new_empty(len(x), router.picks, dtype=torch.int32)
        weights = x.new_empty(len(x), router.picks, dtype=torch.float32)
        if not with_lists:
            return cls(chosen, weights)
        lists = len(router.weight) + router.picks_shared
        return cls(chosen, weights, chosen.new_empty(lists, COUNT_STRIDE)[:, 0], chosen.new_empty(lists, len(x)))

    def within(self, first: int, count: int) -> "Routes":
        """For a stack of `count` experts from `first` on. A pick of any other expert names the one past its end."""
        own = slice(first, first + count)
        chosen = (self.chosen - first).masked_fill_((self.chosen < own.start) | (self.chosen >= own.stop), count)
        if self.counts is None or self.picks is None:
            return self._replace(chosen=chosen)
        return Routes(chosen, self.weights, self.counts[own], self.picks[own].clone())  # a clone is always aligned
