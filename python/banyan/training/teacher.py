"""Runs the served decoder over whole samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.models.transformer import Decoder
from banyan.training.attention import attend
from banyan_kernel import norm


@dataclass(frozen=True)
class Lesson:
    """Each tensor is [rows, width, hidden]."""

    tapped: list[Tensor]
    final: Tensor  # after the last norm


@torch.no_grad()
def teach(target: Decoder, tokens: Tensor, taps: tuple[int, ...]) -> Lesson:
    rows, width = tokens.shape
    spec = target.spec
    addresses = torch.arange(rows * width, dtype=torch.int32, device=tokens.device)
    positions = (addresses % width).clamp(max=spec.context_length - 1)  # only padding lies past the context
    # A row is one page. A layer's keys are read by no other, so the layers of one shape share one layer's room.
    pages = {
        shape: target.embedding.new_empty(2, rows, shape[0], width, shape[1])
        for shape in {cache.tensors[0].shape for cache in target.caches}
    }
    caches = {}
    for index, cache in enumerate(target.caches):
        keys, values = pages[cache.tensors[0].shape]
        caches[index] = KVCache(keys, values, addresses, _attend_to_pages)
    tapped = {layer: target.embedding.new_empty(rows * width, spec.hidden_size) for layer in taps}
    stream = target.forward(ForwardBatch(tokens.flatten(), positions, caches, taps=tapped))
    final = norm(target.norm(stream))
    return Lesson([tapped[layer].view(rows, width, -1) for layer in taps], final.view(rows, width, -1))


def _attend_to_pages(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None,
    *, cap: float | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    rows, _, width, _ = keys.shape
    if cap or sinks is not None:  # torch's fused attention has neither
        return torch.cat(
            [_attend_by_hand(*row, scale, window, cap, sinks) for row in zip(q.split(width), keys, values)]
        )
    visible = None
    if window is not None and window < width:
        visible = q.new_ones(width, width, dtype=torch.bool).tril().triu(1 - window)
    return (
        attend(q.unflatten(0, (rows, width)).transpose(1, 2), keys, values, scale, visible).flatten(0, 1).contiguous()
    )


def _attend_by_hand(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """One row: q is [width, heads, head_dim], and the others are [kv_heads, width, head_dim]."""
    keys, values = (x.repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
    scores = (q.transpose(0, 1) @ keys.mT).float().mul_(scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (window or len(q)))
    log_sums = scores.masked_fill_(~visible, -torch.inf).logsumexp(2, keepdim=True)
    if sinks is not None:
        log_sums = log_sums.logaddexp(sinks.float()[:, None, None])
    return (scores.sub_(log_sums).exp_().to(q.dtype) @ values).transpose(0, 1)
