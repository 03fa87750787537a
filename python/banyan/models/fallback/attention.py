"""Our paged attention, behind transformers' attention interface. A step is one sequence of all its tokens."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from banyan.layers.forward_batch import KVCache
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan_kernel.weights import narrowed

NAME = "banyan"


@dataclass(frozen=True)
class Mask:
    """Travels through the model in place of a mask tensor."""

    window: int | None

    def __getitem__(self, _: object) -> "Mask":
        """A model that shares KV slices its mask for the tokens whose logits it wants, which here is all of them."""
        return self


@dataclass
class AttentionCalls:
    """Layers are numbered by the order of their calls. Without `caches`, the calls are only recorded."""

    calls: list[CacheSpec] = field(default_factory=list)
    caches: Iterator[tuple[CacheSpec, KVCache]] | None = None  # for the calls still to come
    handed: list[tuple[Tensor, Tensor, int | None]] = field(default_factory=list)  # keys, values and window


STEP: ContextVar[AttentionCalls] = ContextVar(
    "step"
)  # not an argument, since some models drop those that they do not know


def _mask(local_size: int | None = None, **_: Any) -> Mask:
    return Mask(local_size)


def _attend(
    module: object, q: Tensor, k: Tensor, v: Tensor, attention_mask: Mask | None, *,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, the values' head_dim]."""
    if not isinstance(attention_mask, Mask):
        raise TypeError("it builds its own attention mask")
    step = STEP.get()
    q = q[0].transpose(0, 1)
    window = attention_mask.window
    head_dim = q.shape[2]
    value_dim = v.shape[3]
    scale = head_dim**-0.5 if scaling is None else scaling
    if step.caches is None:
        same = (keys is k and values is v and reach == window for keys, values, reach in step.handed)
        source = next((layer for layer, found in enumerate(same) if found), None)
        traits = AttentionTraits(q.shape[1], scale, soft_cap=softcap is not None, sinks=s_aux is not None)
        step.calls.append(kv_cache_spec(k.shape[1], head_dim, traits, window, shares=source))
        step.handed.append((k, v, window))
        return q.new_zeros(1, *q.shape[:2], value_dim), None
    call, cache = next(step.caches)
    keys = cache.keys
    values = cache.values
    if call.shares is None:
        page = cache.addresses // keys.shape[2]
        offset = cache.addresses % keys.shape[2]
        keys[page, :, offset] = narrowed(k[0].transpose(0, 1), keys.dtype)
        padded = F.pad(v[0].transpose(0, 1), (0, head_dim - value_dim))  # pages have one width
        values[page, :, offset] = narrowed(padded, keys.dtype)
    q = q if keys.itemsize == 1 else q.to(keys.dtype)
    attended = cache.attend(q.contiguous(), keys, values, scale, window, cap=softcap, sinks=s_aux)
    return attended[None, :, :, :value_dim].contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
