"""What every mixer has: a spec that builds it, and one way to be called."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, runtime_checkable

from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.parameters import Parameters
from banyan.protocol.cache_spec import CacheSpec
from banyan.settings.config import ParallelConfig
from banyan_kernel.fusion import Accumulator, Normed


class Mixer(Protocol):
    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        """Adds its result for x to `output`, which is usually x's own stream. Its cache is updated on the way."""


@runtime_checkable
class StoresKV(Protocol):
    def store(self, x: Tensor | Normed, batch: ForwardBatch) -> Tensor:
        """Only stores the tokens' KV, which is all that a draft head needs for accepted tokens."""


@runtime_checkable
class StoresEncoded(Protocol):
    def store_encoded(self, vectors: Tensor, batch: ForwardBatch) -> None:
        """Stores cross attention's KV for an encoder's output."""


@runtime_checkable
class Commits(Protocol):
    def commit(self, cache: StateCache) -> None:
        """Takes a recurrent state past the accepted drafts, from the inputs that the forward pass kept."""


@dataclass(frozen=True)
class MixerSite:
    """Where in a model a mixer is built."""

    name: str  # the module that its weights are under, such as model.layers.3.self_attn
    hidden_size: int
    norm_eps: float
    parameters: Parameters
    cache_index: int = 0  # of its cache in a batch, if it has one
    held_layer: int = 0  # the number of its layer among this rank's
    layer_norms: bool = False  # the block's norms are these, and not RMS norms


class Split(NamedTuple):
    """Things of a mixer's that ranks must divide."""

    size: int
    what: str
    ranks: int
    evenly: bool = True  # otherwise each rank only needs one at least

    @property
    def divides(self) -> bool:
        return self.size % self.ranks == 0 if self.evenly else self.size >= self.ranks


class MixerSpec(ABC):
    """A mixer's sizes, without its weights. Subclasses are frozen dataclasses."""

    @abstractmethod
    def build(self, site: MixerSite) -> Mixer:
        """Allocates this rank's shard of the weights."""

    @abstractmethod
    def splits(self, sizes: ParallelConfig) -> Iterator[Split]: ...

    def held(self, parallel: ParallelContext) -> Self:
        """With only a rank's own heads."""
        return self

    @property
    def cache(self) -> CacheSpec | None:
        return None

    @property
    def activation_width(self) -> int:
        """That of an MLP whose activations take as much memory. Attention's is counted from its cache instead."""
        return 0

    @property
    def top_k(self) -> int:
        """How many routed experts a token runs."""
        return 0
