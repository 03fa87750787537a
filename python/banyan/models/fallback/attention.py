"""Our paged attention, behind transformers' attention interface. A step is one sequence of all its tokens."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from banyan.layers.forward_batch import Attend

NAME = "banyan"


class Mask(NamedTuple):
    """Travels through the model in place of a mask tensor."""

    window: int | None


class Call(NamedTuple):
    """What one layer asked for."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    plain: bool


@dataclass
class Step:
    """Layers are numbered by the order of their calls. Without `kv`, the calls are only recorded."""

    attend: Attend | None = None
    kv: Tensor | None = None
    addresses: Tensor | None = None
    calls: list[Call] = field(default_factory=list)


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
    step, (q, k, v) = STEP.get(), (x[0].transpose(0, 1) for x in (q, k, v))
    head_dim, value_dim, window = q.shape[2], v.shape[2], attention_mask.window
    scale = head_dim**-0.5 if scaling is None else scaling
    step.calls.append(Call(q.shape[1], k.shape[1], head_dim, scale, window, softcap is None and s_aux is None))
    if step.attend is None or step.kv is None or step.addresses is None:
        return q.new_zeros(1, *q.shape[:2], value_dim), None
    keys, values = step.kv[len(step.calls) - 1]
    page, offset = step.addresses // keys.shape[2], step.addresses % keys.shape[2]
    keys[page, :, offset] = k.to(keys.dtype)
    values[page, :, offset] = F.pad(v, (0, head_dim - value_dim)).to(keys.dtype)  # pages have one width
    attended = step.attend(q.to(keys.dtype).contiguous(), keys, values, scale, window, cap=softcap, sinks=s_aux)
    return attended[None, :, :, :value_dim].contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
