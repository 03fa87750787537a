"""The matmuls that go to cuBLAS: unquantized weights, and on long steps FP8 by row and expanded 4-bit weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import InputRows, Matmul, PartialSums
from banyan_kernel.prologue import operand_for
from banyan_kernel.tuning import tiling
from banyan_kernel.weights import Fp8, Int4, Nvfp4, Rounded, Weight

MAX_EXPANDED_BYTES = 1 << 30  # an expanded lm_head may be larger than the memory that the pool leaves free


def supports(rows: InputRows, weight: Weight) -> bool:
    if rows.device.type != "cuda":
        return False
    is_long = tiling(rows.device, rows.count, rows.dtype).yields
    match weight:
        case Int4():
            return is_long
        case Nvfp4():
            return is_long and math.prod(weight.shape) * rows.dtype.itemsize <= MAX_EXPANDED_BYTES
        case Fp8():
            is_aligned = all(size % 16 == 0 for size in weight.shape)
            return is_long and is_aligned and weight.suits_row_scaled_cores and rows.dtype == torch.bfloat16
    return isinstance(weight, Tensor)


def run(matmul: Matmul) -> PartialSums:
    weight = matmul.weight
    x = operand_for(matmul.x, weight)
    if isinstance(x, Rounded):
        assert isinstance(weight, Fp8)
        scales = x.scales, weight.scales.T
        out = torch._scaled_mm(x.codes, weight.codes.T, *scales, matmul.bias, out_dtype=x.dtype, use_fast_accum=True)
    elif isinstance(weight, Int4):
        out = F.linear(weight.ordered(x), kernels_for(x).unpack_int4(weight), matmul.bias)
    elif isinstance(weight, Nvfp4):
        out = F.linear(x, kernels_for(x).unpack_nvfp4(weight, x.dtype), matmul.bias)
    else:
        assert isinstance(weight, Tensor)
        out = F.linear(x, weight, matmul.bias)
    return PartialSums(out[None])
