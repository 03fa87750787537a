"""Whether a model divides among the ranks, and which of its layers each pipeline stage runs."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from banyan.layers.mixers.interface import MixerSpec
from banyan.models.spec import TransformerSpec
from banyan.settings.config import ParallelConfig, StartupError

LARGEST_SUGGESTED = 64


def check_sizes(spec: TransformerSpec, sizes: ParallelConfig) -> None:
    mixers = dict.fromkeys(spec.mixers)
    fault = next(_faults(mixers, sizes), None)
    if fault is None:
        return
    advice = []
    for name in "tp_size", "ep_size", "attn_dp_size":
        fitting = []
        for size in range(1, LARGEST_SUGGESTED + 1):
            change: dict[str, Any] = {name: size}
            if _fits(mixers, replace(sizes, **change)):
                fitting.append(str(size))
        if fitting:
            advice.append(f"--{name.replace('_', '-')} may be {', '.join(fitting)}")
    remedy = "; or ".join(advice) or "Start from --tp-size alone, or use --pp-size"
    raise StartupError(f"{fault} With the other sizes as they are, {remedy}.")


def _fits(mixers: Collection[MixerSpec], sizes: ParallelConfig) -> bool:
    nests = sizes.tp_size % sizes.expert_sets == 0 and sizes.tp_size % sizes.attn_dp_size == 0
    return nests and not any(_faults(mixers, sizes))


def _faults(mixers: Collection[MixerSpec], sizes: ParallelConfig) -> Iterator[str]:
    if sizes.expert_sets > 1 and not any(mixer.top_k for mixer in mixers):
        yield "The model has no experts to deal out."
    for mixer in mixers:
        for split in mixer.splits(sizes):
            if not split.divides:
                yield f"The model's {split.size:,} {split.what} do not divide among {split.ranks} ranks."


def stage_layers(spec: TransformerSpec, sizes: ParallelConfig) -> list[range]:
    """The last stage has the head to run as well, so the earlier ones take the layers that are left over."""
    num_layers = len(spec.layers)
    if sizes.pp_size > num_layers:
        raise StartupError(f"The model has {num_layers} layers, so --pp-size may be from 1 to {num_layers}.")
    each, left_over = divmod(num_layers, sizes.pp_size)
    counts = sizes.stage_layers or [each + 1] * left_over + [each] * (sizes.pp_size - left_over)
    if sum(counts) != num_layers:
        raise StartupError(f"--pp-layer-partition adds up to {sum(counts)}, and the model has {num_layers} layers.")
    stages = [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
    if len(stages) > 1:  # an assistant has one, and the KV that it shares is another model's
        _check_shared_kv(spec, stages)
    return stages


def _check_shared_kv(spec: TransformerSpec, stages: list[range]) -> None:
    caches = [(index, block.mixer.cache) for index, layer in enumerate(spec.layers) for block in layer]
    owners = [index for index, cache in caches if cache]  # the layer of each cache index
    sharing = [(index, owners[cache.shares]) for index, cache in caches if cache and cache.shares is not None]
    for reader, source in sharing:
        if not any(reader in stage and source in stage for stage in stages):
            first = min(map(min, sharing))
            last = max(map(max, sharing))
            raise StartupError(
                f"Layer {reader} shares the KV of layer {source}, and they are in different pipeline stages. "
                f"Keep layers {first} to {last} in one stage with --pp-layer-partition, or use --tp-size."
            )
