"""Gemma's per-layer embeddings (PLE): each layer gates a small embedding of its own into the stream."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.settings.config import ParallelConfig
from banyan_kernel.fusion import Accumulator, Activation, Gated, Normed


@dataclass(frozen=True)
class PerLayerInputSpec(MixerSpec):
    width: int
    activation: Activation

    def build(self, site: MixerSite) -> Mixer:
        return PerLayerInput(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.width, "per-layer input columns", sizes.tp_size // sizes.attn_dp_size)


class PerLayerInput:
    """It is split among the ranks that split attention, since those have the same tokens' embeddings."""

    def __init__(self, spec: PerLayerInputSpec, site: MixerSite) -> None:
        parameters = site.parameters
        self._activation = spec.activation
        self._held_layer = site.held_layer
        self._columns = sharding.heads(parameters.parallel, spec.width)
        gate = parameters.linear({f"{site.name}.per_layer_input_gate": self._columns}, site.hidden_size)
        projection = parameters.linear({f"{site.name}.per_layer_projection": site.hidden_size}, self._columns)
        collectives = sharding.around_attention(parameters.parallel)
        self._gate = collectives.entering(gate)
        self._projection = collectives.leaving(projection)

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert batch.layer_inputs is not None
        embedded = batch.layer_inputs[:, self._held_layer, self._columns.within()]
        gate_and_up = torch.cat([self._gate(x), embedded], 1)
        self._projection(Gated(gate_and_up, self._activation), output)
