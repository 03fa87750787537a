"""A rank's parallel context: the groups that it belongs to, and their collectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from banyan.settings.config import ParallelConfig

# torch 2.13 renamed both.
_gather = vars(dist).get("all_gather_single", dist.all_gather_into_tensor)
_scatter_sum = vars(dist).get("reduce_scatter_single", dist.reduce_scatter_tensor)

Finish = Callable[[], Tensor]
"""Gives a collective's result. Under NCCL it is the stream that waits, and not the host."""


@dataclass(frozen=True, eq=False)
class Group:
    """Its members make the same calls in the same order, on contiguous tensors. A group of one does nothing."""

    rank: int = 0
    size: int = 1
    members: tuple[int, ...] = (0,)  # their ranks in the world
    handle: Any = None
    on_host: bool = False  # gloo, which gets copies of a GPU's tensors

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
        return self._run(lambda y: dist.all_reduce(y, group=self.handle), x)

    def share(self, x: Tensor) -> Tensor:
        """Broadcast: overwrites x with the first member's."""
        return self._run(lambda y: dist.broadcast(y, self.members[0], self.handle), x)

    def most(self, values: list[int]) -> list[int]:
        """All-reduce with max. The host waits, so this is for a group on gloo."""
        return self._run(lambda y: dist.all_reduce(y, dist.ReduceOp.MAX, self.handle), torch.tensor(values)).tolist()

    def gather(self, x: Tensor, aside: bool = False) -> Finish:
        """All-gather of every member's rows. `aside` lets other work run until the result is asked for."""
        return self._start(_gather, len(x) * self.size, x, aside)

    def scatter_sum(self, x: Tensor, aside: bool = False) -> Finish:
        """Reduce-scatter: this member's share of the rows of the sum."""
        return self._start(_scatter_sum, len(x) // self.size, x, aside)

    def send(self, x: Tensor, to: int) -> Any:
        """Sends a copy. The result has to be kept until its `wait` has been called."""
        return dist.isend(x.to("cpu" if self.on_host else x.device, copy=True), self.members[to], self.handle)

    def receive(self, x: Tensor, source: int) -> None:
        self._run(lambda y: dist.recv(y, self.members[source], self.handle), x)

    def _run(self, collective: Callable[[Tensor], object], x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        operand = x.cpu() if self.on_host else x
        collective(operand)
        return x if operand is x else x.copy_(operand)

    def _start(self, collective: Callable[..., Any], rows: int, x: Tensor, aside: bool) -> Finish:
        if self.size == 1:
            return lambda: x
        source = x.cpu() if self.on_host else x
        result = source.new_empty(rows, *x.shape[1:])
        work = collective(result, source, group=self.handle, async_op=aside)

        def finish() -> Tensor:
            if work is not None:
                work.wait()
            return result.to(x.device)

        return finish


@dataclass(frozen=True, eq=False)
class ParallelContext:
    """The groups of one rank. Each is numbered in the order of its members' shares."""

    sizes: ParallelConfig = ParallelConfig()
    tensor: Group = Group()  # TP: the ranks of its pipeline stage, which split the feed-forward weights
    attention: Group = Group()  # attention TP: the TP ranks with its requests, which split heads and vocabulary
    peers: Group = Group()  # attention DP: the TP ranks with its heads, and other requests
    hosts: Group = Group()  # the TP group again, on gloo, if there is attention DP
    stages: Group = Group()  # PP: the ranks that have its shard of the other layers

    @property
    def rank(self) -> int:
        """A number that the ranks with the same share have on all servers of the same sizes."""
        return self.stages.rank * self.tensor.size + self.tensor.rank

    @property
    def embeds(self) -> bool:
        return self.stages.rank == 0

    @property
    def samples(self) -> bool:
        return self.stages.rank == self.stages.size - 1

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its collectives."""
        return not self.tensor.on_host

    @property
    def narrows(self) -> bool:
        """Whether its last layer may drop the tokens that need no logits."""
        return self.samples and self.peers.size == 1 and not self.sizes.enable_sp_layernorm


ALONE = ParallelContext()
