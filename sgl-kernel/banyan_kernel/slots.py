"""The layout of per-request state on the device, as the kernels read it."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Setting(IntEnum):
    """The columns of `Slots.settings`. From TEMPERATURE on they hold the bits of a float32."""

    LENGTH = 0  # tokens whose KV is computed
    SEED_LOW = 1
    SEED_HIGH = 2
    TOP_K = 3  # 0 is off
    ADJUSTED = 4  # whether the slot's rows of `history` and `bias` are in use
    STOPS_FROM = 5  # the first position that may hold a stop token
    TEMPERATURE = 6  # 0 is greedy
    TOP_P = 7
    MIN_P = 8
    FREQUENCY_PENALTY = 9
    PRESENCE_PENALTY = 10
    REPETITION_PENALTY = 11


# An entry of `Slots.history` counts a token's uses in the output, under two flags.
IN_PROMPT = 1 << 30
IS_STOP = 1 << 29
USES = IS_STOP - 1


@dataclass(frozen=True)
class Slots:
    """A row for each slot. The first three are int32 views of one matrix, and share its stride."""

    settings: Tensor  # [slots, len(Setting)]
    pages: Tensor  # [slots, pages]
    tokens: Tensor  # [slots, positions]
    history: Tensor  # [slots, vocab] int32
    bias: Tensor  # [slots, vocab] float32
    page_size: int


@dataclass(frozen=True)
class SampleRows:
    """An int32 for each row of logits."""

    slots: Tensor
    counts: Tensor  # tokens that the step computed, by which the slot's length grows
    appends: Tensor  # 0 in the middle of a prompt, where the draw is dropped
    mask_rows: Tensor  # a row of `masks`, or -1
    masks: Tensor  # [any, ceil(vocab / 32)]: a set bit allows its token
    chosen: Tensor  # the output
