"""The matmul backend for any device and weight format: a Triton kernel on a GPU, or else its torch twin."""

from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import InputRows, Matmul, PartialSums, rows_of
from banyan_kernel.prologue import operand_for
from banyan_kernel.weights import Coded, Weight


def has_triton_kernel(rows: InputRows, weight: Weight) -> bool:
    return rows.device.type == "cuda" and isinstance(weight, Coded)


def run(matmul: Matmul) -> PartialSums:
    kernels = kernels_for(rows_of(matmul.x))
    x = operand_for(matmul.x, matmul.weight)
    return PartialSums(kernels.multiply(x, matmul.weight, matmul.bias, matmul.may_split))
