"""From a checkpoint's names and layouts for its tensors to ours."""

import re
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from banyan.weights.files import Relayout, Stored


class NameRule(NamedTuple):
    """Rewrites a pattern wherever it occurs in a name. A replacement of None marks a tensor that is not needed."""

    pattern: str
    replacement: str | None = r"\g<0>"
    relayout: Relayout | None = None


WeightMap = tuple[NameRule, ...]
"""Each rule sees the names that those before it left."""

LLAMA_WEIGHTS: WeightMap = (NameRule(r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$", None),)


def text_model_rules(*towers: str) -> WeightMap:
    """Leaves of a multimodal checkpoint its text model, in either of the layouts that transformers has saved."""
    return (
        NameRule(rf"^(model\.)?({'|'.join(towers)})\.", None),
        NameRule(r"^language_model\.", ""),
        NameRule(r"^model\.language_model\.", "model."),
    )


def translate(tensors: dict[str, Stored], rules: WeightMap) -> dict[str, Stored]:
    for pattern, replacement, relayout in rules:
        matched = {name: stored for name, stored in tensors.items() if re.search(pattern, name)}
        tensors = {name: stored for name, stored in tensors.items() if name not in matched}
        if replacement is None:
            continue
        for name, stored in matched.items():
            ours = re.sub(pattern, replacement, name)
            if ours in tensors:  # it keeps its name, and is reported as unused
                tensors[name] = stored
            else:
                tensors[ours] = replace(stored, relayouts=(*stored.relayouts, relayout)) if relayout else stored
    return tensors


def transpose(x: Tensor) -> Tensor:
    return x.mT


def add_one(x: Tensor) -> Tensor:
    return x.float() + 1


def divide_by_root_size(x: Tensor) -> Tensor:
    return x.float() * x.numel() ** -0.5


def deinterleave(x: Tensor) -> Tensor:
    """For a stack of experts whose gate and up rows take turns."""
    return x.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


INVERSES: dict[Relayout, Relayout] = {
    transpose: transpose,
    add_one: lambda x: x.float() - 1,
    divide_by_root_size: lambda x: x.float() * x.numel() ** 0.5,
    deinterleave: lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
}
"""For reading a weight back as its checkpoint has it."""
