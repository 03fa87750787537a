"""An encoder-decoder's pass over the prompts that a step admits. It runs eagerly, on all of them at once."""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

import banyan_kernel
from banyan.layers.forward_batch import ForwardBatch
from banyan.models.paired.model import Paired
from banyan.plan import Admission
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.slots import SlotTable
from banyan.runner.transfer import upload
from banyan_kernel.worklist import NO_WORK, Ints, Planner, Schedule, WorkSize, ordinals


class EncoderPass:
    """Implements crossing.PrefacePass."""

    def __init__(self, model: Paired, kv: Tensor, planner: Planner, slots: SlotTable, budget: int) -> None:
        self._model, self._kv, self._slots, self._planner = model, kv, slots, replace(planner, causal=False)
        tokens, rows = budget + model.spec.max_tokens, slots.padding_slot  # the last prompt may overdraw the budget
        self._buffer = StepBuffer(0, 0, Shape(tokens, planner.largest_size(tokens, rows)), rows, kv.device)

    def run(self, admitted: list[Admission]) -> None:
        assert not any(each.num_cached for each in admitted), "an encoder's input is never partly reused"
        prompts = [each.token_ids[: len(each.preface.prompt)] for each in admitted if each.preface]
        slots, counts = np.array([each.slot for each in admitted]), np.array(list(map(len, prompts)))
        places = ordinals(counts)
        addresses = self._slots.addresses(slots.repeat(counts), places)
        schedule = self._planner.plan(slots, counts, counts, [0] * len(slots))
        ids = np.array(list(chain.from_iterable(prompts)))
        self._launch([ids, places, addresses, (counts - 1).repeat(counts)], schedule, schedule.size)

    def warm_up(self, tokens: int) -> None:
        self._launch([np.zeros(tokens, np.int64)] * 4, NO_WORK, WorkSize(1, 1, 1))

    def _launch(self, columns: list[Ints], schedule: Schedule, size: WorkSize) -> None:
        ids, places, addresses, last_places = (upload(column.astype(np.int32), self._kv.device) for column in columns)
        self._buffer.fill(Rows.none(), schedule, len(ids))
        # Attention is told that each token is at its prompt's end, and so shows it the whole prompt.
        work = replace(
            self._buffer.inputs(len(ids)).work_list(last_places, self._slots.device.pages, size), places=places
        )
        self._model.encode(
            ForwardBatch(ids, places, addresses, self._kv, partial(banyan_kernel.attention, work=work)), work
        )
