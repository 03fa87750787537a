"""The gated RMS norm of long rows' outputs, in place. Memory bounds its speed."""

import triton
import triton.language as tl

from banyan_kernel.state_rows import StateRows
from banyan_kernel.triton.launch import follow
from banyan_kernel.triton.recurrent.layer import Layer, LayerSizes, silu, z_start
from banyan_kernel.triton.recurrent.matrix import clear_pending
from banyan_kernel.triton.recurrent.rows import (
    CHUNK,
    CHUNK_COLUMNS,
    CHUNK_COUNT,
    CHUNK_FIRST_TOKEN,
    CHUNK_LENGTH,
    LONG_ROW_COUNT,
    ROUTE_COLUMNS,
    SEGMENTS,
    TARGETS,
    div_mod,
)
from banyan_kernel.triton.recurrent.states import Paged


@triton.jit
def gated_norm(layer: Layer, pending: Paged, rows: StateRows, sizes: LayerSizes, CHAINED: tl.constexpr) -> None:
    in_chunk = tl.arange(0, CHUNK)[:, None]
    value = tl.arange(0, sizes.value_tile)[None, :]
    weight = tl.load(layer.norm_weight + value, value < sizes.value_dim, 0.0).to(tl.float32)

    items = tl.load(rows.counts + CHUNK_COUNT) * sizes.heads
    follow(CHAINED)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        index, head = div_mod(item, sizes.heads)
        chunk = rows.chunks + index * CHUNK_COLUMNS
        token = tl.load(chunk + CHUNK_FIRST_TOKEN).to(tl.int64) + in_chunk
        wanted = (in_chunk < tl.load(chunk + CHUNK_LENGTH)) & (value < sizes.value_dim)
        cells = layer.out + (token * sizes.heads + head) * sizes.value_dim + value
        out = tl.load(cells, wanted, 0.0).to(tl.float32)
        z = tl.load(z_start(layer, head, sizes) + token * layer.z_token_stride + value, wanted, 0.0)
        scale = tl.rsqrt(tl.sum(out * out, 1) / sizes.value_dim + layer.norm_eps)
        tl.store(cells, out * scale[:, None] * weight * silu(z.to(tl.float32)), wanted)

    # Several blocks of `scan` read one head's pending updates, so none of them could clear those.
    items = tl.load(rows.counts + LONG_ROW_COUNT) * SEGMENTS * sizes.heads
    for item in range(tl.num_programs(0) - 1 - tl.program_id(0), items, tl.num_programs(0)):
        row_and_segment, head = div_mod(item, sizes.heads)
        row, segment = div_mod(row_and_segment, SEGMENTS)
        target = tl.load(rows.long_routes + row * ROUTE_COLUMNS + TARGETS + segment)
        if target > 0:
            clear_pending(pending, target, head, sizes)
