"""Grows the trees of tokens that the next step verifies. Launch latency bounds all of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.reference.drafting import LONG_MATCH, LONGEST_MATCH, SHORTLIST
from banyan_kernel.reference.sampling import LIMIT
from banyan_kernel.slots import Beam, Slots, Trees
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.sampling import LENGTH, TEMPERATURE, gumbel, real_setting

BLOCK = tl.constexpr(1024)  # of the vocabulary, or of a text
_LIMIT = tl.constexpr(LIMIT)
_NONE = tl.constexpr(-float("inf"))
_LONGEST_MATCH = tl.constexpr(LONGEST_MATCH)
_LONG_MATCH = tl.constexpr(LONG_MATCH)
_SHORTLIST = tl.constexpr(SHORTLIST)
BLOCK_CLASSES = tl.constexpr(4)  # how many of the shortlist's classes one program rescores


def rescore_shortlist(logits: Tensor, x: Tensor, matrix: Tensor) -> None:
    vocab, hidden = matrix.shape
    members = vocab // SHORTLIST  # token ids in a class
    _rescore_shortlist[len(x), SHORTLIST // BLOCK_CLASSES.value](
        logits,
        x,
        matrix,
        MEMBERS=members,
        HIDDEN=hidden,
        BLOCK_MEMBERS=triton.next_power_of_2(members),
        BLOCK_HIDDEN=triton.next_power_of_2(hidden),
        num_warps=16,
        **chained(logits),
    )


@triton.jit
def _rescore_shortlist(
    logits: tl.tensor, x: tl.tensor, matrix: tl.tensor, MEMBERS: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    logits += row * MEMBERS * _SHORTLIST
    classes = tl.program_id(1) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    member = tl.arange(0, BLOCK_MEMBERS)[:, None]
    rough = tl.load(logits + member * _SHORTLIST + classes[None, :], member < MEMBERS, _NONE).to(tl.float32)
    best = tl.minimum(tl.argmax(rough, 0), MEMBERS - 1)  # among NaNs, it may pick the padding
    tokens = best * _SHORTLIST + classes

    column = tl.arange(0, BLOCK_HIDDEN)[None, :]
    inputs = tl.load(x + row * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    weights = tl.load(matrix + tokens[:, None].to(tl.int64) * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    tl.store(logits + tokens, tl.sum(weights * inputs, 1))


def branch(logits: Tensor, vocabulary: Tensor, slots: Slots, beam: Beam, level: int) -> None:
    """Each block of the vocabulary offers its best few tokens, and then a block for each row chooses among them."""
    count, vocab = logits.shape
    width = len(logits) // len(beam.slots)
    blocks = triton.cdiv(vocab, BLOCK.value)
    padded_width = triton.next_power_of_2(width)
    padded_blocks = triton.next_power_of_2(blocks)
    sizes = width, padded_width, padded_blocks
    values = logits.new_empty(count, padded_blocks, padded_width, dtype=torch.float32)
    tokens = torch.empty_like(values, dtype=torch.int32)
    log_sums = values.new_empty(count, padded_blocks)
    offers = values, tokens, log_sums
    _offer[(count, blocks)](
        logits, vocabulary, slots.settings, slots.settings.stride(0), beam.slots, *offers, level, vocab, *sizes,
        **chained(logits),
    )  # fmt: skip
    nodes = slots.trees.tokens.shape[1]
    _choose[(len(beam.slots),)](*offers, *slots.trees, *beam, level, blocks, nodes, *sizes, **chained(logits))


@triton.jit(do_not_specialize=["level"])
def _offer(
    logits: tl.tensor, vocabulary: tl.tensor, settings: tl.tensor, stride: int, slots: tl.tensor, values: tl.tensor,
    tokens: tl.tensor, log_sums: tl.tensor, level: int,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCKS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the WIDTH best logits of one block of one row, their tokens, and the block's log-sum-exp."""
    follow(CHAINED)
    row = tl.program_id(0)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    settings += tl.load(slots + row // WIDTH).to(tl.int64) * stride
    token = tl.load(vocabulary + index, index < VOCAB, 0)
    x = tl.load(logits + row.to(tl.int64) * VOCAB + index, index < VOCAB, 0.0).to(tl.float32)
    if real_setting(settings, TEMPERATURE) > 0:
        x = x / real_setting(settings, TEMPERATURE) + gumbel(settings, tl.load(settings + LENGTH) + level + 1, token)
    x = tl.where(index < VOCAB, tl.where(x > -_LIMIT, tl.minimum(x, _LIMIT), -_LIMIT), _NONE)
    at = row * BLOCKS + tl.program_id(1)
    for rank in tl.static_range(WIDTH):
        best, where = tl.max(x, 0, return_indices=True)
        if rank == 0:
            tl.store(log_sums + at, best + tl.log(tl.sum(tl.exp(x - best))))
        taken = tl.arange(0, BLOCK) == where
        tl.store(values + at * PADDED + rank, best)
        tl.store(tokens + at * PADDED + rank + 0 * index, token, taken)
        x = tl.where(taken, _NONE, x)


@triton.jit(do_not_specialize=["level"])
def _choose(
    values: tl.tensor, tokens: tl.tensor, log_sums: tl.tensor, tree_tokens: tl.tensor, tree_skips: tl.tensor,
    slots: tl.tensor, scores: tl.tensor, sources: tl.tensor, level: int, OFFERS: tl.constexpr, NODES: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCKS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Makes a row's WIDTH likeliest offers, over all its parents, the nodes of the new level."""
    follow(CHAINED)
    row = tl.program_id(0)
    parent = tl.arange(0, PADDED)[:, None]
    tree = tl.load(slots + row) * NODES
    first_parent = tl.maximum(1 + (level - 1) * WIDTH, 0)
    is_parent = parent < tl.where(level > 0, WIDTH, 1)
    first = (row * WIDTH + parent) * BLOCKS
    block = tl.arange(0, BLOCKS)[None, :]
    sums = tl.load(log_sums + first + block, is_parent & (block < OFFERS), _NONE)
    peak = tl.maximum(tl.max(sums, 1, keep_dims=True), -_LIMIT)
    total = peak + tl.log(tl.maximum(tl.sum(tl.exp(sums - peak), 1, keep_dims=True), 1.0))
    offer = tl.arange(0, BLOCKS * PADDED)[None, :]
    offered = is_parent & (offer // PADDED < OFFERS) & (offer % PADDED < WIDTH)
    score = tl.load(values + first * PADDED + offer, offered, _NONE) - total
    score += tl.load(scores + row * NODES + first_parent + parent, is_parent & (level > 0), 0.0)
    index = parent * (BLOCKS * PADDED) + offer

    child = tl.arange(0, PADDED)
    winners = tl.zeros([PADDED], tl.int32)
    bests = tl.zeros([PADDED], tl.float32)
    for rank in tl.static_range(WIDTH):
        # An argmax would need the scores flat, and Triton's compiler shuffles a reshape that only feeds a reduction.
        best = tl.max(score)
        where = tl.min(tl.where(score == best, index, PADDED * BLOCKS * PADDED))
        winners = tl.where(child == rank, where, winners)
        bests = tl.where(child == rank, best, bests)
        score = tl.where(index == where, _NONE, score)
    real = child < WIDTH
    node = 1 + level * WIDTH + child
    above = winners // (BLOCKS * PADDED)
    gap = (node - first_parent - above).to(tl.int64)
    inherited = tl.load(tree_skips + tree + first_parent + above, real & (level > 0), 0)
    tl.store(tree_tokens + tree + node, tl.load(tokens + row * WIDTH * BLOCKS * PADDED + winners, real, 0), real)
    tl.store(tree_skips + tree + node, (inherited << gap) | ((tl.full([PADDED], 1, tl.int64) << gap) - 2), real)
    tl.store(scores + row * NODES + node, bests, real)
    tl.store(sources + row * WIDTH + child, row * WIDTH + above, real)


def prune(grown: Trees, beam: Beam, nodes: int, trees: Trees) -> None:
    size = grown.tokens.shape[1]
    _prune[(len(beam.slots),)](
        *grown, beam.slots, beam.scores, *trees, nodes, size, trees.tokens.shape[1], triton.next_power_of_2(size),
        **chained(beam.slots),
    )  # fmt: skip


@triton.jit(do_not_specialize=["nodes"])
def _prune(
    grown_tokens: tl.tensor, grown_skips: tl.tensor, slots: tl.tensor, scores: tl.tensor, tree_tokens: tl.tensor,
    tree_skips: tl.tensor, nodes: int,
    GROWN: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    slot = tl.load(slots + tl.program_id(0))
    node = tl.arange(0, BLOCK)
    drafted = (node > 0) & (node < nodes)
    score = tl.where(node == 0, -_NONE, tl.load(scores + tl.program_id(0) * GROWN + node, drafted, _NONE))
    # No child scores more than its parent, which is older. So every node ranks after its ancestors.
    age = node[:, None] - node[None, :]
    ahead = (score[None, :] > score[:, None]) | ((score[None, :] == score[:, None]) & (age > 0))
    rank = tl.sum(ahead.to(tl.int32), 1)
    skips = tl.load(grown_skips + slot * GROWN + node, drafted, 0)
    is_ancestor = (age > 0) & (((skips[:, None] >> tl.maximum(age, 0)) & 1) == 0)
    bits = (ahead & ~is_ancestor).to(tl.int64) << tl.maximum(rank[:, None] - rank[None, :], 0)
    kept = drafted & (rank < KEPT)
    tl.store(tree_tokens + slot * KEPT + rank, tl.load(grown_tokens + slot * GROWN + node, kept, 0), kept)
    tl.store(tree_skips + slot * KEPT + rank, tl.sum(bits, 1), kept)


def continue_matches(slots: Slots, row_slots: Tensor, texts: Tensor) -> None:
    nodes = slots.trees.tokens.shape[1]
    earlier = texts.shape[1] - slots.tokens.shape[1]
    _continue_matches[(len(row_slots),)](
        slots.settings, texts, texts.stride(0), slots.trees.tokens, row_slots, earlier, nodes,
        triton.next_power_of_2(nodes), num_warps=8, **chained(row_slots),
    )  # fmt: skip


@triton.jit
def _continue_matches(
    settings: tl.tensor, texts: tl.tensor, stride: int, tree_tokens: tl.tensor, slots: tl.tensor,
    EARLIER: tl.constexpr, NODES: tl.constexpr, PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    length = tl.load(settings + slot * stride + LENGTH)
    if length > 0:
        text = texts + slot * stride
        last = EARLIER + length
        _, end = _best_match(text, last, _LONGEST_MATCH)
        node = tl.arange(0, PADDED)
        drafts = _continuation(text, last, end, node)
        tl.store(tree_tokens + slot * NODES + node, drafts, (node > 0) & (node < NODES))


def copy_long_matches(slots: Slots, row_slots: Tensor, grown: int, copied: Tensor) -> None:
    nodes = slots.trees.tokens.shape[1]
    _copy_long_matches[(len(row_slots),)](
        slots.settings, slots.tokens, slots.tokens.stride(0), *slots.trees, row_slots, copied, grown, nodes,
        triton.next_power_of_2(nodes), num_warps=8, **chained(row_slots),
    )  # fmt: skip


@triton.jit(do_not_specialize=["grown"])
def _copy_long_matches(
    settings: tl.tensor, tokens: tl.tensor, stride: int, tree_tokens: tl.tensor, tree_skips: tl.tensor,
    slots: tl.tensor, copied: tl.tensor, grown: int, NODES: tl.constexpr, PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    last = tl.load(settings + slot * stride + LENGTH)
    if last > 0:
        text = tokens + slot * stride
        length, end = _best_match(text, last, _LONG_MATCH)
        is_long = length == _LONG_MATCH
        tl.store(copied + row, is_long.to(tl.int32))

        kept = tl.where(is_long, 1, grown)
        node = tl.arange(0, PADDED)
        is_written = (node >= kept) & (node < NODES)
        # A node below the last kept one skips the same nodes as that does, which lie further back from it.
        inherited = tl.load(tree_skips + slot * NODES + kept - 1, kept > 1, 0)
        distance = tl.maximum(node - kept + 1, 0).to(tl.int64)
        tl.store(tree_tokens + slot * NODES + node, _continuation(text, last, end, node), is_written)
        tl.store(tree_skips + slot * NODES + node, inherited << distance, is_written)
    else:
        tl.store(copied + row, 0)


@triton.jit
def _best_match(text: tl.tensor, last: tl.tensor, LONGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The length of the longest earlier match of what ends at `last`, and where the latest of that length ends."""
    best = tl.zeros([BLOCK], tl.int64)  # a match's length in the high 32 bits, and its end in the low ones
    for first in range(0, last, BLOCK):
        end = first + tl.arange(0, BLOCK)
        length = tl.zeros([BLOCK], tl.int64)
        matches = end < last
        for back in tl.static_range(LONGEST):
            earlier = tl.load(text + end - back, (end >= back) & (end < last), -1)
            matches &= earlier == tl.load(text + last - back, last >= back, -2)
            length += matches.to(tl.int64)
        best = tl.maximum(best, tl.where(end < last, (length << 32) + end, 0))
    found = tl.max(best)
    return (found >> 32).to(tl.int32), found.to(tl.int32)


@triton.jit
def _continuation(text: tl.tensor, last: tl.tensor, end: tl.tensor, node: tl.tensor) -> tl.tensor:
    """The token for each node from 1 on. At the text's end it starts over."""
    return tl.load(text + end + 1 + tl.maximum(node - 1, 0) % (last - end))
