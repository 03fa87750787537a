"""A matrix product and its weights. This is the seam for weight formats: models never see how a weight is stored."""

from dataclasses import dataclass

from torch import Tensor

from banyan_kernel import linear
from banyan_kernel.fusion import Epilogue, Normed


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def __call__(self, x: Tensor | Normed, epilogue: Epilogue = None) -> Tensor:
        return linear(x, self.weight, self.bias, epilogue)
