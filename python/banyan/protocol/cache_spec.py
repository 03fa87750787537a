"""What a block keeps of a text from one step to the next. Blocks declare it, and the runner finds the memory."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Full:
    """Every token's KV is kept."""


@dataclass(frozen=True, slots=True)
class Window:
    """A token sees `size` tokens, itself included, so older pages can go."""

    size: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One recurrent state stands for all the tokens so far."""


@dataclass(frozen=True, slots=True)
class Encoder:
    """Cross attention's KV, made from an encoder's output. It takes the slot's first positions, before the text."""


Retention = Full | Window | Snapshot | Encoder


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]  # (kv_heads, head_dim) for each token, or the whole tensor of a Snapshot
    dtype: Literal["kv", "model", "state", "float32"]  # the KV cache's, the model's, the recurrent state's, or fixed


@dataclass(frozen=True, slots=True)
class AttentionTraits:
    """What the choice of an attention kernel depends on, beside the cache's shape."""

    heads: int
    scale: float
    latent_dim: int | None = None  # for MLA: a value is the first so many elements of its key
    soft_cap: bool = False
    sinks: bool = False
    bias: bool = False
    causal: bool = True
    bidirectional_images: bool = False  # an image's tokens also see its later ones
    expanded_dims: tuple[int, int] | None = None  # for MLA: the widths of a head's own key and value


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """One block's cache, with the heads that this rank holds."""

    tensors: tuple[TensorSpec, ...]  # k and v, or one latent, or conv and ssm
    retention: Retention
    attention: AttentionTraits | None = None
    shares: int | None = None  # the index of the block's cache whose tensors it uses, in place of its own
    input_widths: tuple[int, ...] = ()  # a recurrent layer keeps inputs of these widths for each unverified draft


def kv_cache_spec(
    kv_heads: int, head_dim: int, attention: AttentionTraits, window: int | None = None, shares: int | None = None
) -> CacheSpec:
    names = ("k", "v") if attention.latent_dim is None else ("latent",)
    tensors = tuple(TensorSpec(name, (kv_heads, head_dim), "kv") for name in names)
    retention = Full() if window is None else Window(window)
    return CacheSpec(tensors, retention, attention, shares)
