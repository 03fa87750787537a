"""A norm's weights."""

from dataclasses import dataclass

from torch import Tensor

from banyan_kernel import Normed, Residual


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float
    bias: Tensor | None = None  # makes it a layer norm, where it is otherwise an RMS norm

    def __call__(self, stream: Residual) -> Normed:
        return Normed(stream, self.weight, self.eps, self.bias)
