"""Launches tiled_matmul.cu, for the dense backend in tiled_linear.py and the experts' in tiled_experts.py."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.arguments import as_struct
from banyan_kernel.cuda.nvrtc import box_map, kernel
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import MatmulTile, multiprocessors
from banyan_kernel.weights import FP8_BLOCK, Fp8, Rounded

LINE_BYTES = 128
RING_BYTES = 200 << 10  # this leaves shared memory for the small kernels that run beside this one
CONSUMERS = 256  # threads
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "clamped": 3}


class Format(IntEnum):
    PLAIN = 0
    BLOCK_FP8 = 1
    MXFP4 = 2


class Problem(NamedTuple):
    """The struct of that name in tiled_matmul_schedule.cuh, which says what the fields mean."""

    x: Tensor
    x_scales: Tensor | None
    weight_scales: Tensor | None
    shared_scales: Tensor | None
    bias: Tensor | None
    out: Tensor
    out_scales: Tensor | None
    out_remainders: Tensor | None = None
    chosen: Tensor | None = None
    route_weights: Tensor | None = None
    counts: Tensor | None = None
    picks: Tensor | None = None
    handed_sums: Tensor | None = None
    handed_flags: Tensor | None = None
    tokens: int = 0
    x_rows: int = 0
    x_row_bytes: int = 0
    out_rows: int = 0
    inputs: int = 0
    outputs: int = 0
    splits: int = 1
    activation: int = 0
    limit: float = 0.0
    sharpness: float = 0.0
    experts: int = 1
    lists: int = 1
    count_stride: int = 0
    top_k: int = 1
    adds_to_out: bool = False
    is_down: bool = False


def takes_fp8(weight: object) -> bool:
    """Whether these are FP8 weights in square blocks, whose inputs are scaled by block too."""
    if not isinstance(weight, Fp8) or weight.block_rows != FP8_BLOCK:
        return False
    *_, outputs, inputs = weight.shape
    return weight.rounds_input_by_block and inputs % 16 == 0 and outputs % 8 == 0


def new_rounded(
    rows: int, width: int, dtype: torch.dtype, device: torch.device, keeps_remainders: bool = False
) -> Rounded:
    codes = torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.empty(cdiv(width, FP8_BLOCK), rows, dtype=torch.float32, device=device)
    return Rounded(codes, scales.T, dtype, torch.empty_like(codes) if keeps_remainders else None)


def line_map(tensor: Tensor, lines: int) -> bytes:
    """The TensorMap of a matrix or a stack of them, of any type. TMA moves it as 16-bit elements."""
    elements = tensor.view(torch.int16)
    return box_map(elements if elements.ndim == 3 else elements[None], lines)


def macros(
    tile: MatmulTile, weight_format: Format, dtype: torch.dtype, grouped: bool, has_remainders: bool = False
) -> dict[str, int]:
    gathers_many = grouped and tile.tokens > 8
    moves_registers = tile.tokens * tile.half >= 128 * 64
    return {
        "fp16": dtype == torch.float16,
        "format": weight_format,
        "grouped": grouped,
        "remainders": has_remainders,
        "tokens": tile.tokens,
        "half": tile.half,
        "transposed": tile.transposed,
        "stages": RING_BYTES // _stage_bytes(tile, weight_format, has_remainders),
        "producers": 128 if gathers_many or moves_registers else 32,
    }


def blocks_for(tiles: int, device: torch.device) -> int:
    """The fewest blocks that finish these tiles as soon as one block on each multiprocessor would."""
    longest_share = cdiv(tiles, multiprocessors(device))
    return cdiv(tiles, longest_share)


def launch(
    tile: MatmulTile,
    weight_format: Format,
    dtype: torch.dtype,
    maps: bytes,
    problem: Problem,
    blocks: int,
    has_remainders: bool = False,
) -> None:
    """`maps` are TensorMaps: of the weight, of x or the shared expert's weight, and of x's remainders if it has any."""
    grouped = problem.chosen is not None
    _kernel(tile, weight_format, dtype, grouped, has_remainders)(blocks, maps, as_struct(problem))


def _stage_bytes(tile: MatmulTile, weight_format: Format, has_remainders: bool) -> int:
    x_lines = 4 if weight_format == Format.MXFP4 else 1 + has_remainders
    return (2 * tile.half + x_lines * tile.tokens) * LINE_BYTES


@functools.cache
def _kernel(
    tile: MatmulTile, weight_format: Format, dtype: torch.dtype, grouped: bool, has_remainders: bool
) -> Callable[..., None]:
    defined = macros(tile, weight_format, dtype, grouped, has_remainders)
    shared_bytes = defined["stages"] * _stage_bytes(tile, weight_format, has_remainders)
    return kernel("tiled_matmul", CONSUMERS + defined["producers"], shared_bytes, True, **defined)
