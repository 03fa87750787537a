"""What kind of attention a cache group needs."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class AttentionVariant:
    """All that the choice of a kernel depends on. A flag is set if any layer of the group uses the feature."""

    device: torch.device
    dtype: torch.dtype  # of the queries
    kv_dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    latent_dim: int | None = None  # for MLA: a value is the first so many elements of its key
    expanded_dims: tuple[int, int] | None = None  # for MLA: the widths of a head's own key and value
    window: bool = False
    soft_cap: bool = False
    sinks: bool = False
    bias: bool = False
