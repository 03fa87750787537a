"""The output of a model that pools: in place of a token, each row gets a vector."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from banyan.models.interface import Model
from banyan.models.pooling.head import PoolingHead, Texts
from banyan.protocol.plan import Processing, TokenMasks
from banyan.runner.host_copies import download, upload
from banyan.runner.in_flight import InFlightStep
from banyan.runner.limits import Limits
from banyan.runner.outputs.interface import StepOutput
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel import Residual
from banyan_kernel.attention.worklist import Ints


class PooledOutput(StepOutput):
    """Reads the state of each row's last token, or if rows are whole texts, a tap of all their states."""

    def __init__(self, model: Model, head: PoolingHead, slots: SlotTable, limits: Limits) -> None:
        self._model = model
        self._head = head
        self._slots = slots
        self._last_states = model.embedding.new_zeros(limits.logits, model.spec.hidden_size)
        self.taps = {}
        if head.about.whole:
            self.taps[model.num_layers] = model.embedding.new_zeros(limits.tokens, model.spec.hidden_size)

    def prepare(self, step: Step) -> None:
        self._slots.set_lengths(step.rows.slots, step.rows.ends - step.rows.counts)

    def take(self, stream: Residual, launch: Launch) -> None:
        if not self.taps:
            launch.take_logit_states(stream, self._last_states)

    def finish(self, step: InFlightStep, masks: TokenMasks | None, processings: Sequence[Processing]) -> None:
        if step.plan.pools:
            step.states = download(self._pool(step.rows.counts))

    def warm_up(self, tokens: int) -> None:
        self._pool(np.array([tokens]))

    def _pool(self, counts: Ints) -> Tensor:
        """[rows, size]. It means nothing for a row that has not reached its prompt's end."""
        if not self.taps:
            return self._head.project(self._model.final_states(self._last_states[: len(counts)]).float())
        [all_states] = self.taps.values()
        owners = np.arange(len(counts)).repeat(counts)
        first_tokens = counts.cumsum() - counts
        columns = upload(np.concatenate([owners, first_tokens, counts]), all_states.device)
        states = self._model.final_states(all_states[: len(owners)]).float()
        texts = Texts(states, *columns.split([len(owners), len(counts), len(counts)]))
        return self._head.project(self._head.pool(texts))
