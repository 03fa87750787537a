"""What the runner asks of a cache group on the device."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from banyan.layers.forward_batch import LayerCache
from banyan.runner.batch import Inputs
from banyan.runner.step import Launch, Step


class Accepted(NamedTuple):
    """What sampling has accepted of a step's drafts."""

    inputs: Inputs
    logit_rows: int
    paths: Tensor  # [rows, nodes]: each row's accepted nodes from the root down, and then -1


class CacheGroup(Protocol):
    @property
    def commits(self) -> bool:
        """Whether `commit` ever has anything to do."""

    def prepare(self, step: Step) -> None:
        """On the host, before the graph: writes the group's page tables, and plans its work list or its routes."""

    def bind(self, launch: Launch) -> Mapping[int, LayerCache]:
        """Inside the graph: what each of the group's blocks is given, by its index among the model's caches."""

    def commit(self, accepted: Accepted) -> None:
        """After sampling, if `prepare` set `step.commits`: keeps what the accepted drafts wrote, and nothing else."""
