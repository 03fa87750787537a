"""Puts into words which backends serve steps of which size."""

import itertools
from collections.abc import Callable, Iterable

from banyan_kernel.fusion import InputRows


def name_by_rows(steps: Iterable[InputRows], name_for: Callable[[InputRows], str]) -> str:
    """For steps of ascending size: "a up to 8 rows, then b"."""
    largest = [(name, list(served)[-1].count) for name, served in itertools.groupby(steps, name_for)]
    *earlier, (last, _) = largest
    return "".join(f"{name} up to {count:,} rows, then " for name, count in earlier) + last
