"""Where a matmul's weights lie in a checkpoint. Formats, adapters and updates all read this one description."""

from dataclasses import dataclass
from typing import NamedTuple, Self


class Shard(NamedTuple):
    """The stretch of a dimension of `whole` entries that this rank holds."""

    start: int
    stop: int
    whole: int

    @classmethod
    def of(cls, size: "int | Self") -> Self:
        return cls(0, size, size) if isinstance(size, int) else size

    @property
    def size(self) -> int:
        return self.stop - self.start

    def within(self, offset: int = 0) -> slice:
        """Its entries, in a dimension where the whole begins at `offset`."""
        return slice(offset + self.start, offset + self.stop)


Dimension = int | Shard | list[int | Shard]
"""A list is several wholes laid end to end, as gate and up are, with a shard of each."""


@dataclass(frozen=True)
class MatmulLayout:
    pieces: dict[str, Shard]  # the modules that the matmul fuses, in order, each with its outputs
    inputs: Shard
    whole: str | None = None  # the module's name in checkpoints that hold the pieces fused
