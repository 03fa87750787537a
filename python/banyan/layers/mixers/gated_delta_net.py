"""The gated delta-rule block. In place of keys and values, a text has a matrix for each head, and its last inputs."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.layout import Shard
from banyan.layers.linear import Linear
from banyan.layers.parameters import Parameters
from banyan.protocol.cache_spec import CacheSpec, Snapshot, TensorSpec
from banyan_kernel import Normed, Residual, delta_rule, norm
from banyan_kernel.recurrence import Delta


@dataclass(frozen=True)
class GatedDeltaNetSpec:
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
    def cache(self) -> CacheSpec:
        conv_state = TensorSpec("conv", (self.taps - 1, self.channels), "model")
        ssm_state = TensorSpec("ssm", (self.value_heads, self.key_dim, self.value_dim), "state")
        input_widths = self.channels + self.value_heads * self.value_dim, 2 * self.value_heads
        return CacheSpec((conv_state, ssm_state), Snapshot(), input_widths=input_widths)

    def held(self, parallel: ParallelContext) -> "GatedDeltaNetSpec":
        """With only a rank's own heads."""
        key_heads, value_heads = (sharding.heads(parallel, count).size for count in (self.key_heads, self.value_heads))
        return replace(self, key_heads=key_heads, value_heads=value_heads)


class GatedDeltaNet:
    def __init__(
        self, spec: GatedDeltaNetSpec, hidden_size: int, name: str, parameters: Parameters, norm_eps: float
    ) -> None:
        parallel, served = parameters.parallel, spec.value_heads // spec.key_heads
        own = partial(sharding.heads, parallel, spec.key_heads)  # of something so wide for each key head
        heads, width = served, served * spec.value_dim
        channels = {"q": own(spec.key_dim), "k": own(spec.key_dim), "v": own(width)}
        pieces = [{"qkv": 2 * spec.key_dim + width, "z": width}, {"b": heads, "a": heads}]
        if spec.interleaved:
            pieces = [{"".join(fused): sum(fused.values())} for fused in pieces]

        def matmul(shards: dict[str, Shard], whole: str | None = None) -> Linear:
            named = {f"{name}.in_proj_{piece}": shard for piece, shard in shards.items()}
            return parameters.linear(named, hidden_size, whole=whole and f"{name}.in_proj_{whole}")

        inputs, controls = ({piece: own(size) for piece, size in fused.items()} for fused in pieces)
        divided = parallel.attention.size > 1 and not spec.interleaved  # a rank needs three stretches of `qkv`
        self.inputs = [matmul(channels, "qkv"), matmul({"z": own(width)})] if divided else [matmul(inputs)]
        self.controls = matmul(controls)
        self.delta = Delta(
            parameters.weight(f"{name}.conv1d", list(channels.values()), 1, spec.taps),
            parameters.tensor(f"{name}.A_log", own(heads), dtype=torch.float32),
            parameters.tensor(f"{name}.dt_bias", own(heads), dtype=torch.float32),
            parameters.weight(f"{name}.norm", spec.value_dim),
            norm_eps,
        )
        self._around = sharding.around_attention(parallel)
        self.output = self._around.leaving(parameters.linear({f"{name}.out_proj": hidden_size}, own(width)))
        self.spec = spec.held(parallel)

    def store(self, x: Normed, batch: ForwardBatch, index: int) -> Tensor:
        """Takes the rows' states past their tokens, and returns what the tokens read on the way."""
        spec, normed = self.spec, self._around.gather(norm(x))
        (inputs, *rest), controls = [matmul(normed) for matmul in self.inputs], self.controls(normed)
        if rest:
            inputs = torch.cat([inputs, *rest], 1)
        if spec.interleaved:
            served = spec.value_heads // spec.key_heads
            parts = inputs.unflatten(1, (spec.key_heads, -1)).split(
                [spec.key_dim] * 2 + [served * spec.value_dim] * 2, 2
            )
            inputs = torch.cat([part.flatten(1) for part in parts], 1)
            controls = controls.unflatten(1, (-1, 2, served)).transpose(1, 2).flatten(1).contiguous()
        cache = batch.state(index)
        if cache.kept_tokens is not None:
            for source, kept in zip((inputs, controls), cache.kept_inputs):
                torch.index_select(source, 0, cache.kept_tokens, out=kept)
        conv_state, ssm_state = cache.tensors
        return delta_rule(inputs, controls, self.delta, conv_state, ssm_state, cache.rows)

    def commit(self, cache: StateCache) -> None:
        inputs, controls = cache.kept_inputs
        conv_state, ssm_state = cache.tensors
        delta_rule(inputs, controls, self.delta, conv_state, ssm_state, cache.rows)

    def attend(self, read: Tensor, batch: ForwardBatch, index: int, stream: Residual) -> None:
        """Adds the block's output to the stream."""
        self.output(read, stream)
