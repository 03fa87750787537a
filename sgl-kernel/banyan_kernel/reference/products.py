"""Matrix products with each kind of weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.weights import E4M3_MAX, Foreign, Fp8, Weight


def product_of(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Foreign):
        return weight.multiply(x) if bias is None else weight.multiply(x) + bias
    if isinstance(weight, Fp8) and weight.rounds_inputs:
        x = torch.cat([_rounded(span, weight.input_scale) for span in x.split(weight.span, -1)], -1)
    return F.linear(x, weight if isinstance(weight, Tensor) else weight.dense(x.dtype), bias)


def _rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / E4M3_MAX if scale is None else scale
    return ((x / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
