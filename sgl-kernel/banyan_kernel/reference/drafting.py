"""Grows the trees of tokens that the next step verifies."""

import torch
from torch import Tensor

from banyan_kernel.reference.sampling import LIMIT, gumbel, read_settings
from banyan_kernel.slots import Beam, Setting, Slots, Trees, ancestors, skips_of

LONGEST_MATCH = 8  # tokens: NGRAM tells no longer matches apart
LONG_MATCH = 12  # tokens: a match that is trusted over a head
SHORTLIST = 64  # classes of token ids, by their remainder


def rescore_shortlist(logits: Tensor, x: Tensor, matrix: Tensor) -> None:
    by_class = logits.view(len(x), -1, SHORTLIST)
    shortlist = by_class.argmax(1) * SHORTLIST + torch.arange(SHORTLIST, device=x.device)
    exact = torch.bmm(matrix[shortlist], x[..., None])
    logits.scatter_(1, shortlist, exact[..., 0])


def branch(logits: Tensor, vocabulary: Tensor, slots: Slots, beam: Beam, level: int) -> None:
    width = len(logits) // len(beam.slots)
    trees = slots.trees
    for row, slot in enumerate(beam.slots.tolist()):
        ints, floats = read_settings(slots, slot)
        parents = list(range(1 + (level - 1) * width, 1 + level * width)) if level else [0]
        x = logits[row * width :][: len(parents)].float()
        if floats[Setting.TEMPERATURE] > 0:
            seed = (ints[Setting.SEED_LOW], ints[Setting.SEED_HIGH])
            position = ints[Setting.LENGTH] + level + 1
            x = x / floats[Setting.TEMPERATURE] + gumbel(*seed, position, vocabulary)
        scores = x.clamp(-LIMIT, LIMIT).nan_to_num(nan=-LIMIT).log_softmax(1)
        if level:
            scores += beam.scores[row, parents, None]
        best = scores.flatten().topk(width)
        for child, (score, index) in enumerate(zip(best.values.tolist(), best.indices.tolist())):
            parent, token = divmod(index, len(vocabulary))
            node = 1 + level * width + child
            parent_node = parents[parent]
            parent_skips = int(trees.skips[slot, parent_node]) if level else 0
            trees.tokens[slot, node] = vocabulary[token]
            trees.skips[slot, node] = skips_of(node, [*ancestors(parent_node, parent_skips), parent_node])
            beam.scores[row, node] = score
            beam.sources[row * width + child] = row * width + parent


def prune(grown: Trees, beam: Beam, nodes: int, trees: Trees) -> None:
    for row, slot in enumerate(beam.slots.tolist()):
        order = [0, *(beam.scores[row, 1:nodes].argsort(descending=True, stable=True) + 1).tolist()]
        for rank, node in enumerate(order[1 : trees.tokens.shape[1]], 1):
            above = [order.index(ancestor) for ancestor in ancestors(node, int(grown.skips[slot, node]))]
            trees.tokens[slot, rank] = grown.tokens[slot, node]
            trees.skips[slot, rank] = skips_of(rank, above)


def continue_matches(slots: Slots, row_slots: Tensor, texts: Tensor) -> None:
    earlier = texts.shape[1] - slots.tokens.shape[1]
    for slot in row_slots.tolist():
        last = int(slots.settings[slot, Setting.LENGTH])
        if last == 0:
            continue
        text = texts[slot, : earlier + last + 1]
        _, end = _best_match(text, LONGEST_MATCH)
        drafts = slots.trees.tokens[slot, 1:]
        drafts[:] = _continuation(text, end, len(drafts))


def copy_long_matches(slots: Slots, row_slots: Tensor, grown: int, copied: Tensor) -> None:
    copied.zero_()
    for row, slot in enumerate(row_slots.tolist()):
        last = int(slots.settings[slot, Setting.LENGTH])
        if last == 0:
            continue
        text = slots.tokens[slot, : last + 1]
        length, end = _best_match(text, LONG_MATCH)
        copied[row] = length == LONG_MATCH
        kept = 1 if length == LONG_MATCH else grown
        tokens = slots.trees.tokens[slot]
        skips = slots.trees.skips[slot]
        tokens[kept:] = _continuation(text, end, len(tokens) - 1)[kept - 1 :]
        for node in range(kept, len(skips)):
            skips[node] = skips[node - 1] << 1 if node > 1 else 0


def _best_match(text: Tensor, longest: int) -> tuple[int, int]:
    """The length of the longest earlier match of the text's end, and where the latest of that length ends."""
    last = len(text) - 1
    ends = torch.arange(last, device=text.device)
    back = torch.arange(min(longest, last), device=text.device)[:, None]
    lengths = ((ends >= back) & (text[ends - back] == text[last - back])).cumprod(0).sum(0)
    end = int((lengths * last + ends).argmax())
    return int(lengths[end]), end


def _continuation(text: Tensor, end: int, count: int) -> Tensor:
    """What follows position `end`. At the text's end it starts over, as a text that repeats itself would."""
    following = text[end + 1 :]
    return following[torch.arange(count, device=text.device) % len(following)]
