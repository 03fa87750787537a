"""Matmuls in each weight format."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.experts import MX_SPAN
from banyan_kernel.fusion import Gated, Normed
from banyan_kernel.reference.pointwise import gated_activation, rms_norm
from banyan_kernel.weights import E4M3_MAX, LEAST_RANGE, Foreign, Int4, Nvfp4, Rounded, Weight, narrowed


def round_input(x: Tensor | Normed | Gated, span: int, scale: Tensor | None, keeps_remainders: bool = False) -> Rounded:
    """Runs the prologue, and rounds to FP8 by `scale`, or else so that each span of a token fills the range."""
    if isinstance(x, Normed):
        x = rms_norm(x.stream.total, x.stream.pending, x.weight, x.eps, x.bias)
    elif isinstance(x, Gated):
        x = gated_activation(x.projected, x.activation)
    spans = F.pad(x.float(), (0, -x.shape[1] % span)).unflatten(1, (-1, span))
    scales = spans.abs().amax(2).clamp(min=LEAST_RANGE) / E4M3_MAX
    if scale is not None:
        scales[:] = scale
    scaled = (spans * (1 / scales[..., None])).flatten(1)[:, : x.shape[1]].contiguous()
    codes = narrowed(scaled, torch.float8_e4m3fn)
    remainders = narrowed(scaled - codes.float(), torch.float8_e4m3fn) if keeps_remainders else None
    return Rounded(codes, scales, x.dtype, remainders)


def interleave(x: Tensor) -> Tensor:
    """Pads x with zeros to whole spans, and orders each as tiled_matmul.cu takes MXFP4 codes from their bytes.

    Input 32 * lane + 8 * word + 4 * half + pair of a span goes to index 32 * word + 8 * pair + 2 * lane + half.
    """
    spans = F.pad(x, (0, -x.shape[1] % MX_SPAN)).unflatten(1, (-1, 4, 4, 2, 4))
    return spans.permute(0, 1, 3, 5, 2, 4).flatten(1)


def unpack_int4(weight: Int4) -> Tensor:
    """The weights in the model's dtype, with their columns as they are stored."""
    return replace(weight, order=None).dense(weight.groups.dtype)


def unpack_nvfp4(weight: Nvfp4, dtype: torch.dtype) -> Tensor:
    return weight.dense(dtype)


def multiply(x: Tensor | Rounded, weight: Weight, bias: Tensor | None, may_split: bool = False) -> Tensor:
    """[parts, tokens, outputs], whose sum is x @ weight.T + bias. There is one part unless `may_split`."""
    if isinstance(x, Rounded):
        x = x.dense()
    if isinstance(weight, Foreign):
        return (weight.multiply(x) if bias is None else weight.multiply(x) + bias)[None]
    return F.linear(x, weight if isinstance(weight, Tensor) else weight.dense(x.dtype), bias)[None]
