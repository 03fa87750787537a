"""The slot table: what each running request keeps on the device from one step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from banyan.protocol.messages import Logprobs
from banyan.protocol.plan import Admission, Forced, StepPlan
from banyan.protocol.sizes import round_up
from banyan.runner.host_copies import upload
from banyan.runner.limits import Limits
from banyan_kernel.attention.worklist import Ints
from banyan_kernel.slots import IN_PROMPT, IS_STOP, MAX_NODES, Setting, Slots, Trees

ALIGNMENT = 16  # cells, so that a column's pointer and stride suit every kernel
SPARE_COLUMNS = 8  # of up to ALIGNMENT cells, for step inputs


class Column:
    """Some cells of every slot's row. Writes reach the device at the table's next `flush`."""

    def __init__(self, matrix: torch.Tensor, host: NDArray[np.int32], changed: list[Ints], cells: range) -> None:
        self.device = matrix[:, cells.start : cells.stop]
        self.host = host[:, cells.start : cells.stop]
        self._changed = changed
        self._first = cells.start
        self._stride = host.shape[1]

    def first_cells(self, slots: Ints | int) -> Ints:
        """Where the column begins for these slots, in the table's flat `cells`."""
        return np.asarray(slots) * self._stride + self._first

    def write(self, slot: int, values: Sequence[int] | NDArray[np.int32], start: int = 0) -> None:
        self.host[slot, start : start + len(values)] = values
        first = slot * self._stride + self._first + start
        self._changed.append(np.arange(first, first + len(values)))

    def write_each(self, slots: Ints, values: Ints, cell: int = 0) -> None:
        self.host[slots, cell] = values
        self._changed.append(self.first_cells(slots) + cell)


@dataclass(frozen=True, eq=False)
class PageTable:
    column: Column
    slots: Slots  # the slot table as the kernels read it, with this table as its pages

    def addresses(self, slots: Ints, positions: Ints) -> Ints:
        """Those of the KV at these positions, once their pages have been written."""
        page_size = self.slots.page_size
        return self.column.host[slots, positions // page_size] * page_size + positions % page_size


class SlotTable:
    """The host writes into a copy of its own, and sends the cells that it changed as one scatter.

    A slot's row is its settings, its tokens, and the columns that cache groups and step inputs add. The last slot is
    for padding. Its length stays 0, and its pages are all page 0.
    """

    def __init__(
        self, limits: Limits, vocab_size: int, page_tables: int, other_columns: Sequence[int], device: torch.device
    ) -> None:
        """Leaves room for so many page tables, and for columns of the widths in `other_columns`."""
        self.padding_slot = limits.rows
        self.logprobs: dict[int, Logprobs] = {}  # by slot, for those that ask
        self._device = device
        self._keeps_prefix = limits.draft_nodes > 1  # only a drafter reads the tokens whose KV is there
        length = max(limits.length, MAX_NODES)  # padding is drafted for, too
        self._table_width = length // limits.page_size + 1
        text_width = limits.recent_tokens + length + 1
        widths = [len(Setting), text_width, *[self._table_width] * page_tables, *other_columns, *[1] * SPARE_COLUMNS]
        num_slots = limits.rows + 1
        self._host = np.zeros((num_slots, sum(round_up(width, ALIGNMENT) for width in widths)), np.int32)
        self._matrix = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self.cells = self._matrix.view(-1)
        self._changed: list[Ints] = []
        self._used_cells = 0

        self._settings = self.add_column(len(Setting))
        first_text_cell = self._used_cells
        self._recent_outputs = self.add_column(limits.recent_tokens)
        self._tokens = self.add_column(length + 1)
        self.texts = self._matrix[:, first_text_cell : first_text_cell + text_width]  # both of those, end to end
        first_pages = self.add_column(self._table_width)
        tree_shape = num_slots, limits.draft_nodes
        self.device = Slots(
            settings=self._settings.device,
            pages=first_pages.device,
            tokens=self._tokens.device,
            history=torch.empty(num_slots, vocab_size, dtype=torch.int32, device=device),
            bias=torch.empty(num_slots, vocab_size, dtype=torch.float32, device=device),
            trees=Trees(self._matrix.new_zeros(tree_shape), self._matrix.new_zeros(tree_shape, dtype=torch.int64)),
            page_size=limits.page_size,
        )
        self._unclaimed_tables = [PageTable(first_pages, self.device)]

    @property
    def nbytes(self) -> int:
        """On the device."""
        return self._matrix.nbytes + self.device.history.nbytes + self.device.bias.nbytes

    def add_column(self, width: int) -> Column:
        cells = range(self._used_cells, self._used_cells + width)
        self._used_cells += round_up(width, ALIGNMENT)
        assert self._used_cells <= self._host.shape[1], "the slot table was made without room for this column"
        return Column(self._matrix, self._host, self._changed, cells)

    def add_page_table(self) -> PageTable:
        """The first is the one in `device`, whose addresses come with a step's tokens at no further launch."""
        if self._unclaimed_tables:
            return self._unclaimed_tables.pop()
        column = self.add_column(self._table_width)
        return PageTable(column, replace(self.device, pages=column.device))

    def apply(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            self._admit(admission)
        for forced in plan.forced:
            self.write_tokens(forced)
            if self._settings.host[forced.slot, Setting.ADJUSTED]:
                self._add_history(forced.slot, np.array(forced.token_ids), 1)

    def write_tokens(self, tokens: Forced) -> None:
        self._tokens.write(tokens.slot, tokens.token_ids, tokens.position)

    def set_lengths(self, slots: Ints, lengths: Ints) -> None:
        """For a runner that does not sample, since it is sampling that moves the device's lengths on."""
        self._settings.write_each(slots, lengths, Setting.LENGTH)

    def rope_shifts(self, slots: list[int]) -> NDArray[np.int32]:
        return self._settings.host[slots, Setting.ROPE_SHIFT]

    def set_rope_shift(self, slot: int, shift: int) -> None:
        self._settings.write(slot, [shift], Setting.ROPE_SHIFT)

    def truncation(self, slots: list[int]) -> NDArray[np.float64]:
        """Each slot's top_k, top_p and min_p."""
        settings = self._host[slots, : len(Setting)]
        reals = settings.view(np.float32)
        columns = [settings[:, Setting.TOP_K], reals[:, Setting.TOP_P], reals[:, Setting.MIN_P]]
        return np.stack(columns, axis=1, dtype=np.float64)

    def flush(self) -> None:
        if not self._changed:
            return
        cells = np.concatenate(self._changed)
        self._changed.clear()
        # A cell that was written twice is sent twice, with its last value both times.
        indices, values = upload(np.stack([cells, self._host.take(cells)]), self._device)
        self.cells.index_copy_(0, indices, values.int())

    def _admit(self, admission: Admission) -> None:
        slot = admission.slot
        settings = self._settings_of(admission)
        self._settings.write(slot, settings)
        first = 0 if self._keeps_prefix else admission.num_cached
        self._tokens.write(slot, admission.token_ids[first:], first)
        if self._recent_outputs.host.size:
            self._replace_recent_outputs(slot, admission.recent_outputs)
        if settings[Setting.ADJUSTED]:
            self._reset_adjustments(admission)
        if admission.logprobs is None:
            self.logprobs.pop(slot, None)
        else:
            self.logprobs[slot] = admission.logprobs

    def _replace_recent_outputs(self, slot: int, token_ids: Sequence[int]) -> None:
        """Nothing may stay of those that the slot's last request saw, since it may have had another salt."""
        held = self._recent_outputs.host[slot]
        cells = np.zeros_like(held)
        cells[len(cells) - len(token_ids) :] = token_ids
        changed = np.flatnonzero(cells != held)
        if len(changed):
            first = int(changed[0])
            self._recent_outputs.write(slot, cells[first:], first)

    def _settings_of(self, admission: Admission) -> NDArray[np.int32]:
        sampling = admission.sampling
        has_penalties = (sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty) != (
            0,
            0,
            1,
        )
        settings = np.empty(len(Setting), np.int32)
        integers = settings.view(np.uint32)
        integers[Setting.LENGTH] = integers[Setting.PREVIOUS_LENGTH] = admission.num_cached
        integers[Setting.ROPE_SHIFT] = 0
        integers[Setting.SEED_LOW] = sampling.seed & 0xFFFFFFFF
        integers[Setting.SEED_HIGH] = sampling.seed >> 32
        integers[Setting.TOP_K] = sampling.top_k if sampling.top_k < self.device.bias.shape[1] else 0
        integers[Setting.ADJUSTED] = has_penalties or bool(sampling.logit_bias) or sampling.min_tokens > 0
        integers[Setting.STOPS_FROM] = admission.num_prompt + sampling.min_tokens
        reals = settings.view(np.float32)
        reals[Setting.TEMPERATURE] = sampling.temperature
        reals[Setting.TOP_P] = sampling.top_p
        reals[Setting.MIN_P] = sampling.min_p
        reals[Setting.FREQUENCY_PENALTY] = sampling.frequency_penalty
        reals[Setting.PRESENCE_PENALTY] = sampling.presence_penalty
        reals[Setting.REPETITION_PENALTY] = sampling.repetition_penalty
        return settings

    def _reset_adjustments(self, admission: Admission) -> None:
        slot = admission.slot
        sampling = admission.sampling
        tokens = np.array(admission.token_ids)
        self.device.history[slot].zero_()
        if not admission.embedded:
            text_start = admission.encoder_kv.length if admission.encoder_kv else 0
            self._add_history(slot, np.unique(tokens[text_start : admission.num_prompt]), IN_PROMPT)
        self._add_history(slot, np.unique(sampling.stop_token_ids), IS_STOP)
        self._add_history(slot, tokens[admission.num_prompt :], 1)
        bias = self.device.bias[slot].zero_()
        if sampling.logit_bias:
            biased = upload(np.array(list(sampling.logit_bias)), self._device)
            amounts = upload(np.array(list(sampling.logit_bias.values()), np.float32), self._device)
            bias.index_copy_(0, biased, amounts)

    def _add_history(self, slot: int, tokens: NDArray[np.int64], amount: int) -> None:
        history = self.device.history[slot]
        tokens = tokens[tokens < len(history)]  # a tokenizer may have stop tokens that the model lacks
        if len(tokens):
            history.index_add_(0, upload(tokens, self._device), history.new_full((len(tokens),), amount))
