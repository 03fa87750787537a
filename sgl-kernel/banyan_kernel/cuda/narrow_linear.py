"""Launches narrow_linear.cu. Its specification is the torch path of `linear`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.fusion import InputRows, Matmul, PartialSums
from banyan_kernel.prologue import evaluate
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import tuning
from banyan_kernel.weights import Weight

TILE = 8  # weight rows and tokens of a block
WARPS = 16
MAX_INPUTS = 6144  # the most that a block's registers hold


def supports(rows: InputRows, weight: Weight) -> bool:
    narrow = tuning(rows.device).narrow_linear
    if narrow is None or not isinstance(weight, Tensor) or not rows.is_16_bit:
        return False
    outputs, inputs = weight.shape
    is_small = outputs <= narrow.max_outputs and _count_blocks(rows.count, outputs) <= narrow.max_blocks
    return is_small and inputs <= MAX_INPUTS and inputs % 8 == 0 and weight.is_contiguous()


def run(matmul: Matmul) -> PartialSums:
    x = evaluate(matmul.x).contiguous()
    outputs, inputs = matmul.weight.shape
    out = x.new_empty(1, len(x), outputs)
    launch = kernel("narrow_linear", 32 * WARPS, 0, True, fp16=x.dtype == torch.float16, inputs=inputs, warps=WARPS)
    launch(_count_blocks(len(x), outputs), x, matmul.weight, matmul.bias, out, len(x), outputs)
    return PartialSums(out)


def _count_blocks(tokens: int, outputs: int) -> int:
    return cdiv(tokens, TILE) * cdiv(outputs, TILE)
