"""Attention over whole padded rows, for the teacher and the student."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out, since it plans anew for every shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """From [rows, heads, width, head_dim] to [rows, width, heads, head_dim]. Without `visible` it is causal."""
    group = q.shape[1] // keys.shape[1]
    if group > 1:  # torch's kernel that takes a mask has no GQA
        keys, values = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (keys, values))
    with sdpa_kernel(BACKENDS):
        attended = F.scaled_dot_product_attention(q, keys, values, visible, is_causal=visible is None, scale=scale)
    return attended.transpose(1, 2)
