"""Which shard of a block's weights a rank holds, and the collectives that make the ranks' results whole.

A block's first matmul is split along its outputs and its last along its inputs, so each rank ends with a partial sum.
With one rank nothing is wrapped, and every shard is whole.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.distributed.groups import Group, ParallelContext
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import Shard
from banyan.layers.linear import Linear
from banyan.protocol.sizes import cdiv, round_up
from banyan_kernel import Epilogue, Normed, Residual, norm, take_rows
from banyan_kernel.fusion import Accumulator, Deferred, Input
from banyan_kernel.prologue import evaluate

VOCABULARY_TILE = 128


class ShardedLinear(Protocol):
    """A Linear, perhaps with a collective. Its weights are this rank's."""

    @property
    def weight(self) -> Any: ...
    @property
    def matrix(self) -> Tensor: ...
    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor: ...


def share(count: int, rank: int, ranks: int, width: int = 1) -> Shard:
    """Of `count` things, each `width` wide. If there are fewer of them than ranks, neighbours hold the same one."""
    first = rank * count // ranks
    return Shard(first * width, (first + max(count // ranks, 1)) * width, count * width)


def heads(parallel: ParallelContext, count: int, width: int = 1) -> Shard:
    return share(count, parallel.attention.rank, parallel.attention.size, width)


def share_in_blocks(width: int, rank: int, ranks: int, block: int) -> Shard:
    """Of columns that are quantized in blocks, whose size is a power of two.

    No share begins inside one block and ends in another, so each stays quantized. The first ranks take the blocks that
    are left over. Where there are fewer blocks than ranks, they are cut into equal parts.
    """
    while cdiv(width, block) < ranks:
        block //= 2
    each, left_over = divmod(cdiv(width, block), ranks)
    start = rank * each + min(rank, left_over)
    stop = start + each + (rank < left_over)
    return Shard(start * block, min(stop * block, width), width)


def columns(parallel: ParallelContext, width: int, block: int) -> Shard:
    """Of a dense feed-forward block."""
    return share_in_blocks(width, parallel.tensor.rank, parallel.tensor.size, block)


def experts(parallel: ParallelContext, count: int, width: int, block: int) -> tuple[Shard, Shard]:
    """A rank's experts, and its columns of each."""
    sets = parallel.sizes.expert_sets
    ranks_per_set = parallel.tensor.size // sets
    own_set, rank_in_set = divmod(parallel.tensor.rank, ranks_per_set)
    return share(count, own_set, sets), share_in_blocks(width, rank_in_set, ranks_per_set, block)


def vocabulary(parallel: ParallelContext, size: int) -> Shard:
    """Any size will do: the shares are equal and aligned, and the last ones overlap those before."""
    each = min(size, round_up(cdiv(size, parallel.attention.size), VOCABULARY_TILE))
    start = min(parallel.attention.rank * each, size - each)
    return Shard(start, start + each, size)


class Collectives:
    """The ranks that split a block. Those `apart` hold different tokens of the stream, and those `alike` the same."""

    def __init__(self, apart: Group, alike: Group) -> None:
        self.apart = apart
        self.alike = alike
        self.size = apart.size * alike.size
        self._tokens: int | None = None  # of the step that was dealt last

    def deal(self, x: Tensor) -> Tensor:
        """This rank's stretch of a step's tokens."""
        self._tokens = len(x)
        return self._padded(x).chunk(self.apart.size)[self.apart.rank].clone()

    def gather(self, x: Tensor) -> Tensor:
        return x if self.apart.size == 1 else self.apart.gather(x)()[: self._tokens]

    def reduce(self, partial: Tensor) -> Tensor:
        return self.alike.sum(self.apart.scatter_sum(self._padded(partial))())

    def _padded(self, x: Tensor) -> Tensor:
        missing = round_up(len(x), self.apart.size) - len(x)
        return F.pad(x, (0, 0, 0, missing)) if missing else x

    def entering(self, linear: Linear) -> ShardedLinear:
        """Wraps the first matmul of an attention block."""
        return linear if self.apart.size == 1 else _Entering(linear, self)

    def leaving(self, linear: Linear) -> ShardedLinear:
        """Wraps the last matmul of an attention block. Only the first rank adds its bias."""
        if self.apart.rank or self.alike.rank:
            linear.bias = None
        return linear if self.size == 1 else _Leaving(linear, self)


@functools.cache
def around_attention(parallel: ParallelContext) -> Collectives:
    return (
        Collectives(parallel.tensor, Group())
        if parallel.sizes.enable_sp_layernorm
        else Collectives(Group(), parallel.attention)
    )


def around_feed_forward(parallel: ParallelContext) -> Collectives:
    if parallel.peers.size > 1:
        return Collectives(parallel.peers, parallel.attention)
    return around_attention(parallel)


def _add(stream: Epilogue | Deferred, output: Tensor) -> Tensor:
    if isinstance(stream, Accumulator):
        stream.defer(output[None])
    return output


@dataclass(frozen=True)
class _Wrapped:
    linear: Linear

    @property
    def weight(self) -> Any:
        return self.linear.weight

    @property
    def matrix(self) -> Tensor:
        return self.linear.matrix


@dataclass(frozen=True)
class _Entering(_Wrapped):
    collectives: Collectives

    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor:
        return self.linear(self.collectives.gather(evaluate(x)), epilogue)


class _Leaving(_Entering):
    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor:
        return _add(epilogue, self.collectives.reduce(self.linear(x)))


@dataclass(frozen=True)
class _Logits(_Wrapped):
    group: Group
    size: int

    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor:
        own = self.linear(x)
        parts = self.group.gather(own)().chunk(self.group.size)
        each = own.shape[1]
        overlaps = (max(0, (rank + 1) * each - self.size) for rank in range(self.group.size))
        return torch.cat([part[:, overlap:] for part, overlap in zip(parts, overlaps)], 1)


def whole_logits(parallel: ParallelContext, head: Linear, size: int) -> ShardedLinear:
    """For a head that was split by `vocabulary`."""
    return head if parallel.attention.size == 1 else _Logits(head, parallel.attention, size)


@dataclass(frozen=True)
class FeedForward:
    """A feed-forward block whose `partial` gives this rank's part of the output for all ranks' tokens."""

    partial: Callable[[Any], Tensor]
    collectives: Collectives
    routes: bool  # routing folds the norm in, so such a block is given the stream itself
    halves: bool  # two-batch overlap

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Normed)
        collectives = self.collectives
        apart = self.collectives.apart
        if apart.size == 1:
            _add(output, collectives.reduce(self.partial(x)))
            return
        if self.routes:
            x.stream.total = take_rows(x.stream)
            x.stream.pending = None
        own = x.stream.total if self.routes else norm(x)

        def compute(rows: Tensor) -> Tensor:
            return self.partial(replace(x, stream=Residual(rows)) if self.routes else rows)

        if not self.halves or len(own) == 1:
            _add(output, collectives.reduce(compute(collectives.gather(own))))
            return
        # The second half arrives while the first is computed, and the first returns while the second is.
        arriving = [apart.gather(half, aside=True) for half in own.chunk(2)]
        returning = [apart.scatter_sum(compute(arrived()), aside=True) for arrived in arriving]
        _add(output, collectives.alike.sum(torch.cat([returned() for returned in returning])))


def feed_forward(parallel: ParallelContext, partial: Callable[[Any], Tensor], routes: bool) -> FeedForward | None:
    if parallel.tensor.size == 1:
        return None
    return FeedForward(partial, around_feed_forward(parallel), routes, parallel.sizes.enable_two_batch_overlap)
