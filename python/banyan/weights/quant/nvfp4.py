"""NVFP4: 4-bit floats, with an FP8 scale for each 16 inputs and a global scale for the tensor."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan.weights.files import Stored
from banyan.weights.quant.encoded import Encoded, FetchRegion, Parts
from banyan_kernel.nibbles import join_bytes, split_bytes
from banyan_kernel.weights import E4M3_MAX, FP4_MAGNITUDES, LEAST_RANGE, NVFP4_BLOCK, Nvfp4, narrowed

FP4_MAX = FP4_MAGNITUDES[-1]
SIGN = 8  # of a code
BLOCK_BYTES = NVFP4_BLOCK // 2
ROWS_PACKED = 4096  # at once, since a head's codes would take gigabytes unpacked


@dataclass(frozen=True)
class Nvfp4Codes:
    """A matrix, or a stack of them, as checkpoints lay it out."""

    octets: Tensor  # [..., outputs, inputs / 2] uint8
    scales: Tensor  # [..., outputs, blocks] float8_e4m3fn
    global_scale: Tensor  # [..., 1] float32, which multiplies

    @classmethod
    def nearest(cls, weight: Tensor) -> Self:
        """Rounds a matrix, with scales that just fit the largest weight of each block and of the whole."""
        blocks = weight.unflatten(1, (-1, NVFP4_BLOCK)).float()
        ranges = blocks.abs().amax(2)
        global_scale = ranges.max().clamp(min=LEAST_RANGE) / (FP4_MAX * E4M3_MAX)
        scales = narrowed(ranges / (FP4_MAX * global_scale), torch.float8_e4m3fn)

        units = scales.float() * global_scale
        exact = (blocks / units[..., None]).nan_to_num_().flatten(1)  # a block of zeros has a scale of zero
        magnitudes = exact.new_tensor(FP4_MAGNITUDES)
        midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
        codes = torch.bucketize(exact.abs(), midpoints, out_int32=True).byte() | (exact < 0).byte() * SIGN
        return cls(join_bytes(codes), scales, global_scale[None])

    def packed(self, rows: slice = slice(None)) -> Nvfp4:
        codes = split_bytes(self.octets[..., rows, :])
        return Nvfp4.pack(codes, self.scales[..., rows, :], self.global_scale.expand(codes.shape[:-1]))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.packed().dense(dtype)


@dataclass(frozen=True)
class Nvfp4Format:
    piecewise: ClassVar[bool] = True
    stacks: ClassVar[bool] = True

    @classmethod
    def of(cls, *edges: int) -> Self | None:
        """For inputs that begin or end at these."""
        return None if any(edge % NVFP4_BLOCK for edge in edges) else cls()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Nvfp4:
        return Nvfp4.empty(shape, device)

    def store(self, weight: Nvfp4, pieces: dict[int, Tensor | Nvfp4Codes], afresh: bool) -> None:
        for first_row, piece in pieces.items():
            outputs = len(piece) if isinstance(piece, Tensor) else piece.octets.shape[-2]
            for start in range(0, outputs, ROWS_PACKED):
                rows = slice(start, start + ROWS_PACKED)
                part = Nvfp4Codes.nearest(piece[rows]).packed() if isinstance(piece, Tensor) else piece.packed(rows)
                _write(weight, first_row + start, part)

    def dense(self, weight: Nvfp4, dtype: torch.dtype) -> Tensor:
        return weight.dense(dtype)


def _write(weight: Nvfp4, first_row: int, part: Nvfp4) -> None:
    rows = slice(first_row, first_row + part.shape[-2])
    weight.words[..., rows, :] = part.words
    weight.scales[..., rows, :] = part.scales
    weight.row_scales[..., rows] = part.row_scales


@dataclass(frozen=True)
class StoredNvfp4(Encoded):
    octets: Stored
    scales: Stored
    global_scale: Stored
    divides: bool  # whether the weights are divided by the global scale, and not multiplied
    reads_stacks: ClassVar[bool] = True

    @classmethod
    def take(cls, parts: Parts, codes_suffix: str, global_suffix: str, divides: bool) -> Self:
        octets = parts.take(codes_suffix, ["U8"], None, None)
        outputs, row_bytes = octets.loaded_shape
        scales = parts.take(".weight_scale", ["F8_E4M3"], outputs, cdiv(row_bytes, BLOCK_BYTES))
        if row_bytes % BLOCK_BYTES:
            raise StartupError(f"{parts.stem} has {2 * row_bytes} inputs, and NVFP4 has blocks of {NVFP4_BLOCK}.")

        global_scale = parts.take(global_suffix)
        value = float(global_scale.load()) if math.prod(global_scale.shape) == 1 else math.nan
        is_usable = value > 0 if divides else 0 <= value < math.inf  # weights of zero may have either extreme
        if not is_usable:
            raise StartupError(f"{parts.stem}{global_suffix} must be one positive number.")
        return cls(octets, scales, replace(global_scale, shape=(1,), relayouts=()), divides)

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        outputs, row_bytes = self.octets.loaded_shape
        return outputs, 2 * row_bytes

    def weight_format(self, inputs: Shard) -> Nvfp4Format | None:
        return Nvfp4Format.of(inputs.start, inputs.stop)

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor | Nvfp4Codes:
        blocks = slice(columns.start // NVFP4_BLOCK, cdiv(columns.stop, NVFP4_BLOCK))
        global_scale = fetch(self.global_scale).float()
        codes = Nvfp4Codes(
            octets=fetch(self.octets, rows, slice(blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES)),
            scales=fetch(self.scales, rows, blocks),
            global_scale=1 / global_scale if self.divides else global_scale,
        )
        if Nvfp4Format.of(columns.start, columns.stop):
            return codes
        first = blocks.start * NVFP4_BLOCK
        return codes.dense(torch.float32)[..., columns.start - first : columns.stop - first]
