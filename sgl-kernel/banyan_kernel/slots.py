"""The layout of per-request state on the device, as the kernels read it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Setting(IntEnum):
    """The columns of `Slots.settings`. From TEMPERATURE on they hold the bits of a float32."""

    LENGTH = 0  # tokens whose KV is computed
    SEED_LOW = 1
    SEED_HIGH = 2
    TOP_K = 3  # 0 is off
    ADJUSTED = 4  # whether the slot's rows of `history` and `bias` are in use
    STOPS_FROM = 5  # the first position that may hold a stop token
    PREVIOUS_LENGTH = 6  # LENGTH before the slot's last step
    TEMPERATURE = 7  # 0 is greedy
    TOP_P = 8
    MIN_P = 9
    FREQUENCY_PENALTY = 10
    PRESENCE_PENALTY = 11
    REPETITION_PENALTY = 12
    ROPE_SHIFT = 13  # an integer: what images have added to the positions of the text after them, under M-RoPE


# An entry of `Slots.history` counts a token's uses in the output, under two flags.
IN_PROMPT = 1 << 30
IS_STOP = 1 << 29
USES = IS_STOP - 1

# Values of `SampleRows.mask_rows` that name no row of masks.
UNMASKED = -1  # any token may be drawn
BARRED = -2  # the node itself may not be accepted
MAX_NODES = 64


class Trees(NamedTuple):
    """Each slot's guesses at what follows its last token, which is node 0. A node comes after its ancestors.

    Bit d of node j's skips says that node j - d is not one of them. So a chain's are 0, as a plain token's are.
    """

    tokens: Tensor  # [slots, nodes] int32
    skips: Tensor  # [slots, nodes] int64


def ancestors(node: int, skips: int) -> list[int]:
    """The nodes above `node`, from the root to its parent."""
    return [other for other in range(node) if not skips >> (node - other) & 1]


def skips_of(node: int, ancestors: list[int]) -> int:
    return sum(1 << (node - other) for other in range(node) if other not in ancestors)


@dataclass(frozen=True)
class Slots:
    """A row for each slot. The first three are int32 views of one matrix, and share its stride."""

    settings: Tensor  # [slots, len(Setting)]
    pages: Tensor  # [slots, pages]
    tokens: Tensor  # [slots, positions]
    history: Tensor  # [slots, vocab] int32
    bias: Tensor  # [slots, vocab] float32
    trees: Trees
    page_size: int


class StepTokens(NamedTuple):
    """An entry for each token of a forward pass."""

    ids: Tensor
    positions: Tensor  # in its text, plus ROPE_SHIFT. A draft head's tokens, which have a lead, take no shift.
    key_indices: Tensor  # among its slot's keys. That is past its position, for a node that skips others.
    addresses: Tensor  # of its KV: page * page_size + offset
    skips: Tensor


class SampleRows(NamedTuple):
    """An int32 for each row of logits."""

    slots: Tensor
    offsets: Tensor  # from its slot's length to the key index of the token that the logits follow
    nodes: Tensor  # which node of the slot's tree that token is, or 0
    mask_rows: Tensor  # a row of `masks`, UNMASKED or BARRED
    masks: Tensor  # [any, ceil(vocab / 32)]: a set bit allows its token
    chosen: Tensor  # the output


class AcceptRows(NamedTuple):
    """An int32 for each row of a step, unless it says otherwise. The last three are outputs."""

    slots: Tensor
    counts: Tensor  # tokens that the step computed
    drafts: Tensor  # how many of them, at the end, are nodes below the root
    appends: Tensor  # 0 in the middle of a prompt, where the draw is dropped
    first_logits: Tensor  # the root's row of logits, which those of the other nodes follow
    logit_tokens: Tensor  # for each row of logits, the step's token that it follows
    paths: Tensor  # [rows, nodes]: the accepted nodes from the root down, and then -1
    tips: Tensor  # the step's token that is the last accepted node
    sources: Tensor  # for each of the step's tokens, the one whose KV moves to its index; written only for drafts


class Beam(NamedTuple):
    """Trees that grow by a level of `width` nodes at a time."""

    slots: Tensor  # [rows]
    scores: Tensor  # [rows, nodes] float32: the log-probability of the path to each node
    sources: Tensor  # [rows * width]: the row of logits that each node of the newest level came from
