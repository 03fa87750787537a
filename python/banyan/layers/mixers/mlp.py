"""The dense feed-forward block (MLP)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.parameters import Parameters
from banyan.settings.config import ParallelConfig
from banyan_kernel.fusion import Accumulator, Activation, Gate, Normed

MlpActivation = Activation | Literal["gelu", "relu", "relu2"]  # only an Activation can gate
UNGATED: dict[MlpActivation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square_(),
}


@dataclass(frozen=True)
class MlpSpec(MixerSpec):
    width: int
    activation: MlpActivation
    bias: bool = False
    gated: bool = True  # otherwise the activation is of `up` itself

    def build(self, site: MixerSite) -> Mixer:
        mlp = Mlp(self, site.hidden_size, site.name, site.parameters)
        return sharding.feed_forward(site.parameters.parallel, mlp.output, routes=False) or mlp

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.width, "feed-forward columns", sizes.tp_size)

    @property
    def activation_width(self) -> int:
        return self.width

    @property
    def gate_activation(self) -> Activation:
        assert self.activation == "silu" or self.activation == "gelu_tanh"
        return self.activation


class Mlp:
    def __init__(self, spec: MlpSpec, hidden_size: int, name: str, parameters: Parameters) -> None:
        width = sharding.columns(parameters.parallel, spec.width, parameters.input_block)
        pieces = {f"{name}.gate_proj": width} if spec.gated else {}
        pieces[f"{name}.up_proj"] = width
        self.gate_up = parameters.linear(pieces, hidden_size, spec.bias, f"{name}.gate_up_proj")
        self.down = parameters.linear({f"{name}.down_proj": hidden_size}, width, spec.bias)
        if width.start:  # the first rank adds it
            self.down.bias = None
        self.spec = spec
        self.gate = Gate(spec.gate_activation) if spec.gated else None

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        self.output(x, output)

    def output(self, x: Tensor | Normed, stream: Accumulator | None = None) -> Tensor:
        """Returns the block's output, or adds it to `stream`."""
        if self.gate is not None:
            return self.down(self.gate_up.gated(x, self.gate, self.down), stream)
        return self.down(UNGATED[self.spec.activation](self.gate_up(x)), stream)
