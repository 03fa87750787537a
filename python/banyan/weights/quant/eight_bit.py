"""FP8 weights, with a scale for the tensor, for each row or for each block."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan.weights.files import Stored
from banyan.weights.quant.encoded import Encoded, FetchRegion, Parts
from banyan_kernel.weights import E4M3_MAX, FP8_BLOCK, Fp8

MARKERS = ".weight_scale", ".weight_scale_inv", "_scale_inv"  # the "inverse" is a multiplier like the others
INPUT_SCALES = ".input_scale", ".activation_scale", "_activation_scale"
ROWS_ROUNDED = 2048  # at once, since rounding works in float32
UNCALIBRATED = 8 / E4M3_MAX  # the input scale of random weights


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise StartupError(
            f"FP8 needs compute capability 8.9, and {torch.cuda.get_device_name(device)} has "
            f"{major}.{minor}. Serve unquantized or 4-bit weights on this card."
        )


def to_fnuz(weight: Fp8) -> Fp8:
    """For AMD's e4m3fnuz, where the same bits mean half as much and those of -0 mean NaN."""
    bits = weight.codes.view(torch.uint8)
    codes = bits.masked_fill(bits == 0x80, 0).view(torch.float8_e4m3fnuz)
    input_scale = None if weight.input_scale is None else 2 * weight.input_scale
    return replace(weight, codes=codes, scales=2 * weight.scales, input_scale=input_scale)


@functools.cache
def _code_type(device: torch.device) -> torch.dtype:
    on_amd = device.type == "cuda" and torch.version.hip
    fnuz = on_amd and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8Format:
    blockwise: bool = False  # each FP8_BLOCK inputs have a scale of their own
    static: bool = False
    rounds_inputs: bool = True
    square: bool = False  # FP8_BLOCK rows share those scales
    aligned: bool = field(default=False, compare=False)  # the rows that are held start where such blocks do
    piecewise: ClassVar[bool] = True
    stacks: ClassVar[bool] = True

    @classmethod
    def of(cls, block: tuple[int, int] | None, inputs: int, static: bool, rounds_inputs: bool = True) -> Self:
        """For a checkpoint whose scales are by blocks of this shape, if they are."""
        if block is None or inputs <= FP8_BLOCK:
            return cls(blockwise=False, static=static, rounds_inputs=rounds_inputs)
        return cls(blockwise=True, static=static, rounds_inputs=rounds_inputs, square=block[0] % FP8_BLOCK == 0)

    def for_rows(self, pieces: list[Shard]) -> Self:
        """For a matrix that fuses these rows of its pieces."""
        edges = [piece.start for piece in pieces]
        edges += [edge for piece in pieces[:-1] for edge in (piece.stop, piece.whole)]
        return replace(self, aligned=all(edge % FP8_BLOCK == 0 for edge in edges))

    @property
    def block_rows(self) -> int:
        """The fastest kernel takes only whole square blocks. For the others, each row keeps a copy of its scales."""
        return FP8_BLOCK if self.square and self.aligned and self.rounds_inputs and not self.static else 1

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Fp8:
        *experts, outputs, inputs = shape
        spans = cdiv(inputs, FP8_BLOCK) if self.blockwise else 1
        return Fp8(
            torch.empty(shape, dtype=_code_type(device), device=device),
            torch.empty(*experts, cdiv(outputs, self.block_rows), spans, dtype=torch.float32, device=device),
            torch.full([1], UNCALIBRATED, dtype=torch.float32, device=device) if self.static else None,
            self.rounds_inputs,
            self.block_rows,
        )

    def store(self, weight: Fp8, pieces: dict[int, Tensor | Fp8], afresh: bool) -> None:
        """Fused pieces and experts share their input, and so the largest of their input scales."""
        for row, piece in pieces.items():
            parts = map(self._round, piece.split(ROWS_ROUNDED)) if isinstance(piece, Tensor) else [piece]
            for part in parts:
                needs_fnuz = part.codes.dtype != weight.codes.dtype
                self._write(weight, row, to_fnuz(part) if needs_fnuz else part, afresh)
                if part.input_scale is not None:  # later parts can only raise it
                    afresh = False
                row += part.shape[-2]

    def dense(self, weight: Fp8, dtype: torch.dtype) -> Tensor:
        return weight.dense(dtype)

    def _write(self, weight: Fp8, row: int, part: Fp8, afresh: bool) -> None:
        weight.codes[..., row : row + part.shape[-2], :] = part.codes
        scales = part.scales[..., :: weight.block_rows // part.block_rows, :]
        first_block = row // weight.block_rows
        weight.scales[..., first_block : first_block + scales.shape[-2], :] = scales
        if weight.input_scale is not None and part.input_scale is not None:
            largest = part.input_scale.max()
            weight.input_scale.copy_(largest if afresh else weight.input_scale.max(largest))

    def _round(self, rows: Tensor) -> Fp8:
        if not self.blockwise:
            return Fp8.of(rows)
        outputs, inputs = rows.shape
        padded = F.pad(rows, (0, -inputs % FP8_BLOCK, 0, -outputs % self.block_rows))
        by_block = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, self.block_rows)).transpose(1, 2)
        rounded = Fp8.of(by_block.flatten(2))
        codes = rounded.codes.view(by_block.shape).transpose(1, 2).reshape(padded.shape)
        return Fp8(codes[:outputs, :inputs], rounded.scales[..., 0], block_rows=self.block_rows)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _take_input_scale(parts: Parts, experts: list[int]) -> Stored | None:
    """[*experts, 1], if activations are static."""
    suffix = next((suffix for suffix in INPUT_SCALES if suffix in parts), None)
    if suffix is None:
        return None
    scale = parts.take(suffix)
    parts.discard(*INPUT_SCALES)
    if math.prod(scale.shape) != math.prod(experts):
        raise StartupError(f"{parts.stem}{suffix} is {list(scale.shape)}, and must be one number.")
    return replace(scale, shape=(*experts, 1))


@dataclass(frozen=True)
class StoredFp8(Encoded):
    codes: Stored
    scales: Stored  # [..., blocks of rows, blocks of columns]
    block: tuple[int, int]
    input_scale: Stored | None
    rounds_inputs: bool
    reads_stacks: ClassVar[bool] = True

    @classmethod
    def take(cls, parts: Parts, shapes: Iterable[tuple[int, int]], rounds_inputs: bool = True) -> "StoredFp8":
        """`shapes` are the blocks that the config allows, beside the whole tensor and its rows."""
        marker = next(each for each in MARKERS if each in parts)
        if "" in parts:  # a stack of experts
            codes = parts.take("", ["F8_E4M3"], None, None, None)
        else:
            codes = parts.take(".weight", ["F8_E4M3"], None, None)
        scales = parts.take(marker)
        *experts, outputs, inputs = codes.loaded_shape
        for block in *shapes, (outputs, inputs), (1, inputs):
            grid = *experts, cdiv(outputs, block[0]), cdiv(inputs, block[1])
            if scales.shape == grid or _squeezed(scales.shape) == _squeezed(grid):
                break
        else:
            raise StartupError(
                f"{parts.stem}{marker} is {list(scales.shape)}, which is not a scale for the tensor, for each row or "
                f"for each block of the quantization_config, of weights that are {list(codes.loaded_shape)}."
            )
        input_scale = _take_input_scale(parts, experts)
        parts.discard(".weight_zero_point", ".input_zero_point")  # floats have none, and some writers save zeros
        if scales.shape != grid:
            scales = replace(scales, shape=grid)
        return cls(codes, scales, block, input_scale, rounds_inputs)

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        return self.codes.loaded_shape

    def weight_format(self, inputs: Shard) -> Fp8Format | None:
        span = self._span(inputs.within())
        if span is None:
            return None
        block = self.block if span < inputs.size else None
        return Fp8Format.of(block, inputs.size, self.input_scale is not None, self.rounds_inputs)

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor | Fp8:
        codes = fetch(self.codes, rows, columns)
        span = self._span(columns)
        row_blocks = torch.arange(rows.start, rows.stop, device=codes.device) // self.block[0]
        column_blocks = torch.arange(columns.start, columns.stop, span or 1, device=codes.device) // self.block[1]
        scales = fetch(self.scales).float()[..., column_blocks][..., row_blocks, :]
        if not span:
            return codes.float() * scales
        return Fp8(codes, scales, fetch(self.input_scale).float() if self.input_scale else None)

    def _span(self, columns: slice) -> int | None:
        """How many of these columns in a row share a scale, if that is a number which the kernels take."""
        width = self.block[1]
        if columns.start // width == (columns.stop - 1) // width:
            return int(columns.stop - columns.start)
        return None if width % FP8_BLOCK or columns.start % FP8_BLOCK else FP8_BLOCK
