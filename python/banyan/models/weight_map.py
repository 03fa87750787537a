"""From a checkpoint's names for its tensors to the decoder's."""

import re
from typing import NamedTuple

from banyan.models.weight_files import Stored


class Rule(NamedTuple):
    """Rewrites a pattern wherever it occurs in a name. A replacement of None marks a tensor that is not needed."""

    pattern: str
    replacement: str | None


WeightMap = tuple[Rule, ...]
"""Each rule sees the name that those before it left."""

LLAMA_WEIGHTS: WeightMap = (Rule(r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$", None),)


def translate(tensors: dict[str, Stored], rules: WeightMap) -> dict[str, Stored]:
    for pattern, replacement in rules:
        matches = {name for name in tensors if re.search(pattern, name)}
        moved = {} if replacement is None else {re.sub(pattern, replacement, name): name for name in matches}
        # A name that is taken leaves its claimant where it was, to be reported as unused.
        matches -= {old for new, old in moved.items() if new in tensors and new not in matches}
        kept = {name: stored for name, stored in tensors.items() if name not in matches}
        tensors = {new: tensors[old] for new, old in moved.items()} | kept
    return tensors
