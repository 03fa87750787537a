"""Reads a matmul's pieces from their sources, for one expert or for several at once.

A checkpoint may have 100,000 small tensors of experts. One at a time, they would cost more in Python and in launches
than in bytes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from banyan.layers.parameters import Matrix
from banyan.weights.copy import Reader, Region
from banyan.weights.files import Stored
from banyan.weights.quant.encoded import Encoded, Source


class Found(NamedTuple):
    """Where a piece lies in a source."""

    source: Source
    expert: int | None = None  # if the source is a stack
    row: int = 0


def stored_alike(pieces: list[Found]) -> bool:
    """Whether one piece of several experts can be read as a stack."""
    first = _storage(pieces[0])
    return first is not None and all(_storage(piece) == first for piece in pieces[1:])


def _storage(piece: Found) -> list[object] | None:
    """All that decides how a piece is read, but for where its bytes are. None if it has to be read alone."""
    source = piece.source
    if isinstance(source, Encoded) and not (source.reads_stacks and source.order is None):
        return None
    fields = vars(source).values() if isinstance(source, Encoded) else [source]
    return [type(source), piece.row, *(field.form if isinstance(field, Stored) else field for field in fields)]


class PieceReader:
    """Reads for one job, and keeps the last tensor that had to be read whole."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._laid_out: Callable[[Stored], Stored] = functools.lru_cache(1)(reader.laid_out)

    def read(self, piece: Found, region: Region) -> Tensor | Matrix:
        def fetch(stored: Stored, *inner: slice) -> Tensor:
            return self._reader.fetch([self._readable(stored, piece)], inner)[0]

        return piece.source.read(fetch, *region) if isinstance(piece.source, Encoded) else fetch(piece.source, *region)

    def read_stack(self, pieces: list[Found], region: Region) -> Tensor | Matrix:
        """Of quantized pieces that are `stored_alike`. The first decodes them all, as if it were a stack."""
        first = pieces[0].source
        assert isinstance(first, Encoded)

        def fetch(stored: Stored, *inner: slice) -> Tensor:
            field = next(name for name, value in vars(first).items() if value is stored)
            return self._reader.fetch([self._readable(vars(piece.source)[field], piece) for piece in pieces], inner)

        return first.read(fetch, *region)

    def _readable(self, stored: Stored, piece: Found) -> Stored:
        """The piece's expert in one of its source's tensors, in our layout."""
        if stored.relayouts:
            stored = self._laid_out(stored)
        return stored.entry(piece.expert)
