"""How low-rank adapters lie on the device, as the kernels read them."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

BAND = 16  # ranks. An adapter fills a whole number of bands, and costs only those.


class Choice(IntEnum):
    """The columns of an int32 matrix that has a row for each token."""

    PLACE = 0  # of its adapter
    BANDS = 1  # that the adapter fills; 0 for a token that has none


class Bank(NamedTuple):
    """One product's share of the resident adapters. Both tensors are finite throughout, and contiguous in a band.

    A token's outputs in a piece gain x @ down[place, band, piece].T @ up[place, band], for each of its bands.
    For experts, both tensors have a dimension of those after the bands, and the same strides before it.
    """

    down: Tensor  # [places, bands, pieces, BAND, inputs]
    up: Tensor  # [places, bands, BAND, outputs], scaled
    edges: Tensor  # [pieces + 1] int32: where each piece's outputs begin, and where the last one's end
    widths: tuple[int, ...]  # of the pieces
