"""What layers keep of a text from one step to the next."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers whose KV rows have one shape, and that share one page table."""

    layers: int
    kv_heads: int
    head_dim: int
    latent: bool = False  # a value is the first part of its key, and is not stored again
    window: int | None = None  # a token sees this many, so older pages can go

    @property
    def planes(self) -> int:
        return 1 if self.latent else 2


@dataclass(frozen=True, slots=True)
class StateGroup:
    """Recurrent layers. A page holds what all of them keep of one text, however long it is."""

    layers: int
    recent: tuple[int, ...]  # the shape of a layer's last inputs, in the model's dtype
    state: tuple[int, ...]  # and of its state, in float32


LayerCache = CacheGroup | StateGroup | int
"""What one layer stores, as a group of one, or the earlier layer whose KV it reads in place of storing any."""
