"""What the drafter asks of a head, be it EAGLE's or the model's own MTP layer."""

from typing import Protocol

from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.parameters import Parameters
from banyan.layers.sharding import ShardedLinear
from banyan.models.transformer import Transformer
from banyan.protocol.cache_spec import CacheSpec
from banyan_kernel import Residual


class DraftHead(Protocol):
    """Goes from a token's state and the next token to that token's state. Its one cache has the index 0."""

    target: Transformer
    parameters: Parameters  # its own
    cache: CacheSpec
    hidden_size: int
    taps: tuple[int, ...]  # the target's layers whose input it reads. One past the last is the target's output.
    vocabulary: Tensor  # int32: the token id of each column of logits
    output: ShardedLinear  # makes those logits. If it is the target's, a cheaper copy may take its place.

    def states(self, tapped: list[Tensor]) -> Tensor:
        """The states of tokens that the target has computed."""

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        """Stores the KV of each state with the token after it."""

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        """The logits that follow the batch's tokens, and those tokens' states. `states` may be overwritten."""
