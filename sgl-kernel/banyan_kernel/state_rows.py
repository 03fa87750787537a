"""Where the rows of a step find their recurrent state, and where they leave it.

A row runs in segments, and a target state takes the result after each: first the checkpoints, then the row's own.

- An unused segment ends at 0 and has no target. A row whose targets are all NO_STATE only computes its outputs.
- A row's last target may be its source. No other state that a step writes is used twice in it.
- Rows may come in any order, and a row of no tokens does nothing.
- Tokens in no row may hold anything, and so may their outputs.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

SEGMENTS = 3
SHORT_ROW = 16  # a row of up to this many tokens runs token by token, and a longer one in chunks
CHUNK = 64  # tokens
MAX_KEY_HEADS = 128
COUNTS = 4  # one more than are used, which keeps the next table aligned


class Route(IntEnum):
    """The columns of a row."""

    FIRST_TOKEN = 0
    SOURCE = 1  # the id of the state before the row's tokens
    ENDS = 2  # of each segment, in tokens from the first
    LENGTH = ENDS + SEGMENTS - 1  # the last segment ends with the row
    TARGETS = ENDS + SEGMENTS  # a state id for each segment


ROUTE_COLUMNS = Route.TARGETS + SEGMENTS


class Chunk(IntEnum):
    """The columns of a chunk: up to CHUNK adjacent tokens of one segment of a long row."""

    FIRST_TOKEN = 0
    LENGTH = 1
    OFFSET = 2  # of the first token within the row
    ROW = 3  # in `long_routes`


CHUNK_COLUMNS = len(Chunk)


class StateRows(NamedTuple):
    """A step's rows, sorted for the kernels by `plan_state_rows`. All tables are int32, and padded with zeros."""

    short_routes: Tensor  # [rows, ROUTE_COLUMNS]
    long_routes: Tensor  # [long rows, ROUTE_COLUMNS]; empty if the step can have none
    chunks: Tensor  # [chunks, CHUNK_COLUMNS]
    counts: Tensor  # [COUNTS]: how many entries of those three are in use
    arrivals: Tensor  # [rows, MAX_KEY_HEADS]: counters for the blocks that share a key head, zero between kernels

    @staticmethod
    def zeros(rows: int, tokens: int, max_row_tokens: int, device: torch.device) -> "StateRows":
        """Tables that hold any step of these sizes."""
        long_rows = min(rows, tokens // (SHORT_ROW + 1)) if max_row_tokens > SHORT_ROW else 0
        chunks = tokens // CHUNK + SEGMENTS * long_rows if long_rows else 0
        shapes = [
            (rows, ROUTE_COLUMNS),
            (long_rows, ROUTE_COLUMNS),
            (chunks, CHUNK_COLUMNS),
            (COUNTS,),
            (rows, MAX_KEY_HEADS),
        ]
        sizes = [math.prod(shape) for shape in shapes]
        tables = torch.zeros(sum(sizes), dtype=torch.int32, device=device).split(sizes)
        return StateRows._make(table.view(shape) for table, shape in zip(tables, shapes))
