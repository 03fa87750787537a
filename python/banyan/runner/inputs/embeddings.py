"""Vectors that take the place of tokens: a client's own, or those of an image. Such steps run eagerly."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.protocol.messages import Finish
from banyan.runner.host_copies import upload
from banyan.runner.inputs.interface import StepInput
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.step import Launch, Step


class PromptEmbeddings(StepInput):
    def __init__(self, hidden_size: int, device: torch.device) -> None:
        self._hidden_size = hidden_size
        self._device = device

    def prepare(self, step: Step) -> None:
        for given in step.plan.embeddings:
            vectors = np.frombuffer(given.vectors, np.float32).reshape(-1, self._hidden_size)
            first_token = sum(step.plan.counts[: given.row])
            step.embeddings.append((first_token, upload(vectors.copy(), self._device)))
            step.eager = True


class ImageEmbeddings(StepInput):
    def __init__(self, vision: VisionEncoder, hidden_size: int) -> None:
        self._vision = vision
        self._hidden_size = hidden_size

    def prepare(self, step: Step) -> None:
        plan = step.plan
        if not plan.multimodal:
            return
        step.eager = True
        first_tokens = [0, *accumulate(plan.counts)]
        for digest, vectors in self._vision.vectors([item for _, item in plan.multimodal]):
            for row, item in plan.multimodal:
                if item.digest != digest:
                    continue
                if isinstance(vectors, Finish):
                    step.failures[row] = vectors
                    continue
                row_start = plan.starts[row]
                for position, run in item.runs(row_start, row_start + plan.counts[row]):
                    self._place(step, first_tokens[row] + position - row_start, vectors[run])

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        return replace(batch, deepstack=launch.step.deepstack) if launch.step and launch.step.deepstack else batch

    def _place(self, step: Step, first_token: int, vectors: Tensor) -> None:
        # The copy lets the rest of the image's vectors be evicted.
        levels = vectors.clone().unflatten(1, (-1, self._hidden_size))
        step.embeddings.append((first_token, levels[:, 0]))
        if levels.shape[1] > 1:
            step.deepstack.append((first_token, levels[:, 1:]))
