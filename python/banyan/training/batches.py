"""Samples of like length, as padded tensors. They stay on the device, so that a step uploads nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from banyan.protocol.sizes import round_up
from banyan.training.samples import Sample

WIDTH_STEP = 64  # each width costs a kernel compilation


@dataclass(frozen=True)
class PaddedBatch:
    tokens: Tensor  # [rows, width] int32
    scored: Tensor  # [rows, width] bool: the answers' tokens that another one follows
    size: int  # tokens, without the padding


def make_batches(samples: list[Sample], batch_tokens: int, device: torch.device) -> list[PaddedBatch]:
    ordered = sorted(samples, key=lambda sample: -sample.length)
    batches = []
    first = 0
    while first < len(ordered):
        width = round_up(ordered[first].length, WIDTH_STEP)
        rows = max(1, batch_tokens // width)
        members = ordered[first : first + rows]
        first += rows
        tokens = np.zeros((len(members), width), np.int32)
        scored = np.zeros_like(tokens, bool)
        for row, sample in enumerate(members):
            tokens[row, : sample.length] = sample.prompt + sample.answer
            scored[row, len(sample.prompt) : sample.length - 1] = True
        size = sum(sample.length for sample in members)
        batches.append(PaddedBatch(torch.from_numpy(tokens).to(device), torch.from_numpy(scored).to(device), size))
    return batches
