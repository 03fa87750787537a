"""Rotary position tables. A rope type is a class whose fields are its keys in config.json."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor

Positive = Annotated[float, msgspec.Meta(gt=0)]


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The default type, which the others rescale."""

    head_dim: int  # the part of a head that turns
    max_position_embeddings: int
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]

    def frequencies(self) -> Tensor:
        """Radians per position for each pair of a head's elements, fastest first."""
        return 1.0 / self.rope_theta ** (torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim)

    def magnitude(self) -> float:
        return 1.0

    def reach(self) -> int:
        """The longest context that the model is meant for."""
        return self.max_position_embeddings


class LinearRope(RopeSpec, frozen=True, kw_only=True):
    factor: Positive

    def frequencies(self) -> Tensor:
        return super().frequencies() / self.factor

    def reach(self) -> int:
        return int(self.max_position_embeddings * self.factor)


class Llama3Rope(RopeSpec, frozen=True, kw_only=True):
    """Slows the pairs that turn few times over the original context, and leaves the fast ones alone."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def frequencies(self) -> Tensor:
        plain = super().frequencies()
        turns = plain * self.original_max_position_embeddings / math.tau
        return torch.lerp(plain / self.factor, plain, _ramp(turns, self.low_freq_factor, self.high_freq_factor))


class YarnRope(RopeSpec, frozen=True, kw_only=True):
    """Blends as Llama3Rope does, but evenly over the pairs' indices, and sharpens attention to match."""

    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def frequencies(self) -> Tensor:
        plain = super().frequencies()
        first, last = self._pair_that_turns(self.beta_fast), self._pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        slowed = _ramp(torch.arange(len(plain)), max(first, 0), min(last, self.head_dim - 1))
        return torch.lerp(plain, plain / self.factor, slowed)

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def reach(self) -> int:
        return max(self.max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def _pair_that_turns(self, times: float) -> float:
        return self.head_dim / 2 * math.log(self.original_max_position_embeddings / (times * math.tau), self.rope_theta)


ROPE_TYPES: dict[str, type[RopeSpec]] = {
    "default": RopeSpec,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
}


def rope_table(spec: RopeSpec, positions: int) -> Tensor:
    """[positions, head_dim] float32: the cosines, then the sines."""
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), spec.frequencies())
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(spec.magnitude())


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start` and 1 from `end` on. Equal bounds make a step."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
