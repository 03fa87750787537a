"""Attention over a work list."""

import torch
from torch import Tensor

from banyan_kernel.attention.worklist import WorkList


def attention(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, work: WorkList,
    cap: float | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
    *, gates: Tensor | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    _, kv_heads, page_size, head_dim = values.shape
    heads, positions, part_starts = q.shape[1], work.positions.tolist(), work.part_starts.tolist()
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
        earliest, latest = min(positions[tile]), max(positions[tile])
        start, end = max(start, earliest - window - 62 if window else 0), min(end, latest + 1)
        if start >= end:
            continue
        pages = work.pages[slot, start // page_size : -(-end // page_size)]
        within = slice(start % page_size, start % page_size + end - start)
        k, v = (cache.index_select(0, pages).transpose(0, 1).flatten(1, 2)[:, within] for cache in (keys, values))
        scores = grouped[:, tile].flatten(1, 2) @ k.float().mT
        if bias is not None:
            places, reach = work.positions if work.places is None else work.places, bias.shape[1] // 2
            ahead = (torch.arange(start, end, device=q.device) - places[tile, None]).clamp(-reach, reach)
            scores += bias[:, reach + ahead].unflatten(0, (kv_heads, -1)).transpose(1, 2).flatten(1, 2)
        if cap:
            scores = cap * (scores / cap).tanh()
        if end > earliest + 1 or window or work.skips is not None:
            age = work.positions[tile, None, None] - torch.arange(start, end, device=q.device)
            hidden = (age < 0) | (skips[tile, None, None] >> age.clamp(0, 63) & (age < 64)).bool()
            if window:
                hidden |= age - skipped[tile, None, None] >= window
            scores.unflatten(1, (tokens, -1)).masked_fill_(hidden, -torch.inf)
        result = (scores.softmax(-1) @ v.float()).unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
        if gates is not None:
            result *= gates[tile]
        if part < 0 and sinks is None:
            out[tile] = result
            continue
        log_sum = scores.logsumexp(-1).unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
        if part < 0 and sinks is not None:
            out[tile] = result * (log_sum - sinks).sigmoid()[..., None]
        else:
            rows = work.part_starts[tile] + part
            partials[rows], log_sums[rows] = result.where(log_sum[..., None] > -torch.inf, 0), log_sum

    if work.size.parts and part_starts[-1]:
        counts = work.part_starts.diff()
        owners = torch.arange(len(counts), device=q.device).repeat_interleave(counts)
        peaks = log_sums.new_full((len(q), heads), -torch.inf)
        peaks.scatter_reduce_(0, owners[:, None].expand_as(log_sums), log_sums, "amax")
        weights = (log_sums - peaks[owners]).exp()
        sunk = torch.zeros_like(peaks) if sinks is None else (sinks - peaks).exp()
        weights /= sunk.index_add_(0, owners, weights)[owners]
        out += partials.new_zeros(out.shape).index_add_(0, owners, partials * weights[..., None]).to(q.dtype)
    return out
