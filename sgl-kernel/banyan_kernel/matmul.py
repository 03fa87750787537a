"""Matmuls, and the table that picks a kernel for each weight format and number of rows.

A backend runs the matmul's prologue, and may fold its epilogue in. If it returns partial sums instead, the epilogue
runs here, as a kernel of its own.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from banyan_kernel import portable_matmul
from banyan_kernel.backend_names import name_by_rows
from banyan_kernel.cuda import cublas, fused_linear, narrow_linear, split_linear, tiled_linear, unpacking_linear
from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import (
    Epilogue,
    Gate,
    Gated,
    Input,
    InputRows,
    LoraDelta,
    Matmul,
    PartialSums,
    Residual,
    Rope,
)
from banyan_kernel.prologue import evaluate
from banyan_kernel.weights import Weight


class MatmulBackend(NamedTuple):
    name: str
    supports: Callable[[InputRows, Weight], bool]
    run: Callable[[Matmul], Input | PartialSums]


# The first that supports a matmul runs it.
BACKENDS = [
    MatmulBackend("narrow_linear", narrow_linear.supports, narrow_linear.run),  # 16 bits, very few outputs
    MatmulBackend("fused_linear", fused_linear.supports, fused_linear.run),  # bf16, a few rows
    MatmulBackend("split_linear", split_linear.supports, split_linear.run),  # 16 bits, or FP8 by row
    MatmulBackend("tiled_matmul", tiled_linear.supports, tiled_linear.run),  # FP8 in square blocks
    MatmulBackend("unpacking_linear", unpacking_linear.supports, unpacking_linear.run),  # 4 bits, or other FP8
    MatmulBackend("cuBLAS", cublas.supports, cublas.run),
    MatmulBackend("Triton", portable_matmul.has_triton_kernel, portable_matmul.run),
    MatmulBackend("torch", lambda rows, weight: True, portable_matmul.run),
]


def choose_backend(rows: InputRows, weight: Weight) -> MatmulBackend:
    return next(backend for backend in BACKENDS if backend.supports(rows, weight))


def name_backends(steps: Iterable[InputRows], weight: Weight) -> str:
    """Says which backends multiply by this weight, for steps of ascending size."""
    return name_by_rows(steps, lambda rows: choose_backend(rows, weight).name)


def linear(
    x: Input, weight: Weight, bias: Tensor | None = None, epilogue: Epilogue = None, lora_delta: LoraDelta | None = None
) -> Tensor:
    """epilogue(x @ weight.T + bias), for weight [out, in]. A Residual epilogue is updated in place."""
    return evaluate(_run(Matmul(x, weight, bias, epilogue), lora_delta))


def gated_linear(x: Input, weight: Weight, bias: Tensor | None, gate: Gate, lora_delta: LoraDelta | None) -> Input:
    """As `linear`, but an activation that the backend could not fold in is left as the next matmul's prologue."""
    return _run(Matmul(x, weight, bias, gate), lora_delta)


def partial_sums(x: Input, weight: Weight, bias: Tensor | None, lora_delta: LoraDelta | None) -> Tensor:
    """[parts, tokens, outputs], which add up to x @ weight.T + bias."""
    result = _multiply(Matmul(x, weight, bias, None, wants_parts=True), lora_delta)
    return result.parts if isinstance(result, PartialSums) else evaluate(result)[None]


def _run(matmul: Matmul, lora_delta: LoraDelta | None) -> Input:
    result = _multiply(matmul, lora_delta)
    return _run_epilogue(result.parts, matmul.epilogue) if isinstance(result, PartialSums) else result


def _multiply(matmul: Matmul, lora_delta: LoraDelta | None) -> Input | PartialSums:
    backend = choose_backend(InputRows.of(matmul.x), matmul.weight)
    if lora_delta is None:
        return backend.run(matmul)

    x = evaluate(matmul.x)
    sums = backend.run(replace(matmul, x=x, has_lora_delta=True))
    assert isinstance(sums, PartialSums)
    lora_delta(x, sums.parts[0], sums.leaves_room)
    return sums


def _run_epilogue(parts: Tensor, epilogue: Epilogue) -> Input:
    match epilogue:
        case Rope():
            queries: Tensor = kernels_for(parts).rope_and_store(parts, epilogue)
            return queries
        case Residual():
            epilogue.defer(parts)
            return epilogue.total
        case Gate():
            return Gated(parts[0], epilogue.activation)
    return parts[0]
