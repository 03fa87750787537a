"""From logits to tokens, one row at a time."""

import torch
from torch import Tensor

from banyan_kernel.slots import IN_PROMPT, IS_STOP, USES, SampleRows, Setting, Slots, ancestors

LIMIT = 1e30  # adjusted logits are clamped to this, so that differences of them stay finite


def adjust_logits(logits: Tensor, slots: Slots, rows: SampleRows) -> Tensor:
    """Float32 logits after mask, bias, penalties and temperature. Only masked tokens are -inf, and none is NaN."""
    adjusted = logits.to(torch.float32, copy=True)
    for x, (slot, position, drafts), mask_row in zip(adjusted, _contexts(slots, rows), rows.mask_rows.tolist()):
        ints, floats = read_settings(slots, slot)
        if ints[Setting.ADJUSTED]:
            history = slots.history[slot].clone()
            repetition = floats[Setting.REPETITION_PENALTY]
            for token in drafts:
                history[token] += 1
            uses = history & USES
            x += slots.bias[slot]
            penalized = torch.where(x > 0, x / repetition, x * repetition)
            x[:] = torch.where(history & (USES | IN_PROMPT) == 0, x, penalized)
            x -= uses * floats[Setting.FREQUENCY_PENALTY] + (uses > 0) * floats[Setting.PRESENCE_PENALTY]
            if position < ints[Setting.STOPS_FROM]:
                x.masked_fill_(history & IS_STOP != 0, -LIMIT)  # finite, so a mask that allows only stops still holds
        x /= floats[Setting.TEMPERATURE] or 1.0
        x.clamp_(-LIMIT, LIMIT).nan_to_num_(nan=-LIMIT)
        if mask_row >= 0:
            bits = rows.masks[mask_row, :, None] >> torch.arange(32, device=x.device) & 1
            x.masked_fill_(bits.flatten()[: len(x)] == 0, -torch.inf)
    return adjusted


def sample(logits: Tensor, slots: Slots, rows: SampleRows, truncated: bool) -> None:
    """`truncated` logits have been through `adjust_logits`, top-k and top-p already."""
    adjusted = logits if truncated else adjust_logits(logits, slots, rows)
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    for row, (x, (slot, position, _)) in enumerate(zip(adjusted, _contexts(slots, rows))):
        ints, floats = read_settings(slots, slot)
        if floats[Setting.TEMPERATURE] > 0:
            top_k = 0 if truncated else ints[Setting.TOP_K]
            top_p = 1.0 if truncated else floats[Setting.TOP_P]
            floor = _floor(x, top_k, top_p, floats[Setting.MIN_P])
            noise = gumbel(ints[Setting.SEED_LOW], ints[Setting.SEED_HIGH], position, tokens)
            x = (x + noise).masked_fill_(x < floor, -torch.inf)
        rows.chosen[row] = x.argmax()


def _contexts(slots: Slots, rows: SampleRows) -> list[tuple[int, int, list[int]]]:
    """Each row's slot, the position that it draws for, and the drafts that lead there."""
    contexts = []
    for slot, offset, node in zip(rows.slots.tolist(), rows.offsets.tolist(), rows.nodes.tolist()):
        path = [*ancestors(node, int(slots.trees.skips[slot, node])), node][1:] if node else []
        position = int(slots.settings[slot, Setting.LENGTH]) + offset - node + len(path) + 1
        contexts.append((slot, position, [int(slots.trees.tokens[slot, each]) for each in path]))
    return contexts


def gumbel(seed_low: int, seed_high: int, position: int, tokens: Tensor) -> Tensor:
    """The noise of these tokens at one position."""
    low, high = torch.tensor([seed_low, seed_high], dtype=torch.int32)
    first_key = _mix(_mix(low ^ 0x3C6EF372) + position)
    second_key = _mix(_mix(high ^ first_key) + position)
    bits = _mix(_mix(tokens ^ first_key) + second_key)
    # The winner is a token whose uniform is near 0, where a float is finest.
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int32 that wraps."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - (1 << 32))
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - (1 << 32))
    return x ^ (x >> 16 & 0xFFFF)


def _floor(x: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The lowest logit that survives truncation. Equal logits survive together."""
    floor = x.max() + torch.tensor(min_p).log()
    if top_k or top_p < 1:
        ranked = x.topk(min(top_k or len(x), len(x))).values
        lowest = ranked[-1]
        if top_p < 1:
            total = (x - ranked[0]).exp()[x >= lowest].double().sum()  # the mass that top-k leaves
            cumulative = (ranked - ranked[0]).exp().double().cumsum(0)[:-1]
            lowest = ranked[(cumulative < top_p * total).sum()]
        floor = torch.maximum(floor, lowest)
    return floor


def read_settings(slots: Slots, slot: int) -> tuple[list[int], list[float]]:
    """A slot's row of settings twice: read as integers, and as floats."""
    row = slots.settings[slot]
    return row.tolist(), row.view(torch.float32).tolist()
