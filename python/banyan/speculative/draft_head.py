"""What the drafter asks of a head, be it EAGLE's, the model's own MTP layer or Gemma 4's assistant."""

from typing import Protocol

from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.parameters import Parameters
from banyan.layers.sharding import ShardedLinear
from banyan.models.transformer import Transformer
from banyan.protocol.cache_spec import CacheSpec
from banyan_kernel import Residual


class DraftHead(Protocol):
    """Goes from a token's state and the next token to that token's state."""

    target: Transformer
    parameters: Parameters  # its own
    caches: list[CacheSpec]  # either one of its own, or some whose `shares` are the target's
    hidden_size: int  # of its states
    taps: tuple[int, ...]  # the target's layers whose input it reads. One past the last is the target's output.
    vocabulary: Tensor  # int32: the token id of each column of logits
    output: ShardedLinear  # makes those logits. If it is the target's, a cheaper copy may take its place.

    def states(self, tapped: list[Tensor]) -> Tensor:
        """The states of tokens that the target has computed."""

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        """Stores the KV of each state with the token after it. Only a head with a cache of its own is asked to."""

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        """The logits that follow the batch's tokens, and those tokens' states. `states` may be overwritten."""


def own_cache(head: DraftHead) -> CacheSpec | None:
    """None for a head that attends over the target's KV."""
    return next((cache for cache in head.caches if cache.shares is None), None)
