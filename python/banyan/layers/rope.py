"""Rotary position tables. A rope type is a class whose fields are its keys in config.json."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The default type, which the others rescale."""

    head_dim: int  # the part of a head that turns
    max_position_embeddings: int
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]

    def frequencies(self, context: int) -> Tensor:
        """Radians per position for each pair of a head's elements, fastest first, if `context` tokens are served."""
        return 1.0 / self.rope_theta ** (torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim)

    def magnitude(self) -> float:
        return 1.0

    def reach(self) -> int:
        """The longest context that the model is meant for."""
        return self.max_position_embeddings


class LinearRope(RopeSpec, frozen=True, kw_only=True):
    factor: Positive

    def frequencies(self, context: int) -> Tensor:
        return super().frequencies(context) / self.factor

    def reach(self) -> int:
        return int(self.max_position_embeddings * self.factor)


class DynamicRope(LinearRope, frozen=True, kw_only=True):
    """Raises theta for a context past the trained one. Cached keys cannot follow a sequence's own length."""

    def frequencies(self, context: int) -> Tensor:
        growth = 1 + self.factor * max(context / self.max_position_embeddings - 1, 0)
        pairs = torch.arange(0, self.head_dim, 2, dtype=torch.float32)
        return RopeSpec.frequencies(self, context) / growth ** (pairs / max(self.head_dim - 2, 1))


class LongRope(RopeSpec, frozen=True, kw_only=True):
    """Slows each pair by a factor of its own. The context served picks the list, for the same reason."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    factor: Positive | None = None
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if not len(self.short_factor) == len(self.long_factor) == self.head_dim // 2:
            raise ValueError(f"short_factor and long_factor must have {self.head_dim // 2} entries each")

    def frequencies(self, context: int) -> Tensor:
        factors = self.long_factor if context > self.original_max_position_embeddings else self.short_factor
        return super().frequencies(context) / torch.tensor(factors)

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        stretch = self.factor or self.max_position_embeddings / self.original_max_position_embeddings
        return math.sqrt(1 + math.log(max(stretch, 1), self.original_max_position_embeddings))


class NoRope(RopeSpec, frozen=True, kw_only=True):
    """For a layer without rotary positions, which then runs the same kernels as the others."""

    def frequencies(self, context: int) -> Tensor:
        return torch.zeros(self.head_dim // 2)


class ProportionalRope(RopeSpec, frozen=True, kw_only=True):
    """Only the fastest pairs turn, at the frequencies that they would have if the whole head did."""

    partial_rotary_factor: float
    factor: Positive = 1.0

    def frequencies(self, context: int) -> Tensor:
        frequencies = super().frequencies(context) / self.factor
        frequencies[int(self.partial_rotary_factor * self.head_dim // 2) :] = 0
        return frequencies


class Llama3Rope(RopeSpec, frozen=True, kw_only=True):
    """Slows the pairs that turn few times over the original context, and leaves the fast ones alone."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def frequencies(self, context: int) -> Tensor:
        plain = super().frequencies(context)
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

    def frequencies(self, context: int) -> Tensor:
        plain = super().frequencies(context)
        first = self._pair_that_turns(self.beta_fast)
        last = self._pair_that_turns(self.beta_slow)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        slowed = _ramp(torch.arange(len(plain)), max(first, 0), min(last, self.head_dim - 1))
        return torch.lerp(plain, plain / self.factor, slowed)

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.mscale_factor(self.mscale) / self.mscale_factor(self.mscale_all_dim)
        return self.mscale_factor(1.0)

    def mscale_factor(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1.0))

    def reach(self) -> int:
        return max(self.max_position_embeddings, int(self.original_max_position_embeddings * self.factor))

    def _pair_that_turns(self, times: float) -> float:
        return self.head_dim / 2 * math.log(self.original_max_position_embeddings / (times * math.tau), self.rope_theta)


ROPE_TYPES: dict[str, type[RopeSpec]] = {
    "default": RopeSpec,
    "linear": LinearRope,
    "dynamic": DynamicRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
}


def rope_table(spec: RopeSpec, positions: int) -> Tensor:
    """[positions, head_dim] float32: the cosines, then the sines."""
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), spec.frequencies(positions))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(spec.magnitude())


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start` and 1 from `end` on. Equal bounds make a step."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
