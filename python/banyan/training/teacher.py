"""Runs the served decoder over whole samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, KVCache, LayerCache, StateCache
from banyan.models.transformer import Transformer
from banyan.protocol.cache_spec import CacheSpec, Snapshot
from banyan.training.attention import attend
from banyan_kernel import plan_state_rows, take_rows
from banyan_kernel.mla import Expansion, project_heads
from banyan_kernel.state_rows import ROUTE_COLUMNS, Route
from banyan_kernel.states import PagedState


@dataclass(frozen=True)
class Lesson:
    """The target's hidden states. Each tensor is [rows, width, hidden]."""

    tapped: list[Tensor]
    final: Tensor  # after the last norm


@torch.no_grad()
def teach(target: Transformer, tokens: Tensor, taps: tuple[int, ...]) -> Lesson:
    rows, width = tokens.shape
    spec = target.spec
    addresses = torch.arange(rows * width, dtype=torch.int32, device=tokens.device)
    positions = (addresses % width).clamp(max=spec.context_length - 1)  # only padding lies past the context
    caches: dict[int, LayerCache] = {}
    caches |= _scratch_pages(target, rows, width, addresses)
    caches |= _unkept_states(target, rows, width)
    tapped = {layer: target.embedding.new_empty(rows * width, spec.hidden_size) for layer in taps}
    stream = target.forward(ForwardBatch(tokens.flatten(), positions, caches, taps=tapped))
    final = target.final_states(take_rows(stream))
    return Lesson([tapped[layer].view(rows, width, -1) for layer in taps], final.view(rows, width, -1))


def _scratch_pages(target: Transformer, rows: int, width: int, addresses: Tensor) -> dict[int, KVCache]:
    """A row is one page. Layers of one shape take turns with the same pages, unless later layers share their KV."""
    shared = {cache.shares for cache in target.caches}
    pages: dict[object, Tensor] = {}
    caches = {}
    for index, cache in enumerate(target.caches):
        if cache.attention is None:
            continue
        kv_heads, head_dim = cache.tensors[0].shape
        owner = index if cache.shares is None else cache.shares
        key = owner if owner in shared else (kv_heads, head_dim)
        if key not in pages:
            pages[key] = target.embedding.new_empty(2, rows, kv_heads, width, head_dim)
        keys, values = pages[key]
        caches[index] = KVCache(keys, values, addresses, _attend_to_pages)
    return caches


def _unkept_states(target: Transformer, rows: int, width: int) -> dict[int, StateCache]:
    """Each row starts from zeros and leaves its state nowhere, since its route has neither a source nor a target."""
    recurrent = {index: cache for index, cache in enumerate(target.caches) if isinstance(cache.retention, Snapshot)}
    if not recurrent:
        return {}
    device = target.embedding.device
    routes = torch.zeros(rows, ROUTE_COLUMNS, dtype=torch.int32, device=device)
    routes[:, Route.FIRST_TOKEN] = torch.arange(rows, device=device) * width
    routes[:, Route.LENGTH] = width
    state_rows = plan_state_rows(routes, rows * width, max_row_tokens=width)

    # The kernels take their sizes from a pool, so each tensor has one of a single page.
    page_list = routes.new_zeros(1)
    tensors: dict[CacheSpec, list[PagedState]] = {}
    for cache in set(recurrent.values()):
        tensors[cache] = []
        for tensor in cache.tensors:
            dtype = target.dtype if tensor.dtype == "model" else torch.float32
            pool = torch.zeros(1, 1, math.prod(tensor.shape), dtype=dtype, device=device)
            tensors[cache].append(PagedState(pool, page_list, offset=0, shape=tensor.shape))
    return {index: StateCache(tensors[cache], state_rows) for index, cache in recurrent.items()}


def _attend_to_pages(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None,
    *, cap: float | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
    gates: Tensor | None = None, expansion: Expansion | None = None,
) -> Tensor:  # fmt: skip
    attended = _attend_to_rows(q, keys, values, scale, window, cap, sinks)
    if gates is not None:
        attended *= gates
    return attended if expansion is None else project_heads(attended.contiguous(), expansion.to_values.mT)


def _attend_to_rows(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    rows, _, width, _ = keys.shape
    if cap or sinks is not None:  # torch's fused attention has neither
        each_row = zip(q.split(width), keys, values)
        return torch.cat([_attend_by_hand(*row, scale, window, cap, sinks) for row in each_row])
    visible = None
    if window is not None and window < width:
        visible = q.new_ones(width, width, dtype=torch.bool).tril().triu(1 - window)
    by_row = q.unflatten(0, (rows, width)).transpose(1, 2)
    return attend(by_row, keys, values, scale, visible).flatten(0, 1).contiguous()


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
