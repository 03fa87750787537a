"""The gated delta rule: its weights, and where a step's rows find and leave their state."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

LEGS = 3


class Route(IntEnum):
    """The columns of a row. It runs in legs, and after each, a state id takes the state. Id 0 stands for none."""

    FIRST_TOKEN = 0
    SOURCE = 1  # the id of the state before its tokens; with none, the state is zero
    ENDS = 2  # of each leg, in tokens from the first. The last leg ends with the row, and an unused one at 0.
    PAGES = ENDS + LEGS


ROUTE_COLUMNS = Route.PAGES + LEGS


class StateRows(NamedTuple):
    """All int32. A row's last state may be its source. No other state that is written is used twice in a step.

    A row of no tokens does nothing. Tokens in no row may hold anything, and so may their outputs.
    """

    routes: Tensor  # [rows, ROUTE_COLUMNS]
    long_rows: Tensor  # [1]: no row from this one on has several tokens
    sources: Tensor  # [slots]: Route.SOURCE again
    token_slots: Tensor  # [tokens]
    offsets: Tensor  # [tokens]: within its row


@dataclass(frozen=True)
class Delta:
    """One layer's small weights. Each key head serves as many adjacent value heads."""

    taps: Tensor  # [channels, 1, taps] of the causal convolution, the last for the token itself
    log_rates: Tensor  # [value heads] float32, as is the next
    rate_bias: Tensor
    norm: Tensor  # [value_dim]
    eps: float
