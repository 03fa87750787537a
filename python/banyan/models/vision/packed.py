"""Attention within spans that lie end to end, in one call. transformers' own makes a call for each window."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "banyan_flash_spans"  # towers hand the spans' bounds only to a function with "flash" in its name


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None = None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: Any,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, tokens, heads, head_dim], from three of [1, heads, tokens, head_dim]."""
    starts = cu_seq_lens_q[:-1]
    ends = cu_seq_lens_q[1:]
    longest = int(max_length_q)
    total = q.shape[2]
    if len(starts) * longest == total:
        q, k, v = (x[0].unflatten(1, (-1, longest)).transpose(0, 1) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2).flatten(0, 1)[None], None
    tokens = torch.arange(total, dtype=starts.dtype, device=q.device)
    padded = starts[:, None] + tokens[:longest]
    seen = padded < ends[:, None]
    padded = padded.clamp(max=total - 1)
    q, k, v = (x[0].transpose(0, 1)[padded].transpose(1, 2) for x in (q, k, v))
    attended = scaled_dot_product_attention(q, k, v, seen[:, None, None], scale=scaling).transpose(1, 2)
    spans = torch.bucketize(tokens, ends, right=True)
    return attended[spans, tokens - starts[spans]][None], None


AttentionInterface.register(NAME, attend)
