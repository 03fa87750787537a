"""Attention over a work list. `AttentionBackend.run` says what the arguments mean."""

import torch
from torch import Tensor

from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.sizes import cdiv
from banyan_kernel.slots import MAX_NODES


def attention(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, work: WorkList,
    cap: float | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
    *, gates: Tensor | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    _, kv_heads, _, head_dim = values.shape
    heads = q.shape[1]
    positions = work.positions.tolist()
    part_starts = work.part_starts.tolist()
    skips = torch.zeros_like(work.positions).long() if work.skips is None else work.skips
    skipped = (skips[:, None] >> torch.arange(64, device=q.device) & 1).sum(1)  # these do not count towards a window
    grouped = (q.float() * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
    if out is None:
        out = q.new_zeros(len(q), heads, head_dim)
    partials = q.new_zeros(part_starts[-1], heads, head_dim, dtype=torch.float32)
    log_sums = q.new_full((part_starts[-1], heads), -torch.inf, dtype=torch.float32)

    last_lane = 2 if work.size.narrow_items else 1
    for first, tokens, slot, start, end, part in work.items[work.bounds[0] : work.bounds[last_lane]].tolist():
        tile = slice(first, first + tokens)
        earliest = min(positions[tile])
        latest = max(positions[tile])
        if window:  # a draft's window reaches further back by the nodes that it skips
            start = max(start, earliest - (window - 1) - (MAX_NODES - 1))
        end = min(end, latest + 1)
        if start >= end:
            continue
        k = _read_cache(keys, work.pages[slot], start, end)
        v = _read_cache(values, work.pages[slot], start, end)
        scores = grouped[:, tile].flatten(1, 2) @ k.float().mT
        if bias is not None:
            bias_positions = work.positions if work.bias_positions is None else work.bias_positions
            reach = bias.shape[1] // 2
            ahead = (torch.arange(start, end, device=q.device) - bias_positions[tile, None]).clamp(-reach, reach)
            scores += bias[:, reach + ahead].unflatten(0, (kv_heads, -1)).transpose(1, 2).flatten(1, 2)
        if cap:
            scores = cap * (scores / cap).tanh()
        if end > earliest + 1 or window or work.skips is not None:
            age = work.positions[tile, None, None] - torch.arange(start, end, device=q.device)
            is_skipped = (skips[tile, None, None] >> age.clamp(0, 63)) & (age < 64)
            hidden = (age < 0) | is_skipped.bool()
            if window:
                hidden |= age - skipped[tile, None, None] >= window
            scores.unflatten(1, (tokens, -1)).masked_fill_(hidden, -torch.inf)
        result = _by_token(scores.softmax(-1) @ v.float(), tokens)
        if gates is not None:
            result *= gates[tile]
        if part < 0 and sinks is None:
            out[tile] = result
            continue
        log_sum = _by_token(scores.logsumexp(-1), tokens)
        if part < 0 and sinks is not None:
            out[tile] = result * (log_sum - sinks).sigmoid()[..., None]
        else:
            rows = work.part_starts[tile] + part
            partials[rows] = result.where(log_sum[..., None] > -torch.inf, 0)
            log_sums[rows] = log_sum

    if work.size.parts and part_starts[-1]:
        _merge(out, partials, log_sums, work.part_starts, sinks)
    return out


def widen_pages(cached: tuple[Tensor, Tensor], work: WorkList, keys: Tensor, values: Tensor) -> None:
    """Copies the `cached` keys and values of the work list's expanded rows to the pages that those rows name."""
    wide_page_size = keys.shape[2]
    for first, tokens, slot, first_page, _, _ in work.items[work.bounds[3] : work.bounds[4]].tolist():
        length = int(work.positions[first + tokens - 1]) + 1
        at = torch.arange(length, device=keys.device)
        for source, target in zip(cached, (keys, values)):
            read = _read_cache(source, work.pages[slot], 0, length)
            target[first_page + at // wide_page_size, :, at % wide_page_size] = read.transpose(0, 1).to(target.dtype)


def _read_cache(cache: Tensor, page_table: Tensor, start: int, end: int) -> Tensor:
    """Positions start:end of one slot, as [kv_heads, positions, head_dim]."""
    page_size = cache.shape[2]
    pages = page_table[start // page_size : cdiv(end, page_size)]
    offset = start % page_size
    return cache.index_select(0, pages).transpose(0, 1).flatten(1, 2)[:, offset : offset + end - start]


def _by_token(x: Tensor, tokens: int) -> Tensor:
    """From [kv_heads, tokens * group, ...] to [tokens, heads, ...]."""
    return x.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def _merge(out: Tensor, partials: Tensor, log_sums: Tensor, part_starts: Tensor, sinks: Tensor | None) -> None:
    """Adds each token's partial results to `out`, weighted by the softmax of their log-sums and the sinks."""
    counts = part_starts.diff()
    owners = torch.arange(len(counts), device=out.device).repeat_interleave(counts)
    peaks = log_sums.new_full(out.shape[:2], -torch.inf)
    peaks.scatter_reduce_(0, owners[:, None].expand_as(log_sums), log_sums, "amax")
    weights = (log_sums - peaks[owners]).exp()
    totals = torch.zeros_like(peaks) if sinks is None else (sinks - peaks).exp()
    weights /= totals.index_add_(0, owners, weights)[owners]
    out += partials.new_zeros(out.shape).index_add_(0, owners, partials * weights[..., None]).to(out.dtype)
