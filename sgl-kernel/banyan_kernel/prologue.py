"""Runs what comes before a matmul as a kernel of its own, for backends that do not fold it in."""

from torch import Tensor

from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import Gated, Input, Normed
from banyan_kernel.weights import Fp8, Rounded, Weight


def norm(x: Normed) -> Tensor:
    """The norm of x's stream. The stream's `pending` is added into its `total` on the way."""
    stream = x.stream
    normed: Tensor = kernels_for(x.weight).rms_norm(stream.total, stream.pending, x.weight, x.eps, x.bias)
    stream.pending = None
    return normed


def evaluate(x: Input) -> Tensor:
    """The input in the model's dtype."""
    match x:
        case Normed():
            return norm(x)
        case Gated():
            activated: Tensor = kernels_for(x.projected).gated_activation(x.projected, x.activation)
            return activated
        case Rounded():
            return x.dense()
    return x


def operand_for(x: Input, weight: Weight, keeps_remainders: bool = False) -> Tensor | Rounded:
    """The input as this weight's format wants it. The prologue and any rounding to FP8 take one kernel."""
    if isinstance(x, Rounded):
        return x
    if not (isinstance(weight, Fp8) and weight.rounds_inputs):
        return evaluate(x)
    rounded: Rounded = kernels_for(weight.codes).round_input(x, weight.span, weight.input_scale, keeps_remainders)
    if isinstance(x, Normed):
        x.stream.pending = None
    return rounded
