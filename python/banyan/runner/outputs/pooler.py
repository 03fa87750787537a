"""The second part of a step, for a model that pools: in place of a token, each row gets a vector."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.models.pooling.head import Texts
from banyan.models.pooling.loader import Pooled
from banyan.protocol.plan import StepPlan
from banyan.runner.batch import Inputs, Rows
from banyan.runner.host_copies import download, upload
from banyan.runner.slots import SlotTable
from banyan_kernel import attention
from banyan_kernel.worklist import Ints, WorkList, ordinals


class Bidirectional:
    """Attention is told that each token is at its row's last place, and so shows it the whole row."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self._last_places, self._segments = (torch.zeros(tokens, dtype=torch.int32, device=device) for _ in range(2))

    def prepare(self, plan: StepPlan, rows: Rows) -> None:
        assert len(plan.pools) == len(plan.slots) and not any(plan.starts), "a bidirectional text is never split"
        seconds = np.array([pool.second_segment for pool in plan.pools]).repeat(rows.counts)
        columns = np.stack([(rows.counts - 1).repeat(rows.counts), ordinals(rows.counts) >= seconds])
        sent = upload(columns.astype(np.int32), self._segments.device)
        for table, column in zip((self._last_places, self._segments), sent):
            table[: len(column)].copy_(column)

    def bind(self, batch: ForwardBatch, inputs: Inputs, work: WorkList) -> ForwardBatch:
        count = len(batch.input_ids)
        attend = partial(attention, work=replace(work, positions=self._last_places[:count]))
        return replace(batch, attend=attend, segments=self._segments[:count])


class Pooler:
    """Reads `hidden`, the state of each row's last token, or if rows are whole texts, a tap of all their states."""

    def __init__(self, pooled: Pooled, slots: SlotTable, hidden: Tensor, tokens: int) -> None:
        self._model, self._head, self._slots, self._hidden = pooled.model, pooled.head, slots, hidden
        self._states = hidden.new_zeros(tokens, hidden.shape[1]) if pooled.about.whole else None
        self.taps = {} if self._states is None else {pooled.model.cache_group.layers: self._states}
        self.bidirectional = Bidirectional(tokens, hidden.device) if pooled.bidirectional else None

    def prepare(self, plan: StepPlan, rows: Rows) -> None:
        """Comes before the plan is applied to the slots."""
        self._slots.set_lengths(rows.slots, rows.ends - rows.counts)
        if self.bidirectional:
            self.bidirectional.prepare(plan, rows)

    def pool(self, counts: Ints) -> Tensor:
        """[rows, size], on its way to the host. It means nothing for a row that has not reached its prompt's end."""
        if self._states is None:
            return download(self._head.project(self._model.final_states(self._hidden[: len(counts)]).float()))
        owners = np.arange(len(counts)).repeat(counts)
        layout = upload(np.concatenate([owners, counts.cumsum() - counts, counts]), self._states.device)
        states = self._model.final_states(self._states[: len(owners)]).float()
        texts = Texts(states, *layout.split([len(owners), len(counts), len(counts)]))
        return download(self._head.project(self._head.pool(texts)))
