"""Sorts a step's rows for the recurrent kernels, once for all layers."""

import triton
import triton.language as tl
from torch import Tensor

from banyan_kernel import state_rows
from banyan_kernel.state_rows import Chunk, Route, StateRows

CHUNK = tl.constexpr(state_rows.CHUNK)
SEGMENTS = tl.constexpr(state_rows.SEGMENTS)
SHORT_ROW = tl.constexpr(state_rows.SHORT_ROW)
ROUTE_COLUMNS = tl.constexpr(int(state_rows.ROUTE_COLUMNS))
CHUNK_COLUMNS = tl.constexpr(state_rows.CHUNK_COLUMNS)
FIRST_TOKEN = tl.constexpr(Route.FIRST_TOKEN.value)
SOURCE = tl.constexpr(Route.SOURCE.value)
ENDS = tl.constexpr(Route.ENDS.value)
LENGTH = tl.constexpr(Route.LENGTH.value)
TARGETS = tl.constexpr(Route.TARGETS.value)
CHUNK_FIRST_TOKEN = tl.constexpr(Chunk.FIRST_TOKEN.value)
CHUNK_LENGTH = tl.constexpr(Chunk.LENGTH.value)
CHUNK_OFFSET = tl.constexpr(Chunk.OFFSET.value)
CHUNK_ROW = tl.constexpr(Chunk.ROW.value)
SHORT_ROW_COUNT = tl.constexpr(0)
LONG_ROW_COUNT = tl.constexpr(1)
CHUNK_COUNT = tl.constexpr(2)
ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit
def div_mod(item: tl.tensor, SIZE: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    quotient = item // SIZE
    return quotient, item - quotient * SIZE


@triton.jit
def segment_start(route: tl.tensor, segment: tl.tensor) -> tl.tensor:
    """Where the segments before this one end. Triton 3.6 drops a carried value that only bounds an inner loop."""
    start = 0
    for earlier in tl.static_range(SEGMENTS - 1):
        start = tl.maximum(start, tl.where(earlier < segment, tl.load(route + ENDS + earlier), 0))
    return start


def sort_state_rows(routes: Tensor, rows: StateRows) -> None:
    # This launch is not chained and releases nothing, so every later kernel may read the tables before it waits.
    _sort[(1,)](routes, len(routes), rows)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["routes"])
def _sort(routes: tl.tensor, count: tl.tensor, rows: StateRows) -> None:
    short_rows = 0
    long_rows = 0
    chunks_done = 0
    for first_row in range(0, count, ROWS_AT_ONCE):
        row = first_row + tl.arange(0, ROWS_AT_ONCE)
        route = routes + row * ROUTE_COLUMNS
        length = tl.load(route + LENGTH, row < count, 0)
        is_long = length > SHORT_ROW
        is_short = (length > 0) & (length <= SHORT_ROW)
        _, short_rows = _append_routes(route, is_short, rows.short_routes, short_rows)
        long_row, long_rows = _append_routes(route, is_long, rows.long_routes, long_rows)
        chunks_done = _append_chunks(route, is_long, long_row, rows.chunks, chunks_done)
    tl.store(rows.counts + SHORT_ROW_COUNT, short_rows)
    tl.store(rows.counts + LONG_ROW_COUNT, long_rows)
    tl.store(rows.counts + CHUNK_COUNT, chunks_done)


@triton.jit
def _append_routes(
    route: tl.tensor, chosen: tl.tensor, routes: tl.tensor, filled: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """Returns where the chosen routes went, and how many the table now holds."""
    index = filled + tl.cumsum(chosen.to(tl.int32), 0) - 1
    for column in tl.static_range(ROUTE_COLUMNS):
        tl.store(routes + index * ROUTE_COLUMNS + column, tl.load(route + column, chosen, 0), chosen)
    return index, filled + tl.sum(chosen.to(tl.int32))


@triton.jit
def _append_chunks(
    route: tl.tensor, is_long: tl.tensor, long_row: tl.tensor, chunks: tl.tensor, filled: tl.tensor
) -> tl.tensor:
    """Appends the rows' chunks segment by segment, and returns how many the table now holds."""
    first_token = tl.load(route + FIRST_TOKEN, is_long, 0)
    start = tl.zeros_like(first_token)
    for segment in tl.static_range(SEGMENTS):
        end = tl.maximum(start, tl.load(route + ENDS + segment, is_long, 0))
        counts = (end - start + CHUNK - 1) // CHUNK
        first_chunk = filled + tl.cumsum(counts, 0) - counts
        for index in range(tl.max(counts)):
            chunk = chunks + (first_chunk + index) * CHUNK_COLUMNS
            offset = start + index * CHUNK
            tl.store(chunk + CHUNK_FIRST_TOKEN, first_token + offset, index < counts)
            tl.store(chunk + CHUNK_LENGTH, tl.minimum(end - offset, CHUNK), index < counts)
            tl.store(chunk + CHUNK_OFFSET, offset, index < counts)
            tl.store(chunk + CHUNK_ROW, long_row, index < counts)
        filled += tl.sum(counts)
        start = end
    return filled
