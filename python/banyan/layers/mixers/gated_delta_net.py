"""Gated DeltaNet. In place of keys and values, a request has a matrix for each head, and its latest inputs."""

from collections.abc import Iterator, Sequence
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
from banyan_kernel import Normed, gated_delta_rule, norm
from banyan_kernel.fusion import Accumulator
from banyan_kernel.gated_delta_net import (
    MAX_DEFERRED_TOKENS,
    DeferredProjection,
    DeltaNetInputs,
    DeltaNetState,
    DeltaNetWeights,
    KeptInputs,
    pending_width,
)


@dataclass(frozen=True)
class GatedDeltaNetSpec(MixerSpec):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    interleaved: bool  # the checkpoint fuses the projections, and orders their outputs by key head

    def build(self, site: MixerSite) -> Mixer:
        return GatedDeltaNet(self, site)

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.key_heads, "recurrent key heads", sizes.tp_size // sizes.attn_dp_size)

    @property
    def activation_width(self) -> int:
        return 2 * self.channels

    @property
    def group(self) -> int:
        """How many value heads a key head serves."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution: q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def cache(self) -> CacheSpec:
        conv_state = TensorSpec("conv", (self.conv_kernel - 1, self.channels), "model")
        ssm_state = TensorSpec("ssm", (self.value_heads, self.key_dim, self.value_dim), "state")
        pending = TensorSpec("pending", (self.value_heads, pending_width(self.key_dim, self.value_dim)), "float32")
        input_widths = self.channels, 2 * self.value_heads
        return CacheSpec((conv_state, ssm_state, pending), Snapshot(), input_widths=input_widths)

    def held(self, parallel: ParallelContext) -> Self:
        key_heads = sharding.heads(parallel, self.key_heads).size
        return replace(self, key_heads=key_heads, value_heads=key_heads * self.group)


class GatedDeltaNet:
    def __init__(self, spec: GatedDeltaNetSpec, site: MixerSite) -> None:
        name = site.name
        parameters = site.parameters
        parallel = parameters.parallel
        own = partial(sharding.heads, parallel, spec.key_heads)  # of something so wide for each key head
        keys = own(spec.key_dim)
        values = own(spec.group * spec.value_dim)
        heads = own(spec.group)

        def in_proj(pieces: dict[str, Shard], whole: str | None = None) -> Linear:
            named = {f"{name}.in_proj_{piece}": shard for piece, shard in pieces.items()}
            return parameters.linear(named, site.hidden_size, whole=whole and f"{name}.in_proj_{whole}")

        qkv_width = 2 * spec.key_dim + spec.group * spec.value_dim
        if spec.interleaved:
            self.in_proj_qkvz = [in_proj({"qkvz": own(qkv_width + spec.group * spec.value_dim)})]
        elif parallel.attention.size == 1:
            self.in_proj_qkvz = [in_proj({"qkv": own(qkv_width), "z": values})]
        else:  # a rank needs three stretches of the checkpoint's `qkv`
            self.in_proj_qkvz = [in_proj({"q": keys, "k": keys, "v": values}, whole="qkv"), in_proj({"z": values})]
        self.in_proj_ba = in_proj({"ba": own(2 * spec.group)} if spec.interleaved else {"b": heads, "a": heads})
        self.weights = DeltaNetWeights(
            conv_weight=parameters.weight(f"{name}.conv1d", [keys, keys, values], 1, spec.conv_kernel),
            A_log=parameters.tensor(f"{name}.A_log", heads, dtype=torch.float32),
            dt_bias=parameters.tensor(f"{name}.dt_bias", heads, dtype=torch.float32),
            norm_weight=parameters.weight(f"{name}.norm", spec.value_dim),
            norm_eps=site.norm_eps,
        )
        self._around = sharding.around_attention(parallel)
        self.output = self._around.leaving(parameters.linear({f"{name}.out_proj": site.hidden_size}, values))
        self.spec = spec.held(parallel)
        self.cache_index = site.cache_index

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Normed)
        cache = batch.state(self.cache_index)
        state = DeltaNetState(*cache.tensors)
        read = gated_delta_rule(self._project(x), self.weights, state, cache.rows, _kept_inputs(cache))
        self.output(read, output)

    def commit(self, cache: StateCache) -> None:
        kept = _kept_inputs(cache)
        assert kept is not None
        inputs = kept.as_inputs(self.spec.key_heads, self.spec.key_dim)
        gated_delta_rule(inputs, self.weights, DeltaNetState(*cache.tensors), cache.rows)

    def _project(self, x: Normed) -> DeltaNetInputs:
        ba: Tensor | DeferredProjection
        if self._defers_ba(x):
            qkvz = [linear(x) for linear in self.in_proj_qkvz]
            ba = DeferredProjection(x, self.in_proj_ba.matrix)
        else:
            normed = self._around.gather(norm(x))
            qkvz = [linear(normed) for linear in self.in_proj_qkvz]
            ba = self.in_proj_ba(normed)
        q, k, v, z = self._split(qkvz)
        return DeltaNetInputs(q=q, k=k, v=v, z=z, ba=ba, interleaved=self.spec.interleaved)

    def _defers_ba(self, x: Normed) -> bool:
        is_plain = isinstance(self.in_proj_ba.weight, Tensor) and self.in_proj_ba.lora_delta is None
        has_all_tokens = self._around.apart.size == 1
        is_few = len(x.stream.total) <= MAX_DEFERRED_TOKENS
        return is_plain and has_all_tokens and is_few

    def _split(self, qkvz: Sequence[Tensor]) -> Sequence[Tensor]:
        """Views [tokens, key heads, a key head's share] of q, k, v and z. The last may be a product of its own."""
        spec = self.spec
        shares = [spec.key_dim, spec.key_dim, spec.group * spec.value_dim, spec.group * spec.value_dim]
        if spec.interleaved:
            return qkvz[0].unflatten(1, (spec.key_heads, -1)).split(shares, 2)
        widths = [spec.key_heads * share for share in shares]
        q, k, v = qkvz[0][:, : spec.channels].split(widths[:3], 1)
        z = qkvz[-1][:, -widths[3] :]
        return [part.unflatten(1, (spec.key_heads, -1)) for part in (q, k, v, z)]


def _kept_inputs(cache: StateCache) -> KeptInputs | None:
    if cache.kept is None:
        return None
    qkv, ba = cache.kept.inputs
    return KeptInputs(cache.kept.tokens, cache.kept.max_row_tokens, qkv, ba)
