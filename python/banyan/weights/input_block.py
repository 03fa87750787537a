"""Where ranks may cut a checkpoint's matmuls along their inputs, so that each part stays quantized."""

from banyan.layers.parameters import WeightFormat
from banyan.weights.quant.eight_bit import Fp8Format
from banyan.weights.quant.encoded import Scheme
from banyan.weights.quant.four_bit import SMALLEST_GROUP, Int4Format
from banyan.weights.quant.nvfp4 import Nvfp4Format
from banyan_kernel.weights import FP8_BLOCK, NVFP4_BLOCK

TYPICAL_INPUTS = 4096  # several whole blocks of any format


def input_block(scheme: Scheme | None) -> int:
    """A cut must lie at a multiple of this. A scheme that mixes formats takes the largest of their blocks."""
    targets = scheme.targets() if scheme else []
    return max((_block_of(target.weight_format(TYPICAL_INPUTS)) for target in targets), default=1)


def _block_of(weight_format: WeightFormat | None) -> int:
    match weight_format:
        case Fp8Format(blockwise=True):
            return FP8_BLOCK
        case Int4Format():
            return SMALLEST_GROUP  # a larger group is held as several
        case Nvfp4Format():
            return NVFP4_BLOCK
    return 1
