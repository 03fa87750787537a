"""Our paged attention, behind transformers' attention interface. A step is one sequence of all its tokens."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from banyan.layers.forward_batch import ForwardBatch
from banyan_kernel.weights import narrowed

NAME = "banyan"


@dataclass(frozen=True)
class Mask:
    """Travels through the model in place of a mask tensor."""

    window: int | None

    def __getitem__(self, _: object) -> "Mask":
        """A model that shares KV slices its mask for the tokens whose logits it wants, which here is all of them."""
        return self


class Call(NamedTuple):
    """What one layer asked for."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    plain: bool
    source: int | None  # the earlier layer whose keys and values it was handed


@dataclass
class Step:
    """Layers are numbered by the order of their calls. Without `caches`, the calls are only recorded."""

    calls: list[Call] = field(default_factory=list)
    caches: Iterator[tuple[Call, tuple[ForwardBatch, Tensor, Tensor]]] | None = None  # for the calls still to come
    handed: list[tuple[Tensor, Tensor, int | None]] = field(default_factory=list)  # keys, values and window


STEP: ContextVar[Step] = ContextVar("step")  # not an argument, since some models drop those that they do not know


def _mask(local_size: int | None = None, **_: Any) -> Mask:
    return Mask(local_size)


def _attend(
    module: object, q: Tensor, k: Tensor, v: Tensor, attention_mask: Mask | None, *,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, the values' head_dim]."""
    if not isinstance(attention_mask, Mask):
        raise TypeError("it builds its own attention mask")
    step, q, window = STEP.get(), q[0].transpose(0, 1), attention_mask.window
    head_dim, value_dim = q.shape[2], v.shape[3]
    scale = head_dim**-0.5 if scaling is None else scaling
    if step.caches is None:
        same = (keys is k and values is v and reach == window for keys, values, reach in step.handed)
        source = next((layer for layer, found in enumerate(same) if found), None)
        plain = softcap is None and s_aux is None
        step.calls.append(Call(q.shape[1], k.shape[1], head_dim, scale, window, plain, source))
        step.handed.append((k, v, window))
        return q.new_zeros(1, *q.shape[:2], value_dim), None
    call, (batch, keys, values) = next(step.caches)
    if call.source is None:
        page, offset = batch.kv_addresses // keys.shape[2], batch.kv_addresses % keys.shape[2]
        keys[page, :, offset] = narrowed(k[0].transpose(0, 1), keys.dtype)
        padded = F.pad(v[0].transpose(0, 1), (0, head_dim - value_dim))  # pages have one width
        values[page, :, offset] = narrowed(padded, keys.dtype)
    q = q if keys.itemsize == 1 else q.to(keys.dtype)
    attended = batch.attend(q.contiguous(), keys, values, scale, window, cap=softcap, sinks=s_aux)
    return attended[None, :, :, :value_dim].contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
