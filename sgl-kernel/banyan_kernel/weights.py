"""How a matmul's weights may be stored. Each is [outputs, inputs], or [experts, outputs, inputs] for a stack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.nibbles import RUN, pack_words, unpack_words
from banyan_kernel.sizes import round_up

E4M3_MAX = 448.0
LEAST_RANGE = 1e-12  # a scale is made for at least this range, so that a block of zeros has one too
FP8_BLOCK = 128
SCALES_TRIED = 8
FP4_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
NVFP4_BLOCK = 16  # inputs that share a scale
NVFP4_SCALE_RUN = 16  # scales that a thread loads at once


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in another type. What FP8 cannot hold becomes its largest value, where a plain cast may give NaN."""
    return (x.clamp(-E4M3_MAX, E4M3_MAX) if dtype == torch.float8_e4m3fn else x).to(dtype)


def fp4_values(codes: Tensor) -> Tensor:
    """In float32. A code is an e2m1: a sign, two bits of exponent and one of mantissa."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


@dataclass(frozen=True)
class Rounded:
    """A matmul's input in FP8, with a scale for each token, or for each FP8_BLOCK of its inputs.

    A code keeps four bits of a value. Its remainder is what that rounding lost, rounded again under the same scale, so
    the two together are about as exact as bf16.
    """

    codes: Tensor  # [tokens, inputs]
    scales: Tensor  # [tokens, 1 or blocks]. On a GPU, those of one block are adjacent
    dtype: torch.dtype  # before rounding
    remainders: Tensor | None = None  # like the codes

    def operand(self) -> Tensor:
        """The codes. Hopper's FP8 cores keep too few bits of a sum for float32, which therefore gets them widened."""
        return self.codes.float() if self.dtype == torch.float32 else self.codes

    def dense(self) -> Tensor:
        blocked = self.scales.shape[-1] > 1
        scales = self.scales.repeat_interleave(FP8_BLOCK, -1)[..., : self.codes.shape[-1]] if blocked else self.scales
        values = self.codes.float()
        if self.remainders is not None:
            values += self.remainders.float()
        return values.mul_(scales).to(self.dtype)


@dataclass(frozen=True)
class Fp8:
    """A weight is its code times its scale. `block_rows` rows share one scale, or one for each FP8_BLOCK inputs.

    Inputs are rounded to FP8 too: by `input_scale`, or else by a scale for each span of a token that weights share a
    scale over. unpacking_linear.cu skips that rounding, which gains it nothing, and on short steps tiled_matmul.cu
    undoes it with remainders.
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
        return cls(pack_words(codes), torch.stack([scales, zeros.to(scales.dtype)], -1), order)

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
        codes = unpack_words(self.words)
        scales, zeros = self.groups.float().split(1, -1)
        weight = (codes.view(*zeros.shape[:-1], self.group) - zeros).mul_(scales).flatten(-2).to(dtype)
        if self.order is None:
            return weight
        return torch.empty_like(weight).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(weight), weight)


@dataclass(frozen=True)
class Nvfp4:
    """A weight is a 4-bit float, times an FP8 scale for its NVFP4_BLOCK adjacent inputs, times its row's scale.

    A checkpoint has one global scale for a tensor. Each row keeps a copy, so fused pieces need not agree on it.
    The fields' layout is the kernels' own: `pack` and `dense` are the ways in and out.
    """

    words: Tensor  # [..., outputs, inputs / 8] int32, padded to whole runs
    # [..., outputs, blocks] uint8, padded to whole runs. A byte is the eight bits after the sign of a float16.
    # Those hold every e4m3 as a normal number, which any card widens with a shift.
    scales: Tensor
    row_scales: Tensor  # [..., outputs] float32
    inputs: int

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        *rows, inputs = shape
        words = round_up(inputs, RUN) // 8
        blocks = round_up(inputs // NVFP4_BLOCK, NVFP4_SCALE_RUN)
        return cls(
            words=torch.empty(*rows, words, dtype=torch.int32, device=device),
            scales=torch.empty(*rows, blocks, dtype=torch.uint8, device=device),
            row_scales=torch.empty(rows, dtype=torch.float32, device=device),
            inputs=inputs,
        )

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, row_scales: Tensor) -> Self:
        """From uint8 codes [..., outputs, inputs], and their blocks' scales in e4m3, none of which is negative."""
        inputs = codes.shape[-1]
        scale_bits = (scales.half().view(torch.int16) >> 7).byte()
        # The CUDA kernel takes a scale of zero for a small one, so such a block gets codes of zero.
        blocks = codes.unflatten(-1, (-1, NVFP4_BLOCK)).masked_fill(scale_bits[..., None] == 0, 0)
        words = pack_words(F.pad(blocks.flatten(-2), (0, -inputs % RUN)))
        return cls(words, F.pad(scale_bits, (0, -scales.shape[-1] % NVFP4_SCALE_RUN)), row_scales, inputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.row_scales.shape, self.inputs

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """Some experts of a stack, or some rows of a matrix."""
        return type(self)(self.words[index], self.scales[index], self.row_scales[index], self.inputs)

    def dense(self, dtype: torch.dtype) -> Tensor:
        blocks = fp4_values(unpack_words(self.words)[..., : self.inputs]).unflatten(-1, (-1, NVFP4_BLOCK))
        scales = (self.scales[..., : blocks.shape[-2]].short() << 7).view(torch.float16)
        return blocks.mul_(scales[..., None]).flatten(-2).mul_(self.row_scales[..., None]).to(dtype)


@dataclass(frozen=True)
class Foreign:
    """Weights that another library holds, and multiplies by."""

    multiply: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Coded = Fp8 | Int4 | Nvfp4  # the quantized weights that our own kernels multiply by
Weight = Tensor | Coded | Foreign


def name_format(weight: Weight) -> str:
    match weight:
        case Fp8():
            return "row FP8" if weight.scales.shape[-1] == 1 else f"{weight.block_rows}x{FP8_BLOCK} block FP8"
        case Int4():
            return "4-bit"
        case Nvfp4():
            return "NVFP4"
        case Foreign():
            return "another library's"
    return str(weight.dtype).removeprefix("torch.")
