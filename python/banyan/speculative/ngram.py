"""Drafts by looking the end of a text up in the rest of it."""

from torch import Tensor

import banyan_kernel
from banyan.speculative.drafter import TreeShape
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.slots import Slots


class NgramDrafter:
    def __init__(self) -> None:
        self.taps: dict[int, Tensor] = {}

    def cost(self, shape: TreeShape) -> float:
        return 0.02

    def catch_up(self, slots: Slots, token_slots: Tensor, offsets: Tensor, sources: Tensor) -> None:
        """The slots hold their texts already."""

    def draft(self, shape: TreeShape, slots: Slots, row_slots: Tensor, tips: Tensor, work: WorkList | None) -> None:
        banyan_kernel.continue_matches(slots, row_slots)
