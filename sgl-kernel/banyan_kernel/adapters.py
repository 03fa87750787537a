"""How LoRA adapters lie on the device, as the kernels read them."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

BAND = 16  # ranks. An adapter fills a whole number of bands, and costs only those.


class LoraChoice(IntEnum):
    """The columns of an int32 matrix that has a row for each token."""

    LORA_SLOT = 0  # where its adapter lies in the bank
    BANDS = 1  # that the adapter fills; 0 for a token that has none


class LoraBank(NamedTuple):
    """One linear layer's share of the resident adapters. Both tensors are finite, and contiguous within a band.

    `down` is LoRA's A and `up` its B. A piece is one of the projections that a layer fuses, such as q, k or v.
    A token's outputs in a piece gain x @ down[slot, band, piece].T @ up[slot, band], for each of its bands.
    For experts, both tensors have a dimension of experts after the bands, and the same strides before it.
    """

    down: Tensor  # [LoRA slots, bands, pieces, BAND, inputs]
    up: Tensor  # [LoRA slots, bands, BAND, outputs], scaled
    edges: Tensor  # [pieces + 1] int32: where each piece's outputs begin, and where the last one's end
    widths: tuple[int, ...]  # of the pieces
