"""Samples of like length, as padded tensors. They stay on the device, so that a step uploads nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from banyan.training.samples import Sample

WIDTH_STEP = 64  # each width costs a kernel compilation


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows, width] int32
    scored: Tensor  # [rows, width] bool: the answers' tokens that another one follows
    size: int  # tokens, without the padding


def make_batches(samples: list[Sample], batch_tokens: int, device: torch.device) -> list[Batch]:
    ordered, batches, first = sorted(samples, key=lambda sample: -sample.length), [], 0
    while first < len(ordered):
        width = -(-ordered[first].length // WIDTH_STEP) * WIDTH_STEP
        rows = max(1, batch_tokens // width)
        members, first = ordered[first : first + rows], first + rows
        tokens, scored = np.zeros((rows, width), np.int32), np.zeros((rows, width), bool)
        for row, sample in enumerate(members):
            tokens[row, : sample.length] = sample.prompt + sample.answer
            scored[row, len(sample.prompt) : sample.length - 1] = True
        size = sum(sample.length for sample in members)
        batches.append(Batch(torch.from_numpy(tokens).to(device), torch.from_numpy(scored).to(device), size))
    return batches
