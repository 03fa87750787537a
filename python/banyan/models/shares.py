"""Whether a decoder divides among the ranks, and which of its layers a pipeline stage runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from banyan.layers.mixers.attention import AttentionSpec
from banyan.layers.mixers.gated_delta_net import GatedDeltaNetSpec
from banyan.layers.mixers.mlp import MlpSpec
from banyan.layers.mixers.moe import MoeSpec
from banyan.settings.config import ParallelConfig, StartupError
from banyan_kernel.experts import MX_BLOCK

LARGEST_SUGGESTED = 64

Block = AttentionSpec | GatedDeltaNetSpec | MlpSpec | MoeSpec


def check_sizes(blocks: Sequence[Block], sizes: ParallelConfig) -> None:
    if not (fault := next(_faults(blocks, sizes), None)):
        return
    advice = []
    for name in "tp_size", "ep_size", "attn_dp_size":
        changes: list[dict[str, Any]] = [{name: size} for size in range(1, LARGEST_SUGGESTED + 1)]
        tried = (replace(sizes, **change) for change in changes)
        if fitting := [str(getattr(other, name)) for other in tried if _fits(blocks, other)]:
            advice.append(f"--{name.replace('_', '-')} may be {', '.join(fitting)}")
    least = "Start from --tp-size alone, or use --pp-size"
    raise StartupError(f"{fault} With the other sizes as they are, {'; or '.join(advice) or least}.")


def _fits(blocks: Sequence[Block], sizes: ParallelConfig) -> bool:
    nests = sizes.tp_size % sizes.expert_sets == sizes.tp_size % sizes.attn_dp_size == 0
    return nests and not any(_faults(blocks, sizes))


def _faults(blocks: Sequence[Block], sizes: ParallelConfig) -> Iterator[str]:
    ranks, sets, among = sizes.tp_size, sizes.expert_sets, sizes.tp_size // sizes.attn_dp_size

    def divides(count: int, what: str, among: int) -> Iterator[str]:
        if count % among:
            yield f"The model's {count:,} {what} do not divide among {among} ranks."

    if sets > 1 and not any(isinstance(block, MoeSpec) for block in blocks):
        yield "The model has no experts to deal out."
    for block in dict.fromkeys(blocks):
        if isinstance(block, AttentionSpec):
            yield from divides(block.heads, "attention heads", among)
            if among % block.kv_heads:
                yield from divides(block.kv_heads, "KV heads", among)
        elif isinstance(block, GatedDeltaNetSpec):
            yield from divides(block.key_heads, "recurrent key heads", among)
        elif isinstance(block, MlpSpec):
            yield from divides(block.width, "feed-forward columns", ranks)
        else:
            unit, what = (MX_BLOCK, "MXFP4 blocks") if block.mxfp4 else (1, "columns")
            yield from divides(block.experts, "experts", sets)
            yield from divides(block.expert.width // unit, f"{what} of each expert", ranks // sets)
            yield from divides(block.shared.width if block.shared else 0, "columns of the shared expert", ranks)


def stage_layers(layers: int, sizes: ParallelConfig, stage: int) -> range:
    """The last stage has the head to run as well, so the earlier ones take the layers that are left over."""
    stages = sizes.pp_size
    if stages > layers:
        raise StartupError(f"The model has {layers} layers, so --pp-size may be from 1 to {layers}.")
    counts = sizes.stage_layers or [layers // stages + (each < layers % stages) for each in range(stages)]
    if sum(counts) != layers:
        raise StartupError(f"--pp-layer-partition adds up to {sum(counts)}, and the model has {layers} layers.")
    return range(*list(accumulate(counts, initial=0))[stage : stage + 2])
