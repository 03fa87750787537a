"""Sorts a step's rows for the recurrent kernels, and reads them back."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.state_rows import CHUNK, SHORT_ROW, Route, StateRows


class Row(NamedTuple):
    tokens: slice
    source: int
    saves: list[tuple[int, int]]  # (tokens done, the state that takes the result)


def sort_state_rows(routes: Tensor, rows: StateRows) -> None:
    lengths = routes[:, Route.LENGTH]
    short_routes = routes[(lengths > 0) & (lengths <= SHORT_ROW)]
    long_routes = routes[lengths > SHORT_ROW]
    rows.short_routes[: len(short_routes)] = short_routes
    rows.long_routes[: len(long_routes)] = long_routes

    chunks = []
    for row, route in enumerate(long_routes.tolist()):
        done = 0
        for end in route[Route.ENDS : Route.TARGETS]:
            for offset in range(done, end, CHUNK):
                chunks.append([route[Route.FIRST_TOKEN] + offset, min(CHUNK, end - offset), offset, row])
            done = max(done, end)
    if chunks:
        rows.chunks[: len(chunks)] = torch.tensor(chunks)
    rows.counts[:3] = torch.tensor([len(short_routes), len(long_routes), len(chunks)])


def each_row(rows: StateRows) -> Iterator[Row]:
    for route in rows.short_routes.tolist() + rows.long_routes.tolist():
        first = route[Route.FIRST_TOKEN]
        length = route[Route.LENGTH]
        segments = zip(route[Route.ENDS : Route.TARGETS], route[Route.TARGETS :])
        saves = [(end, target) for end, target in segments if target]
        if length:
            yield Row(slice(first, first + length), route[Route.SOURCE], saves)
