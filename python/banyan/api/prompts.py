"""A field that holds one prompt or a list of them."""

from typing import Any

from banyan.api.body import Items
from banyan.frontend.validator import MAX_CHOICES, check_size
from banyan.protocol.messages import RequestError

Texts = str | Items[str]
TokenIds = Items[int] | Items[Items[int]]


def is_batch(given: str | list[Any]) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


def list_prompts(given: str | list[Any], param: str) -> list[Any]:
    """Each is a text or a list of token ids."""
    if given == []:
        raise RequestError(f"`{param}` is empty.", param)
    if not is_batch(given):
        return [given]
    check_size(len(given), MAX_CHOICES, "prompts", param)
    return list(given)
