"""From slots to a step's tokens, and from its draws back to the slots. Launch latency bounds all of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.slots import BARRED, AcceptRows, Setting, Slots, StepTokens
from banyan_kernel.triton.launch import chained, follow

LENGTH = tl.constexpr(Setting.LENGTH.value)
PREVIOUS_LENGTH = tl.constexpr(Setting.PREVIOUS_LENGTH.value)
ADJUSTED = tl.constexpr(Setting.ADJUSTED.value)
ROPE_SHIFT = tl.constexpr(Setting.ROPE_SHIFT.value)
_BARRED = tl.constexpr(BARRED)


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)


def prepare_tokens(
    slots: Slots, token_slots: Tensor, offsets: Tensor, nodes: Tensor, base: Setting, lead: int
) -> StepTokens:
    """This launch is not chained and releases nothing, so later kernels may read its outputs before they wait."""
    ids, positions, key_indices, addresses = (torch.empty_like(offsets) for _ in range(4))
    tokens = StepTokens(ids, positions, key_indices, addresses, torch.empty_like(offsets, dtype=torch.int64))
    count = len(offsets)
    block = 128
    trees = slots.trees
    _prepare[(triton.cdiv(count, block),)](
        slots.settings, slots.pages, slots.tokens, slots.tokens.stride(0), trees.tokens, trees.skips, token_slots,
        offsets, nodes, *tokens, count,
        BASE=base.value,
        LEAD=lead,
        NODES=trees.tokens.shape[1],
        PAGE=slots.page_size,
        BLOCK=block,
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["count"])
def _prepare(
    settings: tl.tensor, pages: tl.tensor, tokens: tl.tensor, stride: int, tree_tokens: tl.tensor,
    tree_skips: tl.tensor, token_slots: tl.tensor, offsets: tl.tensor, nodes: tl.tensor, ids: tl.tensor,
    positions: tl.tensor, key_indices: tl.tensor, addresses: tl.tensor, skips: tl.tensor, count: int,
    BASE: tl.constexpr, LEAD: tl.constexpr, NODES: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    slot = tl.load(token_slots + token).to(tl.int64)
    node = tl.load(nodes + token)
    row = slot * stride
    key_index = tl.maximum(tl.load(settings + row + BASE) + tl.load(offsets + token), 0)
    skipped = tl.load(tree_skips + slot * NODES + node, node > 0, 0)
    drafted = tl.load(tree_tokens + slot * NODES + node)
    tl.store(ids + token, tl.where(node > 0, drafted, tl.load(tokens + row + key_index + LEAD)))
    position = tl.maximum(key_index - count_bits(skipped), 0)
    if LEAD == 0:
        position += tl.load(settings + row + ROPE_SHIFT)
    tl.store(positions + token, position)
    tl.store(key_indices + token, key_index)
    tl.store(addresses + token, tl.load(pages + row + key_index // PAGE) * PAGE + key_index % PAGE)
    tl.store(skips + token, skipped)


def accept(slots: Slots, rows: AcceptRows, chosen: Tensor, mask_rows: Tensor) -> None:
    nodes = slots.trees.tokens.shape[1]
    _accept[(len(rows.slots),)](
        slots.settings, slots.tokens, slots.tokens.stride(0), slots.history, *slots.trees, *rows, chosen, mask_rows,
        VOCAB=slots.history.shape[1],
        NODES=nodes,
        BLOCK=max(2, triton.next_power_of_2(nodes)),
        num_warps=1,
        **chained(chosen),
    )  # fmt: skip


@triton.jit
def _accept(
    settings: tl.tensor, tokens: tl.tensor, stride: int, history: tl.tensor, tree_tokens: tl.tensor,
    tree_skips: tl.tensor, slots: tl.tensor, counts: tl.tensor, drafts: tl.tensor, appends: tl.tensor,
    first_logits: tl.tensor, logit_tokens: tl.tensor, paths: tl.tensor, tips: tl.tensor, sources: tl.tensor,
    chosen: tl.tensor, mask_rows: tl.tensor,
    VOCAB: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes a row, and walks down its tree from the root."""
    follow(CHAINED)
    row = tl.program_id(0)
    node = tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    offered = tl.load(drafts + row)
    first = tl.load(first_logits + row)
    settings += slot * stride
    length = tl.load(settings + LENGTH)
    present = node <= offered
    drawn = tl.load(chosen + first + node, present, 0)

    # A node is accepted if its parent is, and its token is the parent's draw. Of equal siblings, the first is taken.
    guess = tl.load(tree_tokens + slot * NODES + node, present, 0)
    skips = tl.load(tree_skips + slot * NODES + node, present, 0)
    parent = node - count_bits((skips | 1) & ~((skips | 1) + 1))
    open_ = present & (node > 0) & (tl.load(mask_rows + first + node, present, 0) != _BARRED)
    path = tl.full([BLOCK], -1, tl.int32)
    depth = offered * 0
    tip = offered * 0
    while tip < BLOCK:
        path = tl.where(node == depth, tip, path)
        depth = depth + 1
        is_child = open_ & (parent == tip)
        tip_draw = tl.sum(tl.where(node == tip, drawn, 0))
        tip = tl.min(tl.where(is_child & (guess == tip_draw), node, BLOCK))

    known = length + tl.load(counts + row) - offered
    taken = path >= 0
    run = tl.load(chosen + first + path, taken, 0)
    source = tl.load(logit_tokens + first + path, taken, 0)
    tl.debug_barrier()
    tl.store(settings + PREVIOUS_LENGTH, length)
    tl.store(settings + LENGTH, known + depth - 1)
    tl.store(paths + row * NODES + node, path, node < NODES)
    tl.store(tips + row, tl.max(source))
    tl.store(sources + tl.load(logit_tokens + first) + node, source, taken & (node > 0))
    if tl.load(appends + row) != 0:
        tl.store(tokens + slot * stride + known + node, run, taken)
        tl.atomic_add(history + slot * VOCAB + run, 1, taken & (tl.load(settings + ADJUSTED) != 0))


def gather_paths(kv: Tensor, slots: Slots, row_slots: Tensor, paths: Tensor) -> None:
    lanes, planes, _, kv_heads, page_size, head_dim = kv.shape
    _gather_paths[(len(row_slots), lanes, planes)](
        kv, slots.settings, slots.pages, slots.pages.stride(0), row_slots, paths,
        lane_pages=kv.stride(0) // kv.stride(2),
        plane_pages=kv.stride(1) // kv.stride(2),
        NODES=paths.shape[1],
        KV_HEADS=kv_heads,
        PAGE=page_size,
        HEAD_DIM=head_dim,
        HEADS=triton.next_power_of_2(kv_heads),
        DIM=triton.next_power_of_2(head_dim),
        **chained(kv),
    )  # fmt: skip


@triton.jit(do_not_specialize=["lane_pages", "plane_pages"])
def _gather_paths(
    kv: tl.tensor, settings: tl.tensor, pages: tl.tensor, stride: int, slots: tl.tensor, paths: tl.tensor,
    lane_pages: int, plane_pages: int, NODES: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes one plane of one row. It moves the nodes in order, since a target may be an earlier source."""
    follow(CHAINED)
    row = tl.load(slots + tl.program_id(0)).to(tl.int64) * stride
    root = tl.load(settings + row + PREVIOUS_LENGTH)
    paths = paths + tl.program_id(0) * NODES
    head = tl.arange(0, HEADS)[:, None]
    element = tl.arange(0, DIM)[None, :]
    inside = (head < KV_HEADS) & (element < HEAD_DIM)
    first_page = tl.program_id(1).to(tl.int64) * lane_pages + tl.program_id(2).to(tl.int64) * plane_pages
    cells = kv + head * PAGE * HEAD_DIM + element
    depth = root * 0 + 1
    node = tl.load(paths + 1)
    while node > 0:
        if node > depth:
            to = root + depth
            source = root + node
            to_page = tl.load(pages + row + to // PAGE)
            source_page = tl.load(pages + row + source // PAGE)
            moved = tl.load(cells + ((first_page + source_page) * KV_HEADS * PAGE + source % PAGE) * HEAD_DIM, inside)
            tl.store(cells + ((first_page + to_page) * KV_HEADS * PAGE + to % PAGE) * HEAD_DIM, moved, inside)
            tl.debug_barrier()
        depth += 1
        node = tl.load(paths + depth, depth < NODES, -1)
