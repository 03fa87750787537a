"""Programmatic dependent launch: a kernel starts while the one before it runs, and waits before it touches their data.

Every kernel launched this way must wait in at least one block, or its successor could overtake its predecessor.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from banyan_kernel.tuning import tuning


def chained(tensor: Tensor) -> dict[str, Any]:
    """The launch options of a kernel that calls `follow`."""
    return {"CHAINED": True, "launch_pdl": True} if tuning(tensor.device).dependent_launch else {"CHAINED": False}


@triton.jit
def release(CHAINED: tl.constexpr) -> None:
    """Lets the next kernel start."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    """Waits until the kernel before has finished, and its writes are visible."""
    if CHAINED:
        gdc_wait()


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Both at once, for a kernel that has nothing to read before it waits."""
    release(CHAINED)
    wait(CHAINED)
