"""The weights of an RMS norm or a layer norm."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from banyan.layers.parameters import Parameters
from banyan_kernel import Normed, Residual, norm


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float
    bias: Tensor | None = None  # makes it a layer norm, where it is otherwise an RMS norm

    @classmethod
    def allocate(cls, parameters: Parameters, module: str, size: int, eps: float, layer_norm: bool = False) -> Self:
        bias = parameters.tensor(f"{module}.bias", size) if layer_norm else None
        return cls(parameters.weight(module, size), eps, bias)

    def __call__(self, stream: Residual) -> Normed:
        """A prologue, which the next matmul may fold in."""
        return Normed(stream, self.weight, self.eps, self.bias)

    def apply(self, x: Tensor) -> Tensor:
        """The norm of x along its last dimension, as a kernel of its own."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return norm(self(Residual(rows))).view(x.shape)
