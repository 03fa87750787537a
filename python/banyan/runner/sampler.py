"""The second half of a step: from each row's last hidden state to its next token."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

import banyan_kernel
from banyan.models.decoder import Decoder
from banyan.plan import TokenMasks
from banyan.runner.batch import Inputs
from banyan.runner.graphs import Launch, capture
from banyan.runner.transfer import staging
from banyan_kernel.ops import Truncate
from banyan_kernel.slots import SampleRows, Slots


class Sampler:
    """The forward pass leaves a state for each row in `hidden`, and `sample` leaves a token for each in `chosen`."""

    def __init__(self, model: Decoder, slots: Slots, inputs: Inputs[Tensor], truncate: Truncate | None) -> None:
        rows, spec = len(inputs.slots), model.spec
        self.hidden = model.embedding.new_zeros(rows, spec.hidden_size)
        self.chosen = torch.zeros_like(inputs.slots)
        self._masks = inputs.slots.new_zeros(rows, -(-spec.vocab_size // 32))
        self._model, self._slots, self._inputs, self._truncate = model, slots, inputs, truncate
        self._sizes: list[int] = []
        self._graphs: dict[int, Launch] = {}

    def capture(self, sizes: list[int]) -> None:
        launches: dict[int, Launch] = {rows: partial(self.sample_eagerly, rows) for rows in sizes}
        self._sizes, self._graphs = sizes, capture(launches, self.hidden.device, "Capturing sampling")

    def set_masks(self, masks: TokenMasks) -> None:
        """Holds for the step whose inputs were filled last."""
        mask_rows, bits = self._inputs.mask_rows, self._masks[: len(masks.rows)].view(-1)
        source, array = staging(len(mask_rows) + len(bits), bits.device)
        array[: len(mask_rows)] = -1
        array[masks.rows] = np.arange(len(masks.rows))
        array[len(mask_rows) :].reshape(masks.bits.shape)[:] = masks.bits
        mask_rows.copy_(source[: len(mask_rows)], non_blocking=True)
        bits.copy_(source[len(mask_rows) :], non_blocking=True)

    def sample(self, rows: int) -> None:
        index = bisect_left(self._sizes, rows)
        if index < len(self._sizes):
            self._graphs[self._sizes[index]]()
        else:
            self.sample_eagerly(rows)

    def sample_eagerly(self, rows: int) -> Tensor:
        """Also returns the raw logits, which a graph does not keep."""
        inputs, logits = self._inputs, self._model.logits(self.hidden[:rows])
        columns = (column[:rows] for column in (inputs.slots, inputs.counts, inputs.appends, inputs.mask_rows))
        slots, counts, appends, mask_rows = columns
        sample_rows = SampleRows(slots, counts, appends, mask_rows, self._masks, self.chosen[:rows])
        banyan_kernel.sample(logits, self._slots, sample_rows, self._truncate)
        return logits
