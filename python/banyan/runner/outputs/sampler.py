"""The second part of a step: from the last hidden states to each row's accepted run of tokens."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

import banyan_kernel
from banyan.distributed.groups import Group
from banyan.models.interface import Model
from banyan.protocol.plan import TokenMasks
from banyan.runner.batch import Inputs, Shape
from banyan.runner.graphs import Graphs
from banyan.runner.host_copies import staging
from banyan_kernel.ops import Truncate
from banyan_kernel.slots import BARRED, UNMASKED, AcceptRows, SampleRows, Slots


class Sampler:
    """Reads `hidden`, which the forward pass fills, and writes `chosen`, `paths` and `tips`, as `accept` defines them.

    `kv` has each pool with its page tables if drafts branch, and their accepted KV has to be gathered. The first
    of `ranks` draws for all.
    """

    def __init__(
        self, model: Model, slots: Slots, inputs: Inputs, truncate: Truncate | None, kv: list[tuple[Tensor, Slots]],
        ranks: Group,
    ) -> None:  # fmt: skip
        self._ranks = ranks
        rows, logits, zeros = len(inputs.slots), len(inputs.logit_slots), inputs.slots.new_zeros
        self.hidden = model.embedding.new_zeros(logits, model.spec.hidden_size)
        self.chosen, self.paths, self.tips = zeros(logits), zeros(rows, slots.trees.tokens.shape[1]), zeros(rows)
        self._masks = zeros(logits, -(-model.spec.vocab_size // 32))
        self._model, self._slots, self._inputs, self._truncate, self._kv = model, slots, inputs, truncate, kv
        self._graphs = Graphs(lambda shape: self.sample_eagerly(shape.tokens), self.hidden.device)

    def capture(self, sizes: list[int]) -> None:
        self._graphs.capture([Shape(logits) for logits in sizes], "Capturing sampling")

    def set_masks(self, masks: TokenMasks) -> None:
        """Holds for the step whose inputs were filled last."""
        mask_rows, bits = self._inputs.mask_rows, self._masks[: len(masks.rows)].view(-1)
        source, array = staging(len(mask_rows) + len(bits), bits.device)
        array[: len(mask_rows)] = UNMASKED
        array[masks.rows], array[masks.barred] = np.arange(len(masks.rows)), BARRED
        array[len(mask_rows) :].reshape(masks.bits.shape)[:] = masks.bits
        mask_rows.copy_(source[: len(mask_rows)], non_blocking=True)
        bits.copy_(source[len(mask_rows) :], non_blocking=True)

    def sample(self, logits: int) -> None:
        self._graphs.run(self._graphs.fit(Shape(logits)) or Shape(logits))

    def sample_eagerly(self, count: int, edit: Callable[[Tensor], None] | None = None) -> Tensor:
        """Also returns the `count` rows of raw logits, which a graph does not keep. `edit` changes a copy of them."""
        given, slots, logits = self._inputs, self._slots, self._model.logits(self.hidden[:count])
        columns = given.logit_slots, given.logit_offsets, given.logit_nodes, given.mask_rows
        drawn = SampleRows._make([*(column[:count] for column in columns), self._masks, self.chosen[:count]])
        if self._ranks.rank == 0:
            edited = logits
            if edit is not None:
                edit(edited := logits.clone())
            banyan_kernel.sample(edited, slots, drawn, self._truncate)
        self._ranks.share(drawn.chosen)
        if self.paths.shape[1] > 1:  # they say which drafts are barred
            self._ranks.share(drawn.mask_rows)
        by_row = (
            column[:count] for column in (given.slots, given.counts, given.drafts, given.appends, given.first_logits)
        )
        rows = AcceptRows._make([*by_row, given.logit_tokens, self.paths[:count], self.tips[:count], given.sources])
        banyan_kernel.accept(slots, rows, drawn.chosen, drawn.mask_rows)
        for pool, tables in self._kv:
            banyan_kernel.gather_paths(pool, tables, rows.slots, rows.paths)
        return logits
