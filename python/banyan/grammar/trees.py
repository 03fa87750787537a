"""Masks for drafts: each node of a tree gets the mask that it would get if the tokens above it had been output."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banyan.grammar.masks import Grammars
from banyan.grammar.matcher import GrammarMatcher
from banyan.protocol.plan import TokenMasks, Tree


class _Node(NamedTuple):
    tree: Tree
    root_row: int  # among the step's rows of logits
    number: int
    matcher: GrammarMatcher
    mask: NDArray[np.int32] | None


def mask_drafts(
    grammars: Grammars, roots: TokenMasks, drafts: list[int], constrained: dict[int, tuple[GrammarMatcher, Tree | None]]
) -> TokenMasks:
    """The masks of a step. `roots` and `constrained` go by the plan's rows, and a row without a tree accepts no draft.

    A draft that the grammar does not reach is barred. So is one after which the host has to act, by ending the request
    or forcing text. Its token can still be output, as its parent's draw, and is then the next step's root.
    """
    firsts = [0, *accumulate(count + 1 for count in drafts)]
    rows, bits = [firsts[row] for row in roots.rows], [roots.bits.copy()]
    masks = dict(zip(roots.rows, bits[0]))
    barred = {index for row in constrained for index in range(firsts[row] + 1, firsts[row + 1])}
    level = [
        _Node(Tree(tree.token_ids[: drafts[row]], tree.parents[: drafts[row]]), firsts[row], 0, matcher, masks.get(row))
        for row, (matcher, tree) in constrained.items()
        if tree
    ]
    while level:
        children = [
            _Node(parent.tree, parent.root_row, index, matcher, None)
            for parent in level
            for index, (token, above) in enumerate(zip(*parent.tree), 1)
            if above == parent.number and (parent.mask is None or int(parent.mask[token >> 5]) >> (token & 31) & 1)
            if (matcher := parent.matcher.after(token))
        ]
        level = [child for child in children if not child.matcher.restricts]
        if restricted := [child for child in children if child.matcher.restricts]:
            found, outcomes = grammars.masks([child.matcher for child in restricted])
            for child, mask, outcome in zip(restricted, found.copy(), outcomes):
                if not outcome:
                    level.append(child._replace(mask=mask))
                    rows.append(child.root_row + child.number)
                    bits.append(mask[None])
        barred -= {node.root_row + node.number for node in level}
    return TokenMasks(rows, np.concatenate(bits), sorted(barred))
