"""From the states of a text's tokens to its one vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.parameters import Parameters
from banyan.protocol.capacity import Pooling


class Texts(NamedTuple):
    """Several texts' tokens, end to end."""

    states: Tensor  # [tokens, hidden] float32
    owners: Tensor  # [tokens] int64: each token's text
    firsts: Tensor  # [texts] int64: each text's first token
    lengths: Tensor  # [texts] int64

    def sum(self, weights: Tensor | None = None) -> Tensor:
        terms = self.states if weights is None else self.states * weights[:, None]
        return terms.new_zeros(len(self.firsts), terms.shape[1]).index_add_(0, self.owners, terms)


def _max(texts: Texts) -> Tensor:
    owners = texts.owners[:, None].expand_as(texts.states)
    return texts.states.index_select(0, texts.firsts).scatter_reduce_(0, owners, texts.states, "amax")


def _weighted_mean(texts: Texts) -> Tensor:
    """A text's nth token counts n times."""
    tokens = torch.arange(len(texts.owners), device=texts.owners.device)
    weights = tokens - texts.firsts.index_select(0, texts.owners) + 1
    return texts.sum(weights) / (texts.lengths * (texts.lengths + 1) / 2)[:, None]


LAST_TOKEN = "lasttoken"
MODES: dict[str, Callable[[Texts], Tensor]] = {  # by sentence-transformers' names
    "cls": lambda texts: texts.states.index_select(0, texts.firsts),
    "max": _max,
    "mean": lambda texts: texts.sum() / texts.lengths[:, None],
    "mean_sqrt_len_tokens": lambda texts: texts.sum() / texts.lengths[:, None].sqrt(),
    "weightedmean": _weighted_mean,
    LAST_TOKEN: lambda texts: texts.states.index_select(0, texts.firsts + texts.lengths - 1),
}


@dataclass(frozen=True)
class Dense:
    module: str
    outputs: int
    bias: bool
    tanh: bool = False


@dataclass(frozen=True)
class PoolingHeadSpec:
    modes: tuple[str, ...]  # their results are joined
    layers: tuple[Dense, ...] = ()
    normalize: bool = False

    def output_size(self, hidden_size: int) -> int:
        return self.layers[-1].outputs if self.layers else len(self.modes) * hidden_size


class PoolingSpec(NamedTuple):
    head: PoolingHeadSpec
    about: Pooling


class PoolingHead:
    """Its weights and its sums are float32, whatever the model's are."""

    def __init__(self, pooling: PoolingSpec, hidden_size: int, parameters: Parameters) -> None:
        self.spec = pooling.head
        self.about = pooling.about
        self._layers = []
        inputs = len(self.spec.modes) * hidden_size
        for dense in self.spec.layers:
            weight = parameters.tensor(f"{dense.module}.weight", dense.outputs, inputs, dtype=torch.float32)
            bias = parameters.tensor(f"{dense.module}.bias", dense.outputs, dtype=torch.float32) if dense.bias else None
            self._layers.append((weight, bias, dense.tanh))
            inputs = dense.outputs

    def pool(self, texts: Texts) -> Tensor:
        return torch.cat([MODES[mode](texts) for mode in self.spec.modes], 1)

    def project(self, pooled: Tensor) -> Tensor:
        """[texts, size]."""
        for weight, bias, tanh in self._layers:
            pooled = F.linear(pooled, weight, bias)
            pooled = pooled.tanh() if tanh else pooled
        return F.normalize(pooled) if self.spec.normalize else pooled
