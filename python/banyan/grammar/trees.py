"""Masks for drafts: each node of a tree gets the mask that it would get if the tokens above it had been output."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banyan.grammar.masks import Grammars
from banyan.grammar.matcher import GrammarMatcher, is_allowed
from banyan.protocol.plan import TokenMasks, Tree


class _Node(NamedTuple):
    tree: Tree
    root_row: int  # among the step's rows of logits
    number: int  # 0 is the root, and the drafts follow
    matcher: GrammarMatcher
    mask: NDArray[np.int32] | None  # of the token after it. None allows all.

    @property
    def row(self) -> int:
        return self.root_row + self.number

    def children(self) -> Iterator["_Node"]:
        """The drafts below this node that the grammar allows. Their masks are not made yet."""
        for number, (token, parent) in enumerate(zip(self.tree.token_ids, self.tree.parents), 1):
            if parent != self.number or (self.mask is not None and not is_allowed(self.mask, token)):
                continue
            matcher = self.matcher.after(token)
            if matcher:
                yield _Node(self.tree, self.root_row, number, matcher, mask=None)


def mask_drafts(
    grammars: Grammars, roots: TokenMasks, drafts: list[int], constrained: dict[int, tuple[GrammarMatcher, Tree | None]]
) -> TokenMasks:
    """The masks of a step. `roots` and `constrained` go by the plan's rows, and a row without a tree accepts no draft.

    A draft that the grammar does not reach is barred. So is one after which the host has to act, by ending the request
    or forcing text. Its token can still be output, as its parent's draw, and is then the next step's root.
    """
    root_rows = [0, *accumulate(count + 1 for count in drafts)]  # each request has logits for its root and its drafts
    masked_rows = [root_rows[row] for row in roots.rows]
    root_bits = roots.bits.copy()  # the next call of `grammars.masks` overwrites them
    bits = [root_bits]
    root_masks = dict(zip(roots.rows, root_bits))
    barred: set[int] = set()  # every draft is, until the walk reaches it
    level = []
    for row, (matcher, tree) in constrained.items():
        barred.update(range(root_rows[row] + 1, root_rows[row + 1]))
        if tree:
            verified = Tree(tree.token_ids[: drafts[row]], tree.parents[: drafts[row]])
            level.append(_Node(verified, root_rows[row], number=0, matcher=matcher, mask=root_masks.get(row)))
    while level:
        children = [child for parent in level for child in parent.children()]
        level = [child for child in children if not child.matcher.restricts]
        restricted = [child for child in children if child.matcher.restricts]
        if restricted:
            masks, outcomes = grammars.masks([child.matcher for child in restricted])
            for child, mask, outcome in zip(restricted, masks.copy(), outcomes):
                if not outcome:
                    level.append(child._replace(mask=mask))
                    masked_rows.append(child.row)
                    bits.append(mask[None])
        barred -= {node.row for node in level}
    return TokenMasks(masked_rows, np.concatenate(bits), sorted(barred))
