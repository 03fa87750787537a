"""The short causal convolution in front of a recurrence. Its state is a row's latest inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.reference.state_rows import Row
from banyan_kernel.states import PagedState


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: PagedState, row: Row) -> Tensor:
    """SiLU of the convolution of one row's x [tokens, channels], in float32. Writes the row's targets."""
    kept = state.shape[0]
    before = state.read(row.source) if row.source else x.new_zeros(state.shape)
    history = torch.cat([before, x])
    for end, target in row.saves:
        state.write(target, history[end : end + kept])

    windows = history.float().unfold(0, kept + 1, 1)
    mixed = (windows * weight[:, 0]).sum(2)
    return F.silu(mixed if bias is None else mixed + bias)
