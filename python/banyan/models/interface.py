"""What the runner needs of a model, be it our own or one of transformers'."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.layers.linear import EmbeddingOrHead
from banyan.layers.lora import Adaptable
from banyan.layers.rope import RopeSpec
from banyan.models.pooling.head import PoolingHead
from banyan.protocol.cache_spec import CacheSpec
from banyan.protocol.capacity import EncoderDecoder
from banyan.settings.compatibility import Feature
from banyan.weights.model_weights import Weights
from banyan_kernel import Residual


class ModelSpec(Protocol):
    """The sizes that buffers are planned from."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def context_length(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def top_k(self) -> int:
        """The most experts that a token runs in a layer."""


class CrossEncoder(Protocol):
    """Makes the KV that a model's cross attention reads."""

    @property
    def about(self) -> EncoderDecoder | None:
        """None if the vectors come from a vision tower, and `encode` is never called."""

    def encode(self, batch: ForwardBatch) -> Tensor:
        """The encoder's output for whole prompts. It may use the batch's caches as scratch."""

    def store(self, vectors: Tensor, batch: ForwardBatch) -> None:
        """Stores each cross-attention block's KV for these vectors, at the addresses of the batch's caches."""


class Model(Protocol):
    dtype: torch.dtype
    embedding: Tensor
    capturable: bool  # in a CUDA graph
    num_layers: int  # on this rank. A tap of that number is the last layer's output.
    reads_segments: bool  # whether it tells the two texts of a pair apart

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def caches(self) -> Sequence[CacheSpec]:
        """Of the whole model, in every pipeline stage, so that all ranks find the same cache groups."""

    @property
    def held_caches(self) -> range:
        """The indices of those that this rank's blocks use."""

    @property
    def traits(self) -> Sequence[Feature]:
        """What the compatibility table needs to know of it."""

    @property
    def cross_encoder(self) -> CrossEncoder | None: ...

    @property
    def pooling(self) -> PoolingHead | None:
        """If it has one, it gives a vector for each text, and no logits."""

    @property
    def weights(self) -> list[Tensor]:
        """All of this rank's."""

    @property
    def checkpoint(self) -> Weights | None:
        """Reads and replaces the weights by their checkpoint's names. None if that cannot be done."""

    @property
    def adaptable(self) -> Sequence[Adaptable]:
        """The matmuls that can take a LoRA delta."""

    @property
    def readout(self) -> EmbeddingOrHead | None:
        """The one among them that makes the logits."""

    @property
    def rope(self) -> RopeSpec | None:
        """What M-RoPE builds its table from. None if the model takes no table from a batch."""

    def forward(self, batch: ForwardBatch) -> Residual:
        """A state for each wanted token. The batch's caches are updated on the way."""

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        """Takes the recurrent blocks' states past the accepted drafts, from the inputs that the forward pass kept."""

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head reads, from rows of those states."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], from rows of those states."""
