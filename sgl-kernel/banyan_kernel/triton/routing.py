"""Routing in two launches, which also do the norm before it and the grouping of tokens by expert after it.

The first multiplies the raw stream by the router, whose columns carry the norm's weight, and splits the inputs across
blocks. The second takes a token a block: it norms, finishes the logits, ranks them, and enters the token in its
experts' lists. Launch latency bounds both on small steps, and reading the stream on large ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import experts as kinds
from banyan_kernel.experts import Router, Routes
from banyan_kernel.triton.launch import chained, release, wait
from banyan_kernel.triton.pointwise import add_and_norm, parts_of, sum_parts
from banyan_kernel.tuning import mixing

COUNT_STRIDE = tl.constexpr(kinds.COUNT_STRIDE)


def route(
    total: Tensor, pending: Tensor | None, weight: Tensor, eps: float, router: Router, shifts: Tensor | None = None
) -> tuple[Tensor, Routes]:
    """For contiguous [tokens, hidden]. A token of NaNs, as padding may be, names the first experts and joins none."""
    tokens, hidden = total.shape
    experts = len(router.weight)
    routing = router.routing
    top_k = routing.top_k
    tiles = mixing(total, top_k, experts)
    every_expert = max(16, triton.next_power_of_2(experts))
    block = triton.next_power_of_2(hidden)
    routes = Routes.allocate(total, router, tiles.grouped)

    rows = min(tiles.rows, 64)
    columns = min(tiles.rows, every_expert)
    steps = triton.cdiv(hidden, tiles.router_splits * tiles.router_inputs)
    splits = triton.cdiv(hidden, steps * tiles.router_inputs)
    raw_logits = routes.weights.new_empty(tokens, splits, experts)
    x = torch.empty_like(total)
    router_gain = weight if router.norm_weight is None else router.norm_weight
    _score[triton.cdiv(tokens, rows), triton.cdiv(experts, columns), splits](
        total, *parts_of(pending), router_gain, router.weight, raw_logits, routes.counts, tokens,
        HIDDEN=hidden,
        EXPERTS=experts,
        SHARED=router.picks_shared,
        SPLITS=splits,
        STEPS=steps,
        ROWS=rows,
        COLUMNS=columns,
        INPUTS=tiles.router_inputs,
        num_warps=8 if rows > 32 else 4,
        num_stages=1,
        **chained(x),
    )  # fmt: skip
    _choose[(tokens,)](
        total, *parts_of(pending), weight, x, eps, raw_logits, router.bias, shifts, router.correction_bias,
        router.expert_scales, router.shared_gate, *routes, routing.scale,
        HIDDEN=hidden,
        BLOCK=block,
        EXPERTS=experts,
        EVERY_EXPERT=every_expert,
        SPLITS=splits,
        TOP_K=top_k,
        SHARED=router.picks_shared,
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        GROUP=experts // routing.groups,
        TOP_GROUPS=routing.top_groups,
        LEADERS=routing.group_leaders,
        num_warps=min(16, max(4, block // 512)),
        **chained(x),
    )  # fmt: skip
    return x, routes


@triton.jit
def _weighted_router(
    router: tl.tensor, norm: tl.tensor, expert: tl.tensor, column: tl.tensor, end: tl.tensor,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    plain = tl.load(router + expert[:, None] * HIDDEN + column, (expert < EXPERTS)[:, None] & (column < end), 0.0)
    return (plain.to(tl.float32) * tl.load(norm + column, column < end, 0.0).to(tl.float32)).to(plain.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _score(
    total: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, norm: tl.tensor, router: tl.tensor,
    raw_logits: tl.tensor, counts: tl.tensor, tokens: int,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, SHARED: tl.constexpr, SPLITS: tl.constexpr, STEPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(2)
    column = split * STEPS * INPUTS + tl.arange(0, INPUTS)[None, :]
    end = tl.minimum((split + 1) * STEPS * INPUTS, HIDDEN)
    weights = _weighted_router(router, norm, expert, column, end, HIDDEN, EXPERTS)
    wait(CHAINED)
    if counts is not None:
        tl.store(counts + expert * COUNT_STRIDE, 0, (expert < EXPERTS) & (tl.program_id(0) + split == 0))
        if SHARED:
            tl.store(counts + EXPERTS * COUNT_STRIDE, 0, tl.program_id(0) + tl.program_id(1) + split == 0)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(STEPS):
        own = column + step * INPUTS
        at = token * HIDDEN + own
        inside = (token < tokens) & (own < end)
        x = tl.load(total + at, inside, 0.0)
        if PARTS:
            x = (x.to(tl.float32) + sum_parts(pending + at, inside, stride, PARTS)).to(weights.dtype)
        sums = tl.dot(x, weights.T, sums, input_precision="ieee")
        if STEPS > 1:
            weights = _weighted_router(router, norm, expert, own + INPUTS, end, HIDDEN, EXPERTS)
    target = raw_logits + (token * SPLITS + split) * EXPERTS + expert[None, :]
    tl.store(target, sums, (token < tokens) & (expert < EXPERTS)[None, :])


@triton.jit
def _rank(merit: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each entry's rank, the highest first. Of equal entries, the one of lower index ranks first."""
    RIVALS: tl.constexpr = min(SIZE, 32)  # at a time, which bounds the registers
    index = tl.arange(0, SIZE)[:, None]
    rank = tl.zeros([SIZE], tl.int32)
    for first in range(0, SIZE, RIVALS):
        others = first + tl.arange(0, RIVALS)
        rivals = tl.gather(merit, others, 0)[None, :]
        before = (rivals > merit[:, None]) | ((rivals == merit[:, None]) & (others[None, :] < index))
        rank += tl.sum(before.to(tl.int32), 1)
    return rank


@triton.jit
def _rank_best(merit: tl.tensor, SIZE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """As `_rank` for the best COUNT entries, and COUNT or more for the others."""
    if SIZE <= 64:
        rank = _rank(merit, SIZE)
    else:  # comparing all pairs would cost more than taking the best one, time after time
        index = tl.arange(0, SIZE)
        rank = tl.full([SIZE], COUNT, tl.int32)
        for turn in tl.static_range(COUNT):
            is_best = index == tl.argmax(merit, 0)
            rank = tl.where(is_best, tl.minimum(rank, turn), rank)
            merit = tl.where(is_best, -float("inf"), merit)
    return rank


@triton.jit
def _close_groups(
    merit: tl.tensor, EXPERTS: tl.constexpr, EVERY_EXPERT: tl.constexpr, GROUP: tl.constexpr, TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives -inf to the experts outside the best groups."""
    GROUPS: tl.constexpr = triton.next_power_of_2(EXPERTS // GROUP)
    expert = tl.arange(0, EVERY_EXPERT)
    members = tl.where(expert[None, :] // GROUP == tl.arange(0, GROUPS)[:, None], merit[None, :], -float("inf"))
    worth, leader = tl.max(members, 1, return_indices=True)
    if LEADERS == 2:
        worth += tl.max(tl.where(expert[None, :] == leader[:, None], -float("inf"), members), 1)
    standing = tl.gather(_rank(worth, GROUPS), tl.minimum(expert // GROUP, GROUPS - 1), 0)
    return tl.where(standing < TOP_GROUPS, merit, -float("inf"))


@triton.jit
def _choose(
    total: tl.tensor, pending: tl.tensor, stride: int, PARTS: tl.constexpr, norm: tl.tensor, x: tl.tensor,
    eps: tl.float32, raw_logits: tl.tensor, bias: tl.tensor, shifts: tl.tensor, correction_bias: tl.tensor,
    expert_scales: tl.tensor, shared_gate: tl.tensor, chosen: tl.tensor, weights: tl.tensor, counts: tl.tensor,
    picks: tl.tensor, scale: tl.float32,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EXPERTS: tl.constexpr, EVERY_EXPERT: tl.constexpr, SPLITS: tl.constexpr,
    TOP_K: tl.constexpr, SHARED: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, GROUP: tl.constexpr,
    TOP_GROUPS: tl.constexpr, LEADERS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    release(CHAINED)
    token = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    expert = tl.arange(0, EVERY_EXPERT)
    real = expert < EXPERTS
    gain = tl.load(norm + column, column < HIDDEN).to(tl.float32)
    wait(CHAINED)
    logits = sum_parts(raw_logits + token.to(tl.int64) * SPLITS * EXPERTS + expert, real, EXPERTS, SPLITS)
    normed, factor = add_and_norm(total, pending, stride, PARTS, gain, None, eps, HIDDEN, BLOCK)
    tl.store(x + token.to(tl.int64) * HIDDEN + column, normed, column < HIDDEN)
    logits *= factor
    if bias is not None:
        logits += tl.load(bias + expert, real, 0.0).to(tl.float32)
    if shifts is not None:
        logits += tl.load(shifts + token.to(tl.int64) * EXPERTS + expert, real, 0.0).to(tl.float32)
    finite = tl.abs(logits) < float("inf")
    logits = tl.where(real, tl.where(finite, logits, 0.0), -float("inf"))

    if SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        if correction_bias is not None or TOP_GROUPS * GROUP < EXPERTS or not NORMALIZE:
            scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    merit = logits  # in the scores' order, and ready sooner
    if correction_bias is not None:
        merit = scores + tl.load(correction_bias + expert, real, -float("inf"))
    elif TOP_GROUPS * GROUP < EXPERTS:
        merit = tl.where(real, scores, -float("inf"))
    if TOP_GROUPS * GROUP < EXPERTS:
        merit = _close_groups(merit, EXPERTS, EVERY_EXPERT, GROUP, TOP_GROUPS, LEADERS)

    PICKS: tl.constexpr = TOP_K + SHARED
    rank = _rank_best(merit, EVERY_EXPERT, TOP_K)
    pick = token * PICKS + rank
    taken = (rank < TOP_K) & real
    if counts is not None:
        entry = tl.atomic_add(counts + expert * COUNT_STRIDE, 1, taken & finite, sem="relaxed")
        tl.store(picks + expert * tl.num_programs(0) + entry, pick, taken & finite)
    if NORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, real, 0.0).to(tl.float32)
    tl.store(chosen + pick, expert, taken)
    tl.store(weights + pick, scores * scale, taken)

    if SHARED:
        last_pick = token * PICKS + TOP_K
        share = 1.0
        if shared_gate is not None:
            gate = tl.load(shared_gate + column, column < HIDDEN, 0.0).to(tl.float32)
            share = tl.sigmoid(tl.sum(tl.where(column < HIDDEN, normed * gate, 0.0)))
        tl.store(chosen + last_pick, EXPERTS)
        tl.store(weights + last_pick, share)
        if counts is not None:
            is_finite = factor > 0
            last_entry = tl.atomic_add(counts + EXPERTS * COUNT_STRIDE, 1, is_finite, sem="relaxed")
            tl.store(picks + EXPERTS * tl.num_programs(0) + last_entry, last_pick, is_finite)
