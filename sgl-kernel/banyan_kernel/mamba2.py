"""The operands of a Mamba-2 layer. Each group's B and C serve as many adjacent heads."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Mamba2Weights:
    conv_weight: Tensor  # [x | B | C, 1, conv_kernel], the last for the token itself
    conv_bias: Tensor | None
    A_log: Tensor  # [heads] float32, as are the next two
    dt_bias: Tensor
    D: Tensor
    norm_weight: Tensor  # [heads * head_dim]
    norm_eps: float


class Mamba2Inputs(NamedTuple):
    """Views of the input projection, each [tokens, groups, a group's share]."""

    z: Tensor
    x: Tensor
    B: Tensor
    C: Tensor
    dt: Tensor

    @staticmethod
    def split(projected: Tensor, ssm_shape: tuple[int, ...]) -> "Mamba2Inputs":
        heads, state_size, head_dim = ssm_shape
        inner = heads * head_dim
        groups = (projected.shape[1] - 2 * inner - heads) // (2 * state_size)
        parts = projected.split([inner, inner, groups * state_size, groups * state_size, heads], 1)
        return Mamba2Inputs._make(part.unflatten(1, (groups, -1)) for part in parts)
