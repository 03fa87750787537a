"""The choice between the GPU's kernels and their torch twins. The two packages export the same names."""

import functools
import importlib
from types import ModuleType

from torch import Tensor


def gpu_obstacle() -> str | None:
    """Why no kernel can run on the GPU that torch sees. Triton builds its launcher with the machine's C compiler."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start ({error}). It needs a C compiler and Python's headers, such as gcc and python3-dev"
    return None


def kernels_for(tensor: Tensor) -> ModuleType:
    return _package(tensor.is_cuda)


@functools.cache
def _package(on_gpu: bool) -> ModuleType:
    # Triton is imported late, since a CPU install has none.
    return importlib.import_module("banyan_kernel.triton" if on_gpu else "banyan_kernel.reference")
