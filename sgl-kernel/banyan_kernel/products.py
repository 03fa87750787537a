"""Matrix products, and the choice of a kernel for each size and kind of weight.

A few rows against plain weights take one kernel for everything. Other products run between two small kernels.
"""

import torch
from torch import Tensor

from banyan_kernel.cuda import fused_linear, split_linear, unpacking_linear
from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import Activation, Amend, Epilogue, Gate, Gated, Input, Normed, Residual, Rope, rows_of
from banyan_kernel.weights import Fp8, Rounded, Weight


def linear(
    x: Input, weight: Weight, bias: Tensor | None = None, epilogue: Epilogue = None, amend: Amend | None = None
) -> Tensor:
    """epilogue(x @ weight.T + bias), for weight [out, in]. A Residual epilogue is updated in place."""
    return _evaluate(_linear(x, weight, bias, epilogue, amend))


def gated_linear(x: Input, weight: Weight, bias: Tensor | None, gate: Gate, amend: Amend | None) -> Tensor | Gated:
    """As `linear`, but an activation that the product could not fold in is left as the next product's prologue."""
    return _linear(x, weight, bias, gate, amend)


def norm(x: Normed) -> Tensor:
    """Runs the prologue on its own. The stream's `pending` is added into its `total` on the way."""
    stream = x.stream
    normed, stream.pending = kernels_for(x.weight).rms_norm(stream.total, stream.pending, x.weight, x.eps, x.bias), None
    return normed


def _evaluate(x: Input) -> Tensor:
    if isinstance(x, Gated):
        return kernels_for(x.product).gated_activation(x.product, x.activation)
    return norm(x) if isinstance(x, Normed) else x


def _multiply(
    x: Input, weight: Weight, bias: Tensor | None, gate: Activation | None, may_split: bool
) -> tuple[Tensor, bool]:
    """Partial products [parts, tokens, outputs], and whether the gate was applied."""
    if unpacking_linear.supports(rows_of(x), weight):
        return unpacking_linear.run(_evaluate(x), weight, bias, gate, may_split), gate is not None
    operand = _operand(x, weight)
    if split_linear.supports(operand, weight):
        return split_linear.run(operand, weight, bias, gate, may_split), gate is not None
    return kernels_for(rows_of(x)).multiply(operand, weight, bias, may_split), False


def _operand(x: Input, weight: Weight) -> Tensor | Rounded:
    if not (isinstance(weight, Fp8) and weight.rounds_inputs):
        return _evaluate(x)
    rounded = kernels_for(weight.codes).round_input(x, weight.span, weight.input_scale)
    if isinstance(x, Normed):
        x.stream.pending = None
    return rounded


def _linear(x: Input, weight: Weight, bias: Tensor | None, epilogue: Epilogue, amend: Amend | None) -> Tensor | Gated:
    kernels, may_split = kernels_for(rows_of(x)), isinstance(epilogue, Rope | Residual)
    exact, beside = None, False
    if amend:
        x = exact = _evaluate(x)
    if isinstance(weight, Tensor) and fused_linear.supports(rows_of(x), weight, epilogue):
        source = x if isinstance(x, Normed) and x.stream.pending is None and x.bias is None else _evaluate(x)
        if not amend and (not isinstance(epilogue, Rope) or epilogue.pairwise):
            return fused_linear.run(source, weight, bias, epilogue)
        parts = fused_linear.run(source, weight, bias, None)[None]
    elif exact is not None and split_linear.supports(exact, weight):
        parts, beside = split_linear.run(exact, weight, bias, None, may_split, shares=True), True
    else:
        gate = epilogue.activation if isinstance(epilogue, Gate) and not amend else None
        parts, gated = _multiply(x, weight, bias, gate, may_split)
        if gated:
            return parts[0]
    if amend and exact is not None:
        amend(exact, parts[0], beside)
    match epilogue:
        case Rope():
            return kernels.rope_and_store(parts, epilogue)
        case Residual():
            epilogue.pending = parts if epilogue.pending is None else torch.cat([epilogue.pending, parts])
            return epilogue.total
        case Gate():
            return Gated(parts[0], epilogue.activation)
    return parts[0]
