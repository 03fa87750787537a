"""What the runner needs of a model, be it our decoder or one of transformers'."""

from typing import Protocol

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.plan import CacheGroup
from banyan_kernel import Residual


class Outline(Protocol):
    """The sizes that buffers and attention are planned from."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def context_length(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def picks(self) -> int:
        """The most experts that a token runs in a layer."""

    @property
    def softmaxes(self) -> list[tuple[float, int | None]]:
        """Each layer's scale and window."""

    @property
    def plain_softmax(self) -> bool:
        """Whether no layer has a soft cap or sinks."""


class Model(Protocol):
    dtype: torch.dtype
    embedding: Tensor
    cache_group: CacheGroup
    capturable: bool  # in a CUDA graph

    @property
    def spec(self) -> Outline: ...

    def forward(self, batch: ForwardBatch) -> Residual:
        """A state for each wanted token. The batch's keys and values are stored on the way."""

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head reads, from rows of those states."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], from rows of those states."""
