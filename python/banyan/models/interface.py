"""What the runner needs of a model, be it our decoder or one of transformers'."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from banyan.layers.cache_groups import CacheGroup, LayerCache
from banyan.layers.forward_batch import ForwardBatch
from banyan_kernel import Residual


class ModelSpec(Protocol):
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


@runtime_checkable
class Grouped(Protocol):
    """A model whose layers may differ in what they cache. They take their pages from `ForwardBatch.by_layer`."""

    @property
    def layer_caches(self) -> Sequence[LayerCache]: ...


class Model(Protocol):
    dtype: torch.dtype
    embedding: Tensor
    weights: list[Tensor]  # all of this rank's
    cache_group: CacheGroup  # of all layers, unless it is Grouped and they differ
    capturable: bool  # in a CUDA graph

    @property
    def spec(self) -> ModelSpec: ...

    def forward(self, batch: ForwardBatch) -> Residual:
        """A state for each wanted token. The batch's keys and values are stored on the way."""

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head reads, from rows of those states."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], from rows of those states."""
