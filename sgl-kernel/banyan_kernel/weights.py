"""How a product's weights may be stored. Each is [outputs, inputs], or [experts, outputs, inputs] for a stack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

E4M3_MAX = 448.0
FP8_BLOCK = 128


@dataclass(frozen=True)
class Fp8:
    """A weight is its code times its scale. A row has one scale, or one for each FP8_BLOCK inputs.

    Inputs are rounded to FP8 too: by `input_scale`, or else by a scale for each span of a token that weights share a
    scale over. Kernels that memory bounds skip that rounding, since it would gain them nothing.
    """

    codes: Tensor  # float8_e4m3fn
    scales: Tensor  # [..., outputs, 1 or blocks] float32, contiguous
    input_scale: Tensor | None = None  # [1] float32
    rounds_inputs: bool = True

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Rounds to the nearest, with a scale for each row."""
        scales = weight.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / E4M3_MAX
        return cls((weight / scales).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def span(self) -> int:
        return self.shape[-1] if self.scales.shape[-1] == 1 else FP8_BLOCK

    def __getitem__(self, expert: int) -> Self:
        return replace(self, codes=self.codes[expert], scales=self.scales[expert])

    def dense(self, dtype: torch.dtype) -> Tensor:
        return (self.codes.float() * self.scales.repeat_interleave(self.span, -1)[..., : self.shape[-1]]).to(dtype)


@dataclass(frozen=True)
class Int4:
    """A weight is (code - zero) * scale, with a zero and a scale for each `group` adjacent inputs of a row.

    The fields' layout is the kernels' own: `pack` and `dense` are the ways in and out.
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor
    order: Tensor | None = None  # [..., inputs] int32: the input that each column of codes multiplies

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None) -> Self:
        """From codes [..., outputs, inputs] and zeros [..., outputs, groups], uint8 both, and scales like the zeros.

        A group is a multiple of 32 inputs. A zero is at most 16, and the scales have the model's dtype.
        """
        return cls(codes[..., 0::2] | codes[..., 1::2] << 4, scales.contiguous(), zeros.contiguous(), order)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], 2 * self.words.shape[-1]

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def __getitem__(self, expert: int) -> Self:
        order = None if self.order is None else self.order[expert]
        return type(self)(self.words[expert], self.scales[expert], self.zeros[expert], order)

    def dense(self, dtype: torch.dtype) -> Tensor:
        codes = torch.stack([self.words & 15, self.words >> 4], -1).view(*self.scales.shape, self.group)
        weight = ((codes.float() - self.zeros[..., None]) * self.scales[..., None]).flatten(-2).to(dtype)
        if self.order is None:
            return weight
        return torch.empty_like(weight).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(weight), weight)


@dataclass(frozen=True)
class Foreign:
    """Weights that another library holds, and multiplies by."""

    multiply: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Weight = Tensor | Fp8 | Int4 | Foreign
