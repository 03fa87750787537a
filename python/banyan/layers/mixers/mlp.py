"""The dense feed-forward block."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.parameters import Parameters
from banyan_kernel.fusion import Activation, Gate, Normed, Residual


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool
    gated: bool = True  # otherwise the activation is of `up` itself


class Mlp:
    def __init__(self, spec: MlpSpec, hidden_size: int, name: str, parameters: Parameters) -> None:
        width = sharding.columns(parameters.parallel, spec.width)
        pieces = {f"{name}.gate_proj": width} if spec.gated else {}
        pieces[f"{name}.up_proj"] = width
        self.gate_up = parameters.linear(pieces, hidden_size, spec.bias, f"{name}.gate_up_proj")
        self.down = parameters.linear({f"{name}.down_proj": hidden_size}, width, spec.bias)
        if width.start:  # the first rank adds it
            self.down.bias = None
        self.spec, self.gate = spec, Gate(spec.activation)

    def __call__(self, x: Normed) -> None:
        """Adds the block's output to x's stream."""
        self.output(x, x.stream)

    def output(self, x: Tensor | Normed, stream: Residual | None = None) -> Tensor:
        """Returns the block's output, or adds it to `stream`."""
        if self.spec.gated:
            return self.down(self.gate_up.gated(x, self.gate, self.down), stream)
        up = self.gate_up(x)
        return self.down(F.silu(up) if self.spec.activation == "silu" else F.gelu(up, approximate="tanh"), stream)
