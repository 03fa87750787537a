"""Computes the KV that cross attention reads, eagerly, at the start of the step that admits its request.

The rest of that step is an ordinary one, which takes the encoder KV for a cached prefix.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import Attend, ForwardBatch, KVCache, no_attention
from banyan.models.interface import CrossEncoder, Model
from banyan.protocol.messages import Finish
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.host_copies import upload
from banyan.runner.inputs.interface import StepInput
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.limits import Limits
from banyan.runner.step import Launch, Step
from banyan_kernel.attention.backends import choose_backend
from banyan_kernel.attention.worklist import Ints, Schedule, WorkSize, ordinals


class EncoderKVInput(StepInput):
    """A subclass says where the vectors come from."""

    def __init__(self, encoder: CrossEncoder, groups: CacheGroups) -> None:
        slots = groups.slots
        self._encoder = encoder
        self._pages = groups.pages
        [self._table] = {layer.table for layer in groups.pages.values()}
        self._device = slots.cells.device
        self._text_starts = slots.add_column(1)

    def prepare(self, step: Step) -> None:
        for admission in step.plan.admitted:
            self._text_starts.write(admission.slot, [admission.encoder_kv.length if admission.encoder_kv else 0])
        step.first_keys = self._text_starts.host[step.rows.slots, 0].astype(np.int64)
        if step.plan.encodings:
            step.before_launch.append(self._compute)

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        text_starts = self._text_starts.device.index_select(0, launch.inputs.token_slots)[:, 0]
        return replace(batch, positions=batch.positions - text_starts)

    def _compute(self, step: Step) -> None:
        raise NotImplementedError

    def _batch(self, ids: Tensor, positions: Tensor, addresses: Tensor, attend: Attend) -> ForwardBatch:
        caches = {index: KVCache(keys, values, addresses, attend) for index, (_, keys, values) in self._pages.items()}
        return ForwardBatch(ids, positions, caches)

    def _upload(self, column: Ints) -> Tensor:
        return upload(column.astype(np.int32), self._device)


class PromptEncoder(EncoderKVInput):
    """For an encoder-decoder. It encodes all of a step's new prompts at once."""

    def __init__(self, encoder: CrossEncoder, groups: CacheGroups, limits: Limits) -> None:
        super().__init__(encoder, groups)
        assert encoder.about is not None
        variant = groups.variant(groups.pool.layout.full[0])
        self._backend = choose_backend(variant)
        self._planner = replace(self._backend.planner(variant), causal=False)
        tokens = limits.tokens + encoder.about.max_tokens  # the last prompt may overdraw the step's budget
        self._buffer = StepBuffer(0, 0, tokens, groups.slots.padding_slot, self._device)
        self._work_list = self._buffer.add_work_list(self._planner, tokens, limits.rows)

    def warm_up(self, tokens: int) -> None:
        self._launch([np.zeros(tokens, np.int64)] * 4, Shape(tokens, (WorkSize(1, 1, 1),)), {})

    def _compute(self, step: Step) -> None:
        encodings = step.plan.encodings
        slots = step.rows.slots[[encoding.row for encoding in encodings]]
        counts = np.array([len(encoding.token_ids) for encoding in encodings])
        ids = np.array(list(chain.from_iterable(encoding.token_ids for encoding in encodings)))
        positions = ordinals(counts)
        addresses = self._table.addresses(slots.repeat(counts), positions)
        last_positions = (counts - 1).repeat(counts)
        schedule = self._planner.plan(slots, counts, counts, [0] * len(slots))
        shape = Shape(len(ids), (schedule.size,))
        self._launch([ids, positions, addresses, last_positions], shape, {self._work_list: schedule})

    def _launch(self, columns: Sequence[Ints], shape: Shape, schedules: dict[int, Schedule]) -> None:
        ids, positions, addresses, last_positions = map(self._upload, columns)
        self._buffer.fill(Rows.none(), shape, schedules)
        # Attention is told that each token is at its prompt's end, and so shows it the whole prompt.
        work = self._buffer.inputs(shape).work_list(self._work_list, last_positions, self._table.slots.pages)
        attend = partial(self._backend.run, work=replace(work, bias_positions=positions))
        batch = self._batch(ids, positions, addresses, attend)
        self._encoder.store(self._encoder.encode(batch), batch)


class ImageEncoder(EncoderKVInput):
    """For a decoder that attends across to images. It takes one at a time, so that many need no more memory."""

    def __init__(self, model: Model, vision: VisionEncoder, groups: CacheGroups) -> None:
        assert model.cross_encoder is not None
        super().__init__(model.cross_encoder, groups)
        self._vision = vision
        self._blank = model.embedding.new_zeros(0, model.spec.hidden_size)

    def warm_up(self, tokens: int) -> None:
        self._store(self._blank.new_zeros(tokens, self._blank.shape[1]), np.zeros(tokens, np.int64))

    def _compute(self, step: Step) -> None:
        for encoding in step.plan.encodings:
            slot = step.plan.slots[encoding.row]
            for item in encoding.items:
                [(_, vectors)] = self._vision.vectors([item])
                if isinstance(vectors, Finish):
                    step.failures[encoding.row] = vectors
                    continue
                positions = np.arange(max(item.start, encoding.start), item.stop)
                addresses = self._table.addresses(np.full_like(positions, slot), positions)
                self._store(vectors[len(vectors) - len(positions) :], addresses)

    def _store(self, vectors: Tensor, addresses: Ints) -> None:
        no_tokens = torch.empty(0, dtype=torch.int32, device=self._device)
        self._encoder.store(vectors, self._batch(no_tokens, no_tokens, self._upload(addresses), no_attention))
