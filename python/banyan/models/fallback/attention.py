"""Our paged attention, behind transformers' attention interface. A step is one sequence of all its tokens.

Layers are numbered by the order of their calls.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from banyan.layers.forward_batch import KVCache
from banyan.protocol.cache_spec import AttentionTraits, CacheSpec, kv_cache_spec
from banyan_kernel.weights import narrowed

ATTENTION_NAME = "banyan"


@dataclass(frozen=True)
class Mask:
    """Travels through the model in place of a mask tensor."""

    window: int | None

    def __getitem__(self, _: object) -> "Mask":
        """A model that shares KV slices its mask for the tokens whose logits it wants, which here is all of them."""
        return self


@dataclass(frozen=True)
class AttentionCall:
    """What one layer asks for."""

    q: Tensor  # [tokens, heads, head_dim]
    k: Tensor  # [1, KV heads, tokens, head_dim], the very tensor that the layer passed
    v: Tensor  # likewise, and perhaps narrower
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None

    def shares_kv_with(self, other: "AttentionCall") -> bool:
        return self.k is other.k and self.v is other.v and self.window == other.window


class Survey:
    """A step that computes no attention, and finds out which cache each layer needs."""

    def __init__(self) -> None:
        self.specs: list[CacheSpec] = []
        self._calls: list[AttentionCall] = []

    def attend(self, call: AttentionCall) -> Tensor:
        tokens, heads, head_dim = call.q.shape
        kv_heads = call.k.shape[1]
        kv_source = next((layer for layer, earlier in enumerate(self._calls) if call.shares_kv_with(earlier)), None)
        traits = AttentionTraits(heads, call.scale, soft_cap=call.soft_cap is not None, sinks=call.sinks is not None)
        self.specs.append(kv_cache_spec(kv_heads, head_dim, traits, call.window, shares=kv_source))
        self._calls.append(call)
        return call.q.new_zeros(tokens, heads, call.v.shape[3])


@dataclass(frozen=True)
class PagedStep:
    caches: Iterator[tuple[CacheSpec, KVCache]]  # of the layers still to come

    def attend(self, call: AttentionCall) -> Tensor:
        spec, cache = next(self.caches)
        if spec.shares is None:
            _store(call.k, cache.keys, cache.addresses)
            _store(call.v, cache.values, cache.addresses)
        is_fp8_cache = cache.keys.itemsize == 1
        q = call.q if is_fp8_cache else call.q.to(cache.keys.dtype)
        attended = cache.attend(
            q.contiguous(), cache.keys, cache.values, call.scale, call.window, cap=call.soft_cap, sinks=call.sinks
        )
        value_dim = call.v.shape[3]
        return attended[:, :, :value_dim].contiguous()


# The step is not an argument of the forward pass, since some models drop the arguments that they do not know.
CURRENT_STEP: ContextVar[Survey | PagedStep] = ContextVar("step")


def _store(states: Tensor, pages: Tensor, addresses: Tensor) -> None:
    """Writes keys or values. Pages have one width, so narrower values are padded."""
    _, _, page_size, width = pages.shape
    by_token = states[0].transpose(0, 1)
    if by_token.shape[2] < width:
        by_token = F.pad(by_token, (0, width - by_token.shape[2]))
    pages[addresses // page_size, :, addresses % page_size] = narrowed(by_token, pages.dtype)


def _mask(local_size: int | None = None, **_: Any) -> Mask:
    return Mask(local_size)


def _attend(
    module: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Mask | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, the values' head_dim]."""
    if not isinstance(attention_mask, Mask):
        raise TypeError("it builds its own attention mask")
    call = AttentionCall(
        q=q[0].transpose(0, 1),
        k=k,
        v=v,
        scale=q.shape[3] ** -0.5 if scaling is None else scaling,
        window=attention_mask.window,
        soft_cap=softcap,
        sinks=s_aux,
    )
    return CURRENT_STEP.get().attend(call)[None], None


AttentionInterface.register(ATTENTION_NAME, _attend)
AttentionMaskInterface.register(ATTENTION_NAME, _mask)
