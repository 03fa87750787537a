"""Lets the tokens of an image see one another, in the layers where the model has it so.

After such a layer's causal attention, the step's image tokens attend a second time, and that result replaces the first.
The scheduler never splits these images. A step without one launches nothing here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from banyan.layers.forward_batch import Attend, ForwardBatch
from banyan.models.interface import Model
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.caches.paged_kv import attention_variant
from banyan.runner.host_copies import upload
from banyan.runner.inputs.interface import StepInput
from banyan.runner.step import Launch, Step
from banyan_kernel.attention.backends import AttentionBackend, choose_backend
from banyan_kernel.attention.bidirectional import BidirectionalSpan, claimed_positions, claimed_window, plan_spans
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList


def bidirectional_layers(model: Model) -> list[int]:
    """As indices among the whole model's caches."""
    return [
        index for index, cache in enumerate(model.caches) if cache.attention and cache.attention.bidirectional_images
    ]


class BidirectionalImages(StepInput):
    def __init__(self, model: Model, groups: CacheGroups) -> None:
        layout = groups.pool.layout
        self._device = groups.pool.device
        self._padding_slot = groups.slots.padding_slot
        self._pages = groups.pages
        self._layers: dict[AttentionVariant, list[int]] = {}
        for layer in bidirectional_layers(model):
            if layer in model.held_caches:
                variant = attention_variant([layout.caches[layer]], layout, self._device)
                self._layers.setdefault(variant, []).append(layer)
        # For the next launch alone, which is eager: each image, by the index of its first token in the step.
        self._images: dict[int, BidirectionalSpan] = {}

    def prepare(self, step: Step) -> None:
        plan = step.plan
        if not plan.multimodal:
            return
        step.eager = True
        first_tokens = [0, *accumulate(plan.counts)]
        for row, item in plan.multimodal:
            offset = item.start - plan.starts[row]
            assert 0 <= offset <= plan.counts[row] - item.length, "a chunk holds all of an image, or none of it"
            self._images[first_tokens[row] + offset] = BidirectionalSpan(plan.slots[row], range(item.start, item.stop))

    def warm_up(self, tokens: int) -> None:
        """The second pass has kernels of its own, so the launch that follows takes a padding token for an image."""
        self._images = {0: BidirectionalSpan(self._padding_slot, range(1))}

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        images = self._images
        if not images:
            return batch
        self._images = {}
        indices = [first + np.arange(len(span.positions)) for first, span in images.items()]
        image_tokens = upload(np.concatenate(indices), self._device)
        caches = dict(batch.caches)
        for variant, layers in self._layers.items():
            backend = choose_backend(variant)
            work = self._work_list(backend, variant, list(images.values()))
            for layer in layers:
                cache = batch.kv(layer)
                own_work = replace(work, pages=self._pages[layer].table.slots.pages)
                caches[layer] = replace(cache, attend=_TwoPasses(cache.attend, backend, own_work, image_tokens))
        return replace(batch, caches=caches)

    def _work_list(
        self, backend: AttentionBackend, variant: AttentionVariant, spans: Sequence[BidirectionalSpan]
    ) -> WorkList:
        """Without its pages, which differ by layer."""
        schedule = plan_spans(backend.planner(variant), spans)
        return WorkList(
            bounds=self._upload(schedule.bounds),
            items=self._upload(schedule.items),
            part_starts=self._upload(schedule.part_starts),
            positions=self._upload(claimed_positions(spans)),
            pages=torch.empty(0),
            size=schedule.size,
        )

    def _upload(self, values: ArrayLike) -> Tensor:
        return upload(np.array(values, np.int32), self._device)


@dataclass(frozen=True)
class _TwoPasses:
    """Implements Attend."""

    causal: Attend
    backend: AttentionBackend
    work: WorkList
    image_tokens: Tensor

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, **options: Any
    ) -> Tensor:
        attended = self.causal(q, keys, values, scale, window, **options)
        image_queries = q.index_select(0, self.image_tokens)
        again = self.backend.run(image_queries, keys, values, scale, claimed_window(window), self.work, **options)
        return attended.index_copy_(0, self.image_tokens, again)
