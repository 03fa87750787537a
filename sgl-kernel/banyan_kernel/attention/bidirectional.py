"""Bidirectional attention within spans of a causal text, such as Gemma's images, on kernels that are causal.

The spans' tokens get a pass of their own. In it each claims a position LEAD later than its true one, and its keys end
with its span, so it sees all of the span. A window is made LEAD longer, so it still begins where the true one does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banyan_kernel.attention.worklist import Ints, Schedule, WorkPlanner

LEAD = 1 << 16  # more tokens than any span has
WHOLE_RESULT = -1  # as an item's part


class BidirectionalSpan(NamedTuple):
    slot: int
    positions: range


def plan_spans(planner: WorkPlanner, spans: Sequence[BidirectionalSpan]) -> Schedule:
    """Plans the spans' tokens, laid end to end. Each item is wide and has all its keys, so nothing is merged."""
    items = []
    first_token = 0
    for slot, positions in spans:
        for offset in range(0, len(positions), planner.wide.tokens):
            tokens = min(planner.wide.tokens, len(positions) - offset)
            items.append((first_token + offset, tokens, slot, 0, positions.stop, WHOLE_RESULT))
        first_token += len(positions)
    return Schedule(np.array(items), wide_items=len(items), part_starts=np.zeros(first_token + 1, np.int64))


def claimed_positions(spans: Sequence[BidirectionalSpan]) -> Ints:
    return np.concatenate([span.positions for span in spans]) + LEAD


def claimed_window(window: int | None) -> int | None:
    return None if window is None else window + LEAD
