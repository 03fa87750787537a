"""The operations around multi-head latent attention."""

import torch
from torch import Tensor

from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.mla import LatentNorms, Rotation
from banyan_kernel.reference.pointwise import rms_norm
from banyan_kernel.weights import narrowed


def store_latents(
    projected: Tensor, norms: LatentNorms, rotation: Rotation, kv_addresses: Tensor, rows: Tensor
) -> Tensor:
    width = rows.shape[3]
    query, latent, key = projected.tensor_split([-width, len(norms.latent) - width], 1)
    row = torch.cat([rms_norm(latent, None, norms.latent, norms.eps), _rotate(key[:, None], rotation)[:, 0]], 1)
    rows.view(-1, width)[kv_addresses] = narrowed(row, rows.dtype)
    return query if norms.query is None else rms_norm(query, None, norms.query, norms.eps)


def absorb_queries(q: Tensor, to_keys: Tensor, rotation: Rotation) -> Tensor:
    plain, rotary = q.tensor_split([to_keys.shape[1]], 2)
    return torch.cat([project_heads(plain, to_keys), _rotate(rotary, rotation)], 2)


def project_heads(x: Tensor, weight: Tensor) -> Tensor:
    return (x.transpose(0, 1) @ weight).transpose(0, 1).contiguous()


def expand_latents(rows: Tensor, weight: Tensor, work: WorkList, keys: Tensor, values: Tensor) -> None:
    """Fills the pages of `keys` and `values` that the work list's expanded rows name."""
    page_size = rows.shape[2]
    rank = weight.shape[2]
    _, heads, expanded_page_size, value_dim = values.shape
    for first, tokens, slot, first_page, _, _ in work.items[work.bounds[3] : work.bounds[4]].tolist():
        at = torch.arange(int(work.positions[first + tokens - 1]) + 1, device=rows.device)
        cached = rows[work.pages[slot, at // page_size], 0, at % page_size].to(weight.dtype)
        latents, rotated = cached[:, None].expand(-1, heads, -1).tensor_split([rank], 2)
        plain, value = project_heads(latents, weight.mT).tensor_split([-value_dim], 2)
        page = first_page + at // expanded_page_size
        offset = at % expanded_page_size
        keys[page, :, offset] = torch.cat([plain, rotated], 2)
        values[page, :, offset] = value


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation.cos_sin.index_select(0, rotation.positions)[:, None].chunk(2, 2)
    low, high = (x[..., 0::2], x[..., 1::2]) if rotation.interleaved else x.chunk(2, 2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(x.dtype)
