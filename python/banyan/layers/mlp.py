"""The dense feed-forward block."""

from dataclasses import dataclass

from torch import Tensor

from banyan.layers.parameters import Parameters
from banyan_kernel.fusion import Activation, Gate, Normed


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool


class Mlp:
    def __init__(self, spec: MlpSpec, hidden_size: int, name: str, parameters: Parameters) -> None:
        pieces = {f"{name}.gate_proj": spec.width, f"{name}.up_proj": spec.width}
        self.gate_up = parameters.linear(pieces, hidden_size, spec.bias, f"{name}.gate_up_proj")
        self.down = parameters.linear({f"{name}.down_proj": hidden_size}, spec.width, spec.bias)
        self.gate = Gate(spec.activation)

    def __call__(self, x: Normed) -> None:
        """Adds the block's output to x's stream."""
        self.down(self.gate_up(x, self.gate), x.stream)

    def output(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x, self.gate))
