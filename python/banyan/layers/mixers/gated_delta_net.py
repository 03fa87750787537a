"""Gated DeltaNet. In place of keys and values, a text has a matrix for each head, and its last inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.layout import Shard
from banyan.layers.linear import Linear
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.protocol.cache_spec import CacheSpec, Snapshot, TensorSpec
from banyan.settings.config import ParallelConfig
from banyan_kernel import Normed, delta_rule, norm
from banyan_kernel.fusion import Accumulator
from banyan_kernel.recurrence import Delta


@dataclass(frozen=True)
class GatedDeltaNetSpec(MixerSpec):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    interleaved: bool  # the checkpoint fuses the projections, and orders their outputs by key head

    def build(self, site: MixerSite) -> Mixer:
        return GatedDeltaNet(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.key_heads, "recurrent key heads", sizes.tp_size // sizes.attn_dp_size)

    @property
    def activation_width(self) -> int:
        return 2 * self.channels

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

    def held(self, parallel: ParallelContext) -> Self:
        key_heads, value_heads = (sharding.heads(parallel, count).size for count in (self.key_heads, self.value_heads))
        return replace(self, key_heads=key_heads, value_heads=value_heads)


class GatedDeltaNet:
    def __init__(self, spec: GatedDeltaNetSpec, site: MixerSite) -> None:
        name = site.name
        hidden_size = site.hidden_size
        parameters = site.parameters
        self.cache_index = site.cache_index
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
            site.norm_eps,
        )
        self._around = sharding.around_attention(parallel)
        self.output = self._around.leaving(parameters.linear({f"{name}.out_proj": hidden_size}, own(width)))
        self.spec = spec.held(parallel)

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Normed)
        self.output(self._advance(x, batch), output)

    def _advance(self, x: Normed, batch: ForwardBatch) -> Tensor:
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
        cache = batch.state(self.cache_index)
        if cache.kept_tokens is not None:
            for source, kept in zip((inputs, controls), cache.kept_inputs):
                torch.index_select(source, 0, cache.kept_tokens, out=kept)
        conv_state, ssm_state = cache.tensors
        return delta_rule(inputs, controls, self.delta, conv_state, ssm_state, cache.rows)

    def commit(self, cache: StateCache) -> None:
        inputs, controls = cache.kept_inputs
        conv_state, ssm_state = cache.tensors
        delta_rule(inputs, controls, self.delta, conv_state, ssm_state, cache.rows)
