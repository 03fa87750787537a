"""The gated delta-rule block. In place of keys and values, a text has a matrix for each head, and its last inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.parameters import Parameters
from banyan.plan import StateGroup
from banyan_kernel import Normed, Residual, delta_rule, norm
from banyan_kernel.recurrence import Delta


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    interleaved: bool  # the checkpoint fuses the projections, and orders their outputs by key head

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def cache(self) -> StateGroup:
        return StateGroup(1, (self.taps - 1, self.channels), (self.value_heads, self.key_dim, self.value_dim))


class DeltaRule:
    def __init__(self, spec: DeltaSpec, hidden_size: int, name: str, parameters: Parameters, norm_eps: float) -> None:
        heads, width = spec.value_heads, spec.value_heads * spec.value_dim
        pieces = [{"qkv": spec.channels, "z": width}, {"b": heads, "a": heads}]
        if spec.interleaved:
            pieces = [{"".join(fused): sum(fused.values())} for fused in pieces]
        self.inputs, self.controls = (
            parameters.linear({f"{name}.in_proj_{piece}": size for piece, size in fused.items()}, hidden_size)
            for fused in pieces
        )
        self.delta = Delta(
            parameters.weight(f"{name}.conv1d", spec.channels, 1, spec.taps),
            parameters.tensor(f"{name}.A_log", heads, dtype=torch.float32),
            parameters.tensor(f"{name}.dt_bias", heads, dtype=torch.float32),
            parameters.weight(f"{name}.norm", spec.value_dim),
            norm_eps,
        )
        self.output = parameters.linear({f"{name}.out_proj": hidden_size}, width)
        self.spec = spec

    def store(self, x: Normed, batch: ForwardBatch, recent: Tensor, states: Tensor) -> Tensor:
        """Takes the rows' states past their tokens, and returns what the tokens read on the way."""
        assert batch.state_rows is not None
        spec, normed = self.spec, norm(x)
        inputs, controls = self.inputs(normed), self.controls(normed)
        if spec.interleaved:
            served = spec.value_heads // spec.key_heads
            parts = inputs.unflatten(1, (spec.key_heads, -1)).split(
                [spec.key_dim] * 2 + [served * spec.value_dim] * 2, 2
            )
            inputs = torch.cat([part.flatten(1) for part in parts], 1)
            controls = controls.unflatten(1, (-1, 2, served)).transpose(1, 2).flatten(1).contiguous()
        return delta_rule(inputs, controls, self.delta, recent, states, batch.state_rows)

    def attend(self, read: Tensor, batch: ForwardBatch, recent: Tensor, states: Tensor, stream: Residual) -> None:
        """Adds the block's output to the stream."""
        self.output(read, stream)
