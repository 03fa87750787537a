"""`input_embeds`: prompts that are vectors."""

from typing import Any

import numpy as np

from banyan.api.body import Items
from banyan.frontend.validator import MAX_CHOICES, check_size
from banyan.protocol.messages import RequestError

PARAM = "input_embeds"
MAX_MAGNITUDE = 1e4  # far above any embedding, and far enough below float16's limit that KV stays finite

Matrix = Items[Items[float]]
Embeds = Matrix | Items[Matrix]


def has_matrices(given: list[Any]) -> bool:
    return any(isinstance(first[0], list) for first in given if first)


def read_embeds(given: list[Any], hidden_size: int) -> list[bytes]:
    """Each prompt's vectors, in the form that RequestExtras takes."""
    matrices = given if has_matrices(given) else [given]
    check_size(len(matrices), MAX_CHOICES, "prompts", PARAM)
    return [_pack(matrix, hidden_size) for matrix in matrices]


def _pack(matrix: list[list[float]], hidden_size: int) -> bytes:
    if not matrix:
        raise RequestError(f"`{PARAM}` has an empty prompt.", PARAM)
    for vector in matrix:
        if len(vector) != hidden_size:
            message = f"`{PARAM}` has a vector of {len(vector):,} values, and the model's have {hidden_size:,}."
            raise RequestError(message, PARAM)
    vectors = np.stack([np.array(vector) for vector in matrix])  # one at a time, so that the event loop gets its turns
    if np.abs(vectors).max() > MAX_MAGNITUDE:
        raise RequestError(f"The values of `{PARAM}` must lie within ±{MAX_MAGNITUDE:,.0f}.", PARAM)
    return vectors.astype(np.float32).tobytes()
