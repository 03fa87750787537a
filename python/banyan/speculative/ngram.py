"""Drafts by looking the end of a text up in the rest of it, and in the recent outputs that come before it."""

from collections.abc import Sequence

from torch import Tensor

import banyan_kernel
from banyan.speculative.drafter import TreeShape
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.slots import Slots

RECENT_TOKENS = 4096  # of other requests' outputs, in each slot


class NgramDrafter:
    def __init__(self, texts: Tensor) -> None:
        self.taps: dict[int, Tensor] = {}
        self._texts = texts

    def catch_up(self, slots: Slots, token_slots: Tensor, offsets: Tensor, sources: Tensor) -> None:
        """The slots hold their texts already."""

    def draft(self, shape: TreeShape, slots: Slots, row_slots: Tensor, tips: Tensor, work: Sequence[WorkList]) -> None:
        banyan_kernel.continue_matches(slots, row_slots, self._texts)
