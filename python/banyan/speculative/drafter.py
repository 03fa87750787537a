"""What the runner asks of a drafter. Whatever it drafts, the output is the same: only the speed depends on it."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from banyan.settings.config import SpeculationConfig, StartupError
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.slots import MAX_NODES, Slots
from banyan_kernel.state_rows import SHORT_ROW

logger = logging.getLogger(__name__)

COPIED_NODES = SHORT_ROW  # a longer row would take a recurrent layer's slower kernels, which are for prompts


class TreeShape(NamedTuple):
    """`depth` levels of `width` nodes are grown, and the best `nodes` are kept, the root among them."""

    depth: int
    width: int
    nodes: int


class Drafter(Protocol):
    taps: dict[int, Tensor]  # where the model leaves the stream that enters these layers, by token

    def catch_up(self, slots: Slots, token_slots: Tensor, offsets: Tensor, sources: Tensor) -> None:
        """Takes in the tokens of the step that has just been accepted. It is called whether or not `draft` follows."""

    def draft(self, shape: TreeShape, slots: Slots, row_slots: Tensor, tips: Tensor, work: Sequence[WorkList]) -> None:
        """Writes the slots' trees. It gets a work list for each of its caches, with `shape.width` tokens a row."""


def tree_shapes(config: SpeculationConfig, chains_only: bool = False) -> list[TreeShape]:
    """The tree that the flags ask for, and the chains that it shrinks to. A recurrent state can follow only chains."""
    depth = config.speculative_num_steps
    nodes = config.speculative_num_draft_tokens
    if config.speculative_algorithm == "NGRAM":
        depth = depth or (nodes or 8) - 1
        width = 1
    elif config.speculative_algorithm in ("NEXTN", "FROZEN_KV_MTP"):  # these were trained on chains
        depth = depth or 3
        width = config.speculative_eagle_topk or 1
    else:
        depth = depth or 4
        width = config.speculative_eagle_topk or 4
    if chains_only and width > 1:
        if config.speculative_eagle_topk:
            logger.warning("--speculative-eagle-topk is taken as 1: a model with recurrent layers drafts chains.")
        width = 1
    if depth * width >= MAX_NODES:
        raise StartupError(
            f"--speculative-num-steps times --speculative-eagle-topk is {depth * width}: keep it under {MAX_NODES}."
        )
    nodes = min(nodes or (8 if width > 1 else depth + 1), depth * width + 1)
    full = TreeShape(min(depth, nodes - 1), width, nodes)
    chains = [TreeShape(short, 1, short + 1) for short in (3, 1) if short <= depth and short + 1 < nodes]
    return [full, *chains]


def copied_nodes(config: SpeculationConfig, largest: TreeShape) -> int:
    """Of the chain that a long match gives in place of a head's tree, or 0 if the head's always stands."""
    if config.disable_speculative_copying:
        return 0
    return config.speculative_num_draft_tokens or max(COPIED_NODES, largest.nodes)
