"""The choice between the GPU's kernels and their torch twins. The two packages export the same names."""

import functools
import importlib
from types import ModuleType

from torch import Tensor


def kernels_for(tensor: Tensor) -> ModuleType:
    return _package(tensor.is_cuda)


@functools.cache
def _package(on_gpu: bool) -> ModuleType:
    # Triton is imported late, since a CPU install has none.
    return importlib.import_module("banyan_kernel.triton" if on_gpu else "banyan_kernel.reference")
