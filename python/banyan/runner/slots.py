"""The slot table: what each running request keeps on the device from one step to the next."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from banyan.protocol.messages import Logprobs
from banyan.protocol.plan import Admission, StepPlan
from banyan.runner.host_copies import upload
from banyan_kernel.slots import IN_PROMPT, IS_STOP, MAX_NODES, Setting, Slots, Trees

PAGES_AT = 16  # a slot's row is its settings, then its pages in each table, then its tokens


class SlotTable:
    """The host writes into a copy of its own, and sends the cells that it changed as one scatter.

    The last slot is for padding. Its length stays 0, and its pages are all page 0.
    """

    def __init__(
        self,
        slots: int,
        length: int,
        page_size: int,
        vocab_size: int,
        nodes: int,
        device: torch.device,
        windows: int = 0,
    ) -> None:
        """`windows` is how many window groups have a page table beside the full groups'."""
        length = max(length, MAX_NODES)  # padding is drafted for, too
        self.padding_slot = slots
        self._drafts = nodes > 1
        self.logprobs: dict[int, Logprobs] = {}  # by slot, for those that ask
        self._device = device
        self._table = _aligned(length // page_size + 1)
        self._tokens_at = PAGES_AT + (1 + windows) * self._table
        self._host = np.zeros((slots + 1, self._tokens_at + _aligned(length + 1)), np.int32)
        self._changed: list[NDArray[np.int64]] = []
        self._matrix = matrix = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self.host_pages = self._host[:, PAGES_AT : PAGES_AT + self._table]
        pages, *window_pages = matrix[:, PAGES_AT : self._tokens_at].split(self._table, 1)
        self.device = Slots(
            settings=matrix[:, : len(Setting)],
            pages=pages,
            tokens=matrix[:, self._tokens_at :],
            history=torch.empty(slots + 1, vocab_size, dtype=torch.int32, device=device),
            bias=torch.empty(slots + 1, vocab_size, dtype=torch.float32, device=device),
            trees=Trees(matrix.new_zeros(slots + 1, nodes), matrix.new_zeros(slots + 1, nodes, dtype=torch.int64)),
            page_size=page_size,
        )
        self.tables = [self.device, *(replace(self.device, pages=table) for table in window_pages)]

    def apply(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            self._admit(admission)
        for write in plan.page_writes:
            # A window's pool has padding's page, which may hold NaN, and then a blank one for the pages that are gone.
            pages = [page + 1 for page in write.pages] if write.group else write.pages
            self._write(write.slot, PAGES_AT + write.group * self._table + write.index, pages)
        for forced in plan.forced:
            self._write(forced.slot, self._tokens_at + forced.position, forced.token_ids)
            if self._host[forced.slot, Setting.ADJUSTED]:
                self._add_history(forced.slot, np.array(forced.token_ids), 1)
        if self._changed:
            cells, self._changed = np.concatenate(self._changed), []
            # A cell that was written twice is sent twice, with its last value both times.
            indices, values = upload(np.stack([cells, self._host.take(cells)]), self._device)
            self._matrix.view(-1).index_copy_(0, indices, values.int())

    def set_lengths(self, slots: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        """For steps that do not sample, which is what moves lengths on. The next `apply` sends them."""
        self._host[slots, Setting.LENGTH] = lengths
        self._changed.append(slots * self._host.shape[1] + Setting.LENGTH)

    def addresses(self, slots: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those of the KV at these places, once their pages have been written."""
        size = self.device.page_size
        return self.host_pages[slots, places // size] * size + places % size

    def _write(self, slot: int, column: int, values: list[int] | NDArray[np.int32]) -> None:
        self._host[slot, column : column + len(values)] = values
        first = slot * self._host.shape[1] + column
        self._changed.append(np.arange(first, first + len(values)))

    def _admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        penalties = sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty
        adjusted = penalties != (0, 0, 1) or bool(sampling.logit_bias) or sampling.min_tokens > 0
        settings = np.empty(len(Setting), np.int32)
        settings.view(np.uint32)[: Setting.TEMPERATURE] = (
            admission.num_cached,
            sampling.seed & 0xFFFFFFFF,
            sampling.seed >> 32,
            sampling.top_k if sampling.top_k < self.device.bias.shape[1] else 0,
            adjusted,
            admission.num_prompt + sampling.min_tokens,
            admission.num_cached,
        )
        reals = sampling.temperature, sampling.top_p, sampling.min_p, *penalties
        settings.view(np.float32)[Setting.TEMPERATURE :] = reals
        self._write(slot, 0, settings)
        first = 0 if self._drafts else admission.num_cached  # only a drafter reads tokens whose KV is there
        self._write(slot, self._tokens_at + first, admission.token_ids[first:])
        if adjusted:
            self._reset_adjustments(admission)
        if admission.logprobs is None:
            self.logprobs.pop(slot, None)
        else:
            self.logprobs[slot] = admission.logprobs

    def _reset_adjustments(self, admission: Admission) -> None:
        slot, sampling, tokens = admission.slot, admission.sampling, np.array(admission.token_ids)
        self.device.history[slot].zero_()
        if not admission.embedded:
            first = admission.preface.places if admission.preface else 0
            self._add_history(slot, np.unique(tokens[first : admission.num_prompt]), IN_PROMPT)
        self._add_history(slot, np.unique(sampling.stop_token_ids), IS_STOP)
        self._add_history(slot, tokens[admission.num_prompt :], 1)
        bias = self.device.bias[slot].zero_()
        if sampling.logit_bias:
            biased, amounts = list(sampling.logit_bias), np.array(list(sampling.logit_bias.values()), np.float32)
            bias.index_copy_(0, upload(np.array(biased), self._device), upload(amounts, self._device))

    def _add_history(self, slot: int, tokens: NDArray[np.int64], amount: int) -> None:
        history = self.device.history[slot]
        tokens = tokens[tokens < len(history)]  # a tokenizer may have stop tokens that the model lacks
        if len(tokens):
            history.index_add_(0, upload(tokens, self._device), history.new_full((len(tokens),), amount))


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
