"""From slots to a step's tokens, and from its draws back to the slots."""

import torch
from torch import Tensor

from banyan_kernel.slots import BARRED, AcceptRows, Setting, Slots, StepTokens, ancestors


def prepare_tokens(
    slots: Slots, token_slots: Tensor, offsets: Tensor, nodes: Tensor, base: Setting, lead: int
) -> StepTokens:
    indices = (slots.settings[token_slots, base] + offsets).clamp_(min=0)
    ids = torch.where(nodes > 0, slots.trees.tokens[token_slots, nodes], slots.tokens[token_slots, indices + lead])
    skips = slots.trees.skips[token_slots, nodes].where(nodes > 0, 0)
    skipped = (skips[:, None] >> torch.arange(64, device=skips.device) & 1).sum(1, dtype=torch.int32)
    addresses = slots.pages[token_slots, indices // slots.page_size] * slots.page_size + indices % slots.page_size
    positions = (indices - skipped).clamp_(min=0)
    if not lead:
        positions += slots.settings[token_slots, Setting.ROPE_SHIFT]
    return StepTokens(ids, positions, indices, addresses, skips)


def accept(slots: Slots, rows: AcceptRows, chosen: Tensor, mask_rows: Tensor) -> None:
    drawn = chosen.tolist()
    masks = mask_rows.tolist()
    logit_tokens = rows.logit_tokens.tolist()
    columns = (column.tolist() for column in (rows.slots, rows.counts, rows.drafts, rows.appends, rows.first_logits))
    rows.paths.fill_(-1)
    for row, (slot, count, drafts, appends, first) in enumerate(zip(*columns)):
        path = [0]
        tokens = slots.trees.tokens[slot].tolist()
        skips = slots.trees.skips[slot].tolist()
        for node in range(1, drafts + 1):
            is_child = ancestors(node, skips[node])[-1] == path[-1]
            if is_child and tokens[node] == drawn[first + path[-1]] and masks[first + node] != BARRED:
                path.append(node)
        length = int(slots.settings[slot, Setting.LENGTH])
        known = length + count - drafts
        slots.settings[slot, Setting.PREVIOUS_LENGTH] = length
        slots.settings[slot, Setting.LENGTH] = known + len(path) - 1
        for depth, node in enumerate(path):
            rows.paths[row, depth] = node
            rows.tips[row] = logit_tokens[first + node]
            if depth:
                rows.sources[logit_tokens[first] + depth] = logit_tokens[first + node]
            if appends:
                slots.tokens[slot, known + depth] = drawn[first + node]
                if slots.settings[slot, Setting.ADJUSTED]:
                    slots.history[slot, drawn[first + node]] += 1


def gather_paths(kv: Tensor, slots: Slots, row_slots: Tensor, paths: Tensor) -> None:
    for slot, path in zip(row_slots.tolist(), paths.tolist()):
        root = int(slots.settings[slot, Setting.PREVIOUS_LENGTH])
        for depth, node in enumerate(path):
            if node > depth:
                _kv_at(kv, slots, slot, root + depth).copy_(_kv_at(kv, slots, slot, root + node))


def _kv_at(kv: Tensor, slots: Slots, slot: int, position: int) -> Tensor:
    page, offset = divmod(position, slots.page_size)
    return kv[:, :, slots.pages[slot, page], :, offset]
