"""The second part of a step, for a model that pools: in place of a token, each row gets a vector."""

import numpy as np
import torch
from torch import Tensor

from banyan.models.pooling.head import Texts
from banyan.models.pooling.loader import Pooled
from banyan.plan import StepPlan
from banyan.runner.batch import Rows
from banyan.runner.forward import Spans
from banyan.runner.host_copies import download, upload
from banyan.runner.slots import SlotTable
from banyan_kernel.worklist import Ints, ordinals


class Pooler:
    """Reads `hidden`, the state of each row's last token, or if rows are whole texts, a tap of all their states."""

    def __init__(self, pooled: Pooled, slots: SlotTable, hidden: Tensor, tokens: int) -> None:
        self._model, self._head, self._slots, self._hidden = pooled.model, pooled.head, slots, hidden
        self._states = hidden.new_zeros(tokens, hidden.shape[1]) if pooled.about.whole else None
        self.taps = {} if self._states is None else {pooled.model.cache_group.layers: self._states}
        self.spans = None
        if pooled.bidirectional:
            self.spans = Spans._make(hidden.new_zeros(tokens, dtype=torch.int32) for _ in Spans._fields)

    def prepare(self, plan: StepPlan, rows: Rows) -> None:
        """Comes before the plan is applied to the slots."""
        self._slots.set_lengths(rows.slots, rows.ends - rows.counts)
        if self.spans is None:
            return
        assert len(plan.pools) == len(plan.slots) and not any(plan.starts), "a bidirectional text is never split"
        seconds = np.array([pool.second_segment for pool in plan.pools]).repeat(rows.counts)
        columns = np.stack([(rows.counts - 1).repeat(rows.counts), ordinals(rows.counts) >= seconds])
        for span, column in zip(self.spans, upload(columns.astype(np.int32), self._hidden.device)):
            span[: len(column)].copy_(column)

    def pool(self, counts: Ints) -> Tensor:
        """[rows, size], on its way to the host. It means nothing for a row that has not reached its prompt's end."""
        if self._states is None:
            return download(self._head.project(self._model.final_states(self._hidden[: len(counts)]).float()))
        owners = np.arange(len(counts)).repeat(counts)
        layout = upload(np.concatenate([owners, counts.cumsum() - counts, counts]), self._states.device)
        states = self._model.final_states(self._states[: len(owners)]).float()
        texts = Texts(states, *layout.split([len(owners), len(counts), len(counts)]))
        return download(self._head.project(self._head.pool(texts)))
