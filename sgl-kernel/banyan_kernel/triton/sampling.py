"""From logits to tokens without a sort.

`_survey` finds, for each block of the vocabulary, its peak, its mass and its winner under Gumbel noise. `_draw`
takes the best winner and asks whether truncation keeps it. If not, every logit up to that one is out, and the
best of the rest is tried. That ends at the argmax over the kept tokens, and most rows take a single try.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel.reference.sampling import LIMIT
from banyan_kernel.slots import IN_PROMPT, IS_STOP, USES, SampleRows, Setting, Slots
from banyan_kernel.triton.launch import chained, follow
from banyan_kernel.triton.tokens import count_bits

BLOCK = tl.constexpr(2048)  # tokens that a block of `_survey` takes
SWEEP = tl.constexpr(16384)  # tokens that `_sweep` reads at a time
# What `_survey` finds in a block, and then how many findings that makes.
PEAK, MASS, SCORE, LOGIT, TOKEN, FINDINGS = map(tl.constexpr, range(6))

# A Triton kernel can read a global only if it is a constexpr.
_PROMPT = tl.constexpr(IN_PROMPT)
_STOP = tl.constexpr(IS_STOP)
_USES = tl.constexpr(USES)
_LIMIT = tl.constexpr(LIMIT)
_NONE = tl.constexpr(-float("inf"))
LENGTH = tl.constexpr(Setting.LENGTH.value)
SEED_LOW = tl.constexpr(Setting.SEED_LOW.value)
SEED_HIGH = tl.constexpr(Setting.SEED_HIGH.value)
TOP_K = tl.constexpr(Setting.TOP_K.value)
ADJUSTED = tl.constexpr(Setting.ADJUSTED.value)
STOPS_FROM = tl.constexpr(Setting.STOPS_FROM.value)
TEMPERATURE = tl.constexpr(Setting.TEMPERATURE.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)
FREQUENCY = tl.constexpr(Setting.FREQUENCY_PENALTY.value)
PRESENCE = tl.constexpr(Setting.PRESENCE_PENALTY.value)
REPEAT = tl.constexpr(Setting.REPETITION_PENALTY.value)

Row = tuple[tl.tensor, ...]  # quoted where it is used, since Triton would take it for a function


def adjust_logits(logits: Tensor, slots: Slots, rows: SampleRows) -> Tensor:
    count, vocab = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _adjust[(count, triton.cdiv(vocab, BLOCK.value))](out, _sources(logits, slots, rows), vocab, **chained(out))
    return out


def sample(logits: Tensor, slots: Slots, rows: SampleRows, truncated: bool) -> None:
    """For contiguous logits [rows, vocab]. Hashing the noise bounds `_survey`, and one block's reads bound `_draw`."""
    count, vocab = logits.shape
    sources = _sources(logits, slots, rows)
    blocks = triton.cdiv(vocab, BLOCK.value)
    padded = triton.next_power_of_2(blocks)
    findings = logits.new_empty(count, FINDINGS.value, padded, dtype=torch.float32)
    _survey[(count, blocks)](findings, sources, vocab, padded, truncated, **chained(logits))
    _draw[(count,)](findings, rows.chosen, sources, vocab, padded, truncated, num_warps=16, **chained(logits))


def _sources(logits: Tensor, slots: Slots, rows: SampleRows) -> tuple[Tensor | int, ...]:
    tables = slots.settings, slots.settings.stride(0), slots.history, slots.bias
    trees = *slots.trees, slots.trees.tokens.shape[1]
    return logits, *tables, *trees, rows.slots, rows.offsets, rows.nodes, rows.mask_rows, rows.masks


@triton.jit
def _open_row(sources: "Row", VOCAB: tl.constexpr) -> "Row":
    """This block's row of each table, the position that is being drawn, and the way there through the tree."""
    logits, settings, stride, history, bias, tree_tokens, tree_skips, tree_size, slots, offsets, nodes = sources[:11]
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    node = tl.load(nodes + row)
    mask_row = tl.load(sources[11] + row)
    settings += slot * stride
    skips = tl.load(tree_skips + slot * tree_size + node, node > 0, 0)
    position = tl.load(settings + LENGTH) + tl.load(offsets + row) + 1 - count_bits(skips)
    mask = sources[12] + mask_row * ((VOCAB + 31) // 32)
    drafts = tree_tokens + slot * tree_size
    history = history + slot * VOCAB
    bias = bias + slot * VOCAB
    return logits + row * VOCAB, settings, history, bias, mask, mask_row >= 0, position, drafts, node, skips


@triton.jit
def real_setting(settings: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(settings + COLUMN).to(tl.float32, bitcast=True)


@triton.jit
def _logits(row: "Row", token: tl.tensor, VOCAB: tl.constexpr, TRUNCATED: tl.constexpr) -> tl.tensor:
    """These tokens' adjusted logits, as in `adjust_logits`. A token that is masked or past the vocabulary has -inf."""
    logits, settings, histories, bias, mask, masked, position, drafts, node, skips = row
    allowed = token < VOCAB
    x = tl.load(logits + token, allowed, 0.0).to(tl.float32)
    if not TRUNCATED:
        if tl.load(settings + ADJUSTED) != 0:
            history = tl.load(histories + token, allowed, 0)
            repetition = real_setting(settings, REPEAT)
            for back in range(node):
                if (skips >> back) & 1 == 0:
                    history += (token == tl.load(drafts + node - back)).to(tl.int32)
            uses = (history & _USES).to(tl.float32)
            x += tl.load(bias + token, allowed, 0.0)
            x = tl.where((history & (_USES | _PROMPT)) == 0, x, tl.where(x > 0, x / repetition, x * repetition))
            x -= uses * real_setting(settings, FREQUENCY) + tl.minimum(uses, 1.0) * real_setting(settings, PRESENCE)
            x = tl.where(((history & _STOP) != 0) & (position < tl.load(settings + STOPS_FROM)), -_LIMIT, x)
        temperature = real_setting(settings, TEMPERATURE)
        x *= 1 / tl.where(temperature > 0, temperature, 1.0)
        x = tl.where(x > -_LIMIT, tl.minimum(x, _LIMIT), -_LIMIT)
        if masked:
            allowed &= (tl.load(mask + token // 32, allowed, 0) >> (token % 32) & 1) != 0
    return tl.where(allowed, x, _NONE)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(settings: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    first_key = _mix(_mix(tl.load(settings + SEED_LOW).to(tl.uint32) ^ 0x3C6EF372) + position.to(tl.uint32))
    second_key = _mix(_mix(tl.load(settings + SEED_HIGH).to(tl.uint32) ^ first_key) + position.to(tl.uint32))
    bits = _mix(_mix(token.to(tl.uint32) ^ first_key) + second_key)
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # For a small u, 1 - u would lose its bits, so -log(1 - u) comes from its series.
    return -tl.log(tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _winner(row: "Row", token: tl.tensor, x: tl.tensor) -> "Row":
    """The score, logit and id of the best of these tokens under the row's noise."""
    settings = row[1]
    position = row[6]
    score = x
    if real_setting(settings, TEMPERATURE) > 0:
        score += gumbel(settings, position, token)
    best = tl.max(score)
    chosen = tl.min(tl.where(score == best, token, 1 << 30))
    return best, tl.max(tl.where(token == chosen, x, _NONE)), chosen


@triton.jit
def _adjust(out: tl.tensor, sources: "Row", VOCAB: tl.constexpr, CHAINED: tl.constexpr) -> None:
    follow(CHAINED)
    row = _open_row(sources, VOCAB)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0).to(tl.int64) * VOCAB + token, _logits(row, token, VOCAB, False), token < VOCAB)


@triton.jit
def _survey(
    findings: tl.tensor, sources: "Row",
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, TRUNCATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row = _open_row(sources, VOCAB)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = _logits(row, token, VOCAB, TRUNCATED)
    score, logit, chosen = _winner(row, token, x)
    findings += tl.program_id(0) * FINDINGS * BLOCKS + tl.program_id(1)
    tl.store(findings + SCORE * BLOCKS, score)
    tl.store(findings + LOGIT * BLOCKS, logit)
    tl.store(findings + TOKEN * BLOCKS, chosen.to(tl.float32))
    if real_setting(row[1], TEMPERATURE) > 0:
        peak = tl.maximum(tl.max(x), -_LIMIT)
        tl.store(findings + PEAK * BLOCKS, peak)
        tl.store(findings + MASS * BLOCKS, tl.sum(tl.exp(x - peak)))


@triton.jit
def _sweep(row: "Row", pivot: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr) -> "Row":
    """The mass and count of the logits above the pivot, the least of them, and the greatest of the others."""
    LANES: tl.constexpr = SWEEP // 8
    mass = tl.zeros([LANES], tl.float32)
    count = tl.zeros([LANES], tl.int32)
    least = tl.full([LANES], -_NONE, tl.float32)
    greatest = tl.full([LANES], _NONE, tl.float32)
    for first in range(0, VOCAB, SWEEP):
        x = _logits(row, first + tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :], VOCAB, False)
        above = x > pivot
        mass += tl.sum(tl.where(above, tl.exp(x - peak), 0.0), 1)
        count += tl.sum(above.to(tl.int32), 1)
        least = tl.minimum(least, tl.min(tl.where(above, x, -_NONE), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(above, _NONE, x), 1))
    return tl.sum(mass), tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit
def _top_k(row: "Row", k: tl.tensor, peak: tl.tensor, total: tl.tensor, VOCAB: tl.constexpr) -> "Row":
    """The k-th largest logit, and the mass from it up. Bisects, with both ends snapped to logits that exist."""
    low = peak - 32  # the noise spans less than 32, so nothing lower can win
    high = peak
    while low < high:
        middle = low + (high - low) / 2
        mass, count, least, greatest = _sweep(row, tl.where(middle < high, middle, low), peak, VOCAB)
        if count >= k:
            low = least
            total = mass
        high = tl.where(count == k, least, tl.where(count < k, greatest, high))
    return low, total


@triton.jit
def _draw(
    findings: tl.tensor, chosen: tl.tensor, sources: "Row",
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, TRUNCATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row = _open_row(sources, VOCAB)
    own = row[1]
    block = tl.arange(0, BLOCKS)
    findings += tl.program_id(0) * FINDINGS * BLOCKS + block
    real = block * BLOCK < VOCAB
    scores = tl.load(findings + SCORE * BLOCKS, real, _NONE)
    values = tl.load(findings + LOGIT * BLOCKS, real, _NONE)
    winners = tl.load(findings + TOKEN * BLOCKS, real, 0.0).to(tl.int32)
    best = tl.argmax(scores, 0)

    if real_setting(own, TEMPERATURE) > 0:
        peaks = tl.load(findings + PEAK * BLOCKS, real, _NONE)
        peak = tl.max(peaks)
        top_p = real_setting(own, TOP_P)
        total = tl.sum(tl.load(findings + MASS * BLOCKS, real, 0.0) * tl.exp(peaks - peak))
        floor = peak + tl.log(real_setting(own, MIN_P))
        if not TRUNCATED:  # noqa: SIM102 (decided at compile time)
            if tl.load(own + TOP_K) > 0:
                kth, total = _top_k(row, tl.load(own + TOP_K), peak, total, VOCAB)
                floor = tl.maximum(floor, kth)
        out = tl.full([], _NONE, tl.float32)  # no logit up to this one is kept
        value = tl.max(tl.where(block == best, values, _NONE))
        searching = (value < peak) & (value > _NONE)
        while searching:
            kept = (value >= floor) & (value > out)
            if not TRUNCATED:  # noqa: SIM102
                if kept & (top_p < 1):
                    kept = _sweep(row, value, peak, VOCAB)[0] < top_p * total
            searching = not kept
            if searching:
                out = tl.maximum(out, value)
                token = best * BLOCK + tl.arange(0, BLOCK)
                x = _logits(row, token, VOCAB, TRUNCATED)
                score, logit, winner = _winner(row, token, tl.where((x > out) & (x >= floor), x, _NONE))
                scores = tl.where(block == best, score, tl.where((peaks > out) & (peaks >= floor), scores, _NONE))
                values = tl.where(block == best, logit, values)
                winners = tl.where(block == best, winner, winners)
                best = tl.argmax(scores, 0)
                value = tl.max(tl.where(block == best, values, _NONE))
                searching = (value < peak) & (tl.max(scores) > _NONE)

    tl.store(chosen + tl.program_id(0), tl.sum(tl.where(block == best, winners, 0)))
