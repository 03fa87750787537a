"""How a matmul's weights may be stored. Each is [outputs, inputs], or [experts, outputs, inputs] for a stack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

E4M3_MAX = 448.0
LEAST_RANGE = 1e-12  # that a scale is made for, so that zeros have one too
FP8_BLOCK = 128
SCALES_TRIED = 8
# Of 32 codes, word c holds code 8j + 2c + h at this shift. Those are the pairs that one thread gives to tensor cores.
SHIFTS = [(j, h, 4 * j + 16 * h) for j in range(4) for h in range(2)]


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in another type. What FP8 cannot hold becomes its largest value, where a plain cast may give NaN."""
    return (x.clamp(-E4M3_MAX, E4M3_MAX) if dtype == torch.float8_e4m3fn else x).to(dtype)


@dataclass(frozen=True)
class Rounded:
    """A matmul's input in FP8, with a scale for each token, or for each FP8_BLOCK of its inputs."""

    codes: Tensor  # [tokens, inputs]
    scales: Tensor  # [tokens, 1 or blocks]. On a GPU, those of one block are adjacent
    dtype: torch.dtype  # before rounding

    def operand(self) -> Tensor:
        """The codes. Hopper's FP8 cores keep too few bits of a sum for float32, which therefore gets them widened."""
        return self.codes.float() if self.dtype == torch.float32 else self.codes

    def dense(self) -> Tensor:
        blocked = self.scales.shape[-1] > 1
        scales = self.scales.repeat_interleave(FP8_BLOCK, -1)[..., : self.codes.shape[-1]] if blocked else self.scales
        return self.codes.float().mul_(scales).to(self.dtype)


@dataclass(frozen=True)
class Fp8:
    """A weight is its code times its scale. `block_rows` rows share one scale, or one for each FP8_BLOCK inputs.

    Inputs are rounded to FP8 too: by `input_scale`, or else by a scale for each span of a token that weights share a
    scale over. unpacking_linear.cu skips that rounding, which gains it nothing.
    """

    codes: Tensor  # float8_e4m3fn
    scales: Tensor  # [..., outputs / block_rows, 1 or blocks] float32, contiguous
    input_scale: Tensor | None = None  # [1] float32
    rounds_inputs: bool = True
    block_rows: int = 1  # or FP8_BLOCK, for square blocks whose inputs are rounded

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Rounds to the nearest, with a scale for each row.

        Codes lie alike in every octave, so a scale up to twice the least that fits costs no precision, and puts the
        codes elsewhere among the weights. Each row takes the one of SCALES_TRIED such scales that errs least.
        """
        least = weight.abs().amax(-1, keepdim=True).float().clamp_(min=LEAST_RANGE) / E4M3_MAX
        tried = torch.cat([least * 2 ** (i / SCALES_TRIED) for i in range(SCALES_TRIED)], -1)
        errors = []
        for scales in tried.split(1, -1):
            exact = weight / scales
            errors.append(exact.sub_(exact.to(torch.float8_e4m3fn).float()).norm(dim=-1, keepdim=True) * scales)
        scales = tried.gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True))
        return cls(narrowed(weight / scales, torch.float8_e4m3fn), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def span(self) -> int:
        return self.shape[-1] if self.scales.shape[-1] == 1 else FP8_BLOCK

    @property
    def suits_row_scaled_cores(self) -> bool:
        """Whether FP8 tensor cores can sum over all the inputs before any scale is applied."""
        return self.rounds_inputs and self.scales.shape[-1] == 1

    @property
    def rounds_input_by_block(self) -> bool:
        return self.rounds_inputs and self.input_scale is None and self.span == FP8_BLOCK

    def can_share_input_with(self, other: Self) -> bool:
        """Whether one kernel can multiply by both: their scales lie alike, and their inputs are rounded alike."""
        if self.input_scale is not None or other.input_scale is not None:
            return False
        return (self.span, self.block_rows, self.rounds_inputs) == (other.span, other.block_rows, other.rounds_inputs)

    def __getitem__(self, expert: int | slice) -> Self:
        return replace(self, codes=self.codes[expert], scales=self.scales[expert])

    def dense(self, dtype: torch.dtype) -> Tensor:
        row_scales = self.scales.repeat_interleave(self.block_rows, -2)[..., : self.shape[-2], :]
        return Rounded(self.codes, row_scales, dtype).dense()


@dataclass(frozen=True)
class Int4:
    """A weight is (code - zero) * scale, with a zero and a scale for each `group` adjacent inputs of a row.

    The fields' layout is the kernels' own: `pack` and `dense` are the ways in and out.
    """

    words: Tensor  # [..., outputs, inputs / 8] int32
    groups: Tensor  # [..., outputs, groups, 2] in the model's dtype: the scale and the zero
    order: Tensor | None = None  # [..., inputs] int32: the input that each column of codes multiplies

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None) -> Self:
        """From codes [..., outputs, inputs] and zeros [..., outputs, groups], uint8 both, and scales like the zeros.

        A group is a multiple of 32 inputs. A zero is at most 16, and the scales have the model's dtype.
        """
        units = codes.unflatten(-1, (-1, 4, 4, 2))
        words = torch.as_tensor(sum(units[..., j, :, h].int() << shift for j, h, shift in SHIFTS))
        return cls(words.flatten(-2).contiguous(), torch.stack([scales, zeros.to(scales.dtype)], -1), order)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], 8 * self.words.shape[-1]

    @property
    def group(self) -> int:
        return self.shape[-1] // self.groups.shape[-2]

    def __getitem__(self, expert: int | slice) -> Self:
        return type(self)(self.words[expert], self.groups[expert], None if self.order is None else self.order[expert])

    def ordered(self, x: Tensor) -> Tensor:
        """The input, with its columns in the codes' order."""
        return x if self.order is None else x.index_select(1, self.order)

    def dense(self, dtype: torch.dtype) -> Tensor:
        codes = self.words.new_empty(*self.shape[:-1], self.shape[-1] // 32, 4, 4, 2, dtype=torch.uint8)
        for j, h, shift in SHIFTS:
            codes[..., j, :, h] = self.words.unflatten(-1, (-1, 4)) >> shift & 15
        scales, zeros = self.groups.float().split(1, -1)
        weight = (codes.view(*zeros.shape[:-1], self.group) - zeros).mul_(scales).flatten(-2).to(dtype)
        if self.order is None:
            return weight
        return torch.empty_like(weight).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(weight), weight)


@dataclass(frozen=True)
class Foreign:
    """Weights that another library holds, and multiplies by."""

    multiply: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Weight = Tensor | Fp8 | Int4 | Foreign


def name_format(weight: Weight) -> str:
    match weight:
        case Fp8():
            return "row FP8" if weight.scales.shape[-1] == 1 else f"{weight.block_rows}x{FP8_BLOCK} block FP8"
        case Int4():
            return "4-bit"
        case Foreign():
            return "another library's"
    return str(weight.dtype).removeprefix("torch.")
