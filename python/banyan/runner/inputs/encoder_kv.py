"""The passes that compute prefaces, as cross_planner.PrefacePass describes. They run eagerly."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

import banyan_kernel
from banyan.layers.forward_batch import ForwardBatch
from banyan.models.cross_decoder import CrossDecoder
from banyan.models.seq2seq.model import Seq2Seq
from banyan.protocol.messages import Finish
from banyan.protocol.plan import StepPlan
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.host_copies import upload
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.slots import SlotTable
from banyan_kernel.worklist import NO_WORK, Ints, Planner, Schedule, WorkSize, ordinals


class EncoderPass:
    """Encodes all of a step's new prompts at once."""

    def __init__(self, model: Seq2Seq, kv: Tensor, planner: Planner, slots: SlotTable, budget: int) -> None:
        self._model, self._kv, self._slots, self._planner = model, kv, slots, replace(planner, causal=False)
        tokens, rows = budget + model.spec.max_tokens, slots.padding_slot  # the last prompt may overdraw the budget
        self._buffer = StepBuffer(0, 0, Shape(tokens, planner.largest_size(tokens, rows)), rows, kv.device)

    def run(self, plan: StepPlan) -> dict[int, Finish]:
        admitted = [each for each in plan.admitted if each.preface and each.num_cached < each.preface.places]
        assert not any(each.num_cached for each in admitted), "an encoder's input is never partly reused"
        prompts = [each.token_ids[: len(each.preface.prompt)] for each in admitted if each.preface]
        slots, counts = np.array([each.slot for each in admitted]), np.array(list(map(len, prompts)))
        places = ordinals(counts)
        addresses = self._slots.addresses(slots.repeat(counts), places)
        schedule = self._planner.plan(slots, counts, counts, [0] * len(slots))
        ids = np.array(list(chain.from_iterable(prompts)))
        self._launch([ids, places, addresses, (counts - 1).repeat(counts)], schedule, schedule.size)
        return {}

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


@dataclass
class PicturePass:
    """Takes one picture at a time, so that a prompt with many needs no more memory."""

    model: CrossDecoder
    kv: Tensor
    vision: VisionEncoder
    slots: SlotTable

    def run(self, plan: StepPlan) -> dict[int, Finish]:
        failures: dict[int, Finish] = {}
        for each in plan.pictures:
            shown, failed = self.vision.embed(replace(plan, pictures=[each]))
            failures |= failed
            for _, vectors in shown:
                places = np.arange(each.picture.stop - len(vectors), each.picture.stop)
                addresses = self.slots.addresses(np.full_like(places, plan.slots[each.row]), places)
                self.model.store(vectors, upload(addresses, self.kv.device), self.kv)
        return failures

    def warm_up(self, tokens: int) -> None:
        vectors = self.kv.new_zeros(tokens, self.model.spec.hidden_size)
        self.model.store(vectors, vectors.new_zeros(tokens).long(), self.kv)
