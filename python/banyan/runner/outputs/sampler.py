"""From the last hidden states to each row's accepted run of tokens."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

import banyan_kernel
from banyan.distributed.groups import Group
from banyan.models.interface import Model
from banyan.protocol.plan import TokenMasks
from banyan.protocol.sizes import cdiv
from banyan.runner.batch import Inputs, Shape
from banyan.runner.graphs import Graphs, buckets
from banyan.runner.host_copies import staging
from banyan_kernel.ops import Truncate
from banyan_kernel.slots import BARRED, UNMASKED, AcceptRows, SampleRows, Slots

MASK_BITS = 32  # tokens in each word of a mask


class Logits(NamedTuple):
    raw: Tensor  # of every row
    adjusted: Tensor | None  # of the rows that were asked for, on the rank that draws: all but truncation is applied


class Sampler:
    """Reads `hidden`, which the forward pass fills, and writes `chosen`, `paths` and `tips`, as `accept` defines them.

    The first of `ranks` draws for all.
    """

    def __init__(self, model: Model, slots: Slots, inputs: Inputs, truncate: Truncate | None, ranks: Group) -> None:
        max_rows = len(inputs.slots)
        max_logits = len(inputs.logit_slots)
        zeros = inputs.slots.new_zeros
        self.hidden = model.embedding.new_zeros(max_logits, model.spec.hidden_size)
        self.chosen = zeros(max_logits)
        self.paths = zeros(max_rows, slots.trees.tokens.shape[1])
        self.tips = zeros(max_rows)
        self._masks = zeros(max_logits, cdiv(model.spec.vocab_size, MASK_BITS))
        self._model = model
        self._slots = slots
        self._inputs = inputs
        self._truncate = truncate
        self._ranks = ranks
        self._graphs = Graphs(lambda shape: self.sample_eagerly(shape.tokens), self.hidden.device)

    def capture(self, most_tokens: int) -> None:
        sizes = buckets(min(most_tokens, len(self.hidden)))
        self._graphs.capture([Shape(logits) for logits in sizes], "Capturing sampling")

    def set_masks(self, masks: TokenMasks) -> None:
        """Holds for the step whose inputs were filled last."""
        mask_rows = self._inputs.mask_rows
        bits = self._masks[: len(masks.rows)].view(-1)
        source, array = staging(len(mask_rows) + len(bits), bits.device)
        array[: len(mask_rows)] = UNMASKED
        array[masks.rows] = np.arange(len(masks.rows))
        array[masks.barred] = BARRED
        array[len(mask_rows) :].reshape(masks.bits.shape)[:] = masks.bits
        mask_rows.copy_(source[: len(mask_rows)], non_blocking=True)
        bits.copy_(source[len(mask_rows) :], non_blocking=True)

    def sample(self, num_logits: int) -> None:
        self._graphs.run_padded(Shape(num_logits))

    def sample_eagerly(
        self, num_logits: int, edit: Callable[[Tensor], None] | None = None, adjusted_rows: Tensor | None = None
    ) -> Logits:
        """Also returns the logits, which a graph does not keep. `edit` changes a copy of the raw ones."""
        inputs = self._inputs
        logits = self._model.logits(self.hidden[:num_logits])
        drawn = SampleRows(
            slots=inputs.logit_slots[:num_logits],
            offsets=inputs.logit_offsets[:num_logits],
            nodes=inputs.logit_nodes[:num_logits],
            mask_rows=inputs.mask_rows[:num_logits],
            masks=self._masks,
            chosen=self.chosen[:num_logits],
        )
        adjusted = None
        if self._ranks.rank == 0:
            edited = logits
            if edit is not None:
                edited = logits.clone()
                edit(edited)
            if adjusted_rows is not None:  # now, since `accept` moves on what the penalties count
                adjusted = self._adjust(edited, drawn, adjusted_rows)
            banyan_kernel.sample(edited, self._slots, drawn, self._truncate)
        self._ranks.share(drawn.chosen)
        if self.paths.shape[1] > 1:  # the mask rows say which drafts are barred
            self._ranks.share(drawn.mask_rows)
        banyan_kernel.accept(self._slots, self._accept_rows(num_logits), drawn.chosen, drawn.mask_rows)
        return Logits(logits, adjusted)

    def _adjust(self, logits: Tensor, drawn: SampleRows, rows: Tensor) -> Tensor:
        selected = drawn._replace(
            slots=drawn.slots.index_select(0, rows),
            offsets=drawn.offsets.index_select(0, rows),
            nodes=drawn.nodes.index_select(0, rows),
            mask_rows=drawn.mask_rows.index_select(0, rows),
        )
        return banyan_kernel.adjust_logits(logits.index_select(0, rows), self._slots, selected)

    def _accept_rows(self, most_rows: int) -> AcceptRows:
        inputs = self._inputs
        return AcceptRows(
            slots=inputs.slots[:most_rows],
            counts=inputs.counts[:most_rows],
            drafts=inputs.drafts[:most_rows],
            appends=inputs.appends[:most_rows],
            first_logits=inputs.first_logits[:most_rows],
            logit_tokens=inputs.logit_tokens,
            paths=self.paths[:most_rows],
            tips=self.tips[:most_rows],
            sources=inputs.sources,
        )
