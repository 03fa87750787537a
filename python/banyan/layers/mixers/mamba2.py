"""Mamba-2. In place of keys and values, a request has a matrix for each head, and its latest inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.protocol.cache_spec import CacheSpec, Snapshot, TensorSpec
from banyan.settings.config import ParallelConfig
from banyan_kernel import Normed, selective_scan
from banyan_kernel.fusion import Accumulator
from banyan_kernel.mamba2 import Mamba2Weights


@dataclass(frozen=True)
class Mamba2Spec(MixerSpec):
    groups: int  # a group's heads share B and C, and are normed together
    heads_per_group: int
    head_dim: int
    state_size: int
    conv_kernel: int
    conv_bias: bool
    projection_bias: bool

    def build(self, site: MixerSite) -> Mixer:
        return Mamba2(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.groups, "Mamba groups", sizes.tp_size // sizes.attn_dp_size)

    def held(self, parallel: ParallelContext) -> Self:
        return replace(self, groups=sharding.heads(parallel, self.groups).size)

    @property
    def heads(self) -> int:
        return self.groups * self.heads_per_group

    @property
    def channels(self) -> int:
        """Of the convolution: x, B and C together."""
        return self.heads * self.head_dim + 2 * self.groups * self.state_size

    @property
    def activation_width(self) -> int:
        return 2 * self.channels

    @property
    def cache(self) -> CacheSpec:
        conv_state = TensorSpec("conv", (self.conv_kernel - 1, self.channels), "model")
        ssm_state = TensorSpec("ssm", (self.heads, self.state_size, self.head_dim), "state")
        projected_width = self.heads * self.head_dim + self.channels + self.heads
        return CacheSpec((conv_state, ssm_state), Snapshot(), input_widths=(projected_width,))


class Mamba2:
    def __init__(self, spec: Mamba2Spec, site: MixerSite) -> None:
        name = site.name
        parameters = site.parameters
        own = partial(sharding.heads, parameters.parallel, spec.groups)  # of something so wide for each group
        inner = own(spec.heads_per_group * spec.head_dim)
        state = own(spec.state_size)
        heads = own(spec.heads_per_group)

        shards = {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}
        pieces = {f"{name}.in_proj_{piece}": shard for piece, shard in shards.items()}
        in_proj = parameters.linear(pieces, site.hidden_size, spec.projection_bias, whole=f"{name}.in_proj")
        out_proj = parameters.linear({f"{name}.out_proj": site.hidden_size}, inner, spec.projection_bias)
        collectives = sharding.around_attention(parameters.parallel)
        self.in_proj = collectives.entering(in_proj)
        self.output = collectives.leaving(out_proj)
        self._cache_index = site.cache_index
        self._weights = Mamba2Weights(
            conv_weight=parameters.weight(f"{name}.conv1d", [inner, state, state], 1, spec.conv_kernel),
            conv_bias=parameters.tensor(f"{name}.conv1d.bias", [inner, state, state]) if spec.conv_bias else None,
            A_log=parameters.tensor(f"{name}.A_log", heads, dtype=torch.float32),
            dt_bias=parameters.tensor(f"{name}.dt_bias", heads, dtype=torch.float32),
            D=parameters.tensor(f"{name}.D", heads, dtype=torch.float32),
            norm_weight=parameters.weight(f"{name}.norm", inner),
            norm_eps=site.norm_eps,
        )

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        cache = batch.state(self._cache_index)
        projected = self.in_proj(x)
        if cache.kept:
            [kept] = cache.kept.inputs
            torch.index_select(projected, 0, cache.kept.tokens, out=kept)
        self.output(self._scan(projected, cache), output)

    def commit(self, cache: StateCache) -> None:
        assert cache.kept is not None
        [kept] = cache.kept.inputs
        self._scan(kept, cache)

    def _scan(self, projected: Tensor, cache: StateCache) -> Tensor:
        conv_state, ssm_state = cache.tensors
        return selective_scan(projected, self._weights, conv_state, ssm_state, cache.rows)
