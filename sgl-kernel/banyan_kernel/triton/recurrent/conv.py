"""The causal convolution and its state: token by token for short rows, and as a kernel of its own for long ones.

Either way a thread keeps its channels' latest inputs in registers, so that it reads each input once.
"""

import triton
import triton.language as tl

from banyan_kernel.state_rows import StateRows
from banyan_kernel.triton.launch import follow
from banyan_kernel.triton.recurrent.layer import (
    Layer,
    LayerSizes,
    Q,
    V,
    qkv_channels,
    qkv_pointers,
    silu,
    unit_length,
    v_start,
)
from banyan_kernel.triton.recurrent.rows import (
    CHUNK,
    CHUNK_COLUMNS,
    CHUNK_COUNT,
    CHUNK_FIRST_TOKEN,
    CHUNK_LENGTH,
    CHUNK_OFFSET,
    CHUNK_ROW,
    ENDS,
    FIRST_TOKEN,
    ROUTE_COLUMNS,
    SEGMENTS,
    SOURCE,
    TARGETS,
    div_mod,
)
from banyan_kernel.triton.recurrent.states import Paged, locate


@triton.jit
def _locate_input(
    conv_state: Paged, state: tl.tensor, index: tl.tensor, channels: tl.tensor, wanted: tl.tensor, sizes: LayerSizes
) -> tl.tensor:
    return locate(conv_state, state, 0, channels + index * sizes.channels, wanted, sizes.kept * sizes.channels)


@triton.jit
def load_window(
    conv_state: Paged, state: tl.tensor, channels: tl.tensor, wanted: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, ...]":
    """The conv state as a tuple of inputs, the oldest first."""
    window = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(sizes.kept):
        stored = _locate_input(conv_state, state, index, channels, wanted, sizes)
        window = window + (tl.load(stored, wanted, 0.0),)
    return window


@triton.jit
def store_window(
    conv_state: Paged, state: tl.tensor, window: "tuple[tl.tensor, ...]", channels: tl.tensor, wanted: tl.tensor,
    sizes: LayerSizes,
) -> None:  # fmt: skip
    for index in tl.static_range(sizes.kept):
        tl.store(_locate_input(conv_state, state, index, channels, wanted, sizes), window[index], wanted)


@triton.jit
def load_conv_weights(
    layer: Layer, channels: tl.tensor, wanted: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, ...]":
    """A tuple with a weight for each input, the oldest first, and then the bias."""
    tap = tl.arange(0, sizes.taps_tile)[None, None, :]
    pointers = layer.conv_weight + channels[:, :, None] * (sizes.kept + 1) + tap
    together = tl.load(pointers, wanted[:, :, None] & (tap < sizes.kept + 1), 0.0).to(tl.float32)
    weights = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(sizes.kept + 1):
        weights = weights + (tl.sum(tl.where(tap == index, together, 0.0), 2),)
    bias = 0.0
    if layer.conv_bias is not None:
        bias = tl.load(layer.conv_bias + channels, wanted, 0.0).to(tl.float32)
    return weights + (bias,)


@triton.jit
def convolve_token(
    window: "tuple[tl.tensor, ...]", x: tl.tensor, weights: "tuple[tl.tensor, ...]", sizes: LayerSizes
) -> "tuple[tl.tensor, tuple[tl.tensor, ...]]":
    """The convolution's output for x, and the window moved past x."""
    total = x.to(tl.float32) * weights[sizes.kept] + weights[sizes.kept + 1]
    moved = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(sizes.kept):
        total += window[index].to(tl.float32) * weights[index]
        if index > 0:
            moved = moved + (window[index],)
    return silu(total), moved + (x,)


@triton.jit
def convolve(
    layer: Layer, conv_state: Paged, rows: StateRows, mixed: tl.tensor, sizes: LayerSizes,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Fills mixed [tokens, channels] for the long rows. An item is TOKENS tokens of HEADS heads of q, k or v."""
    KEY_PARTS: tl.constexpr = (sizes.key_heads + HEADS - 1) // HEADS
    PARTS: tl.constexpr = 2 * KEY_PARTS + (sizes.heads + HEADS - 1) // HEADS
    PIECES: tl.constexpr = CHUNK // TOKENS
    items = tl.load(rows.counts + CHUNK_COUNT) * PIECES * PARTS
    follow(CHAINED)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        index_and_piece, part = div_mod(item, PARTS)
        index, piece = div_mod(index_and_piece, PIECES)
        kind = tl.minimum(part // KEY_PARTS, V)
        head = (part - kind * KEY_PARTS) * HEADS + tl.arange(0, HEADS)[:, None]
        chunk = rows.chunks + index * CHUNK_COLUMNS
        if piece * TOKENS < tl.load(chunk + CHUNK_LENGTH):
            _convolve_piece(layer, conv_state, rows, chunk, piece * TOKENS, kind, head, mixed, sizes, TOKENS)


@triton.jit
def _convolve_piece(
    layer: Layer, conv_state: Paged, rows: StateRows, chunk: tl.tensor, skipped: tl.tensor, kind: tl.tensor,
    head: tl.tensor, mixed: tl.tensor, sizes: LayerSizes, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    first_token = tl.load(chunk + CHUNK_FIRST_TOKEN).to(tl.int64) + skipped
    first_offset = tl.load(chunk + CHUNK_OFFSET) + skipped
    length = tl.load(chunk + CHUNK_LENGTH) - skipped
    row = tl.load(chunk + CHUNK_ROW)
    x, channels, has_channel = _heads_of_kind(layer, kind, head, sizes)
    x += first_token * layer.qkv_token_stride

    # Triton gives the arithmetic the layout of the latest load, so the weights come first.
    weights = load_conv_weights(layer, channels, has_channel, sizes)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for t in tl.static_range(TOKENS):
        inputs = inputs + (tl.load(x + layer.qkv_token_stride * t, has_channel & (length > t), 0.0),)
    source = tl.load(rows.long_routes + row * ROUTE_COLUMNS + SOURCE, first_offset < sizes.kept, 0)
    window = _window_before(x, first_offset, layer, conv_state, source, channels, has_channel, sizes)

    mixed += first_token * sizes.channels + channels
    for t in tl.static_range(TOKENS):
        total, window = convolve_token(window, inputs[t], weights, sizes)
        if sizes.delta_rule:
            total = unit_length(total, kind, sizes)
        tl.store(mixed + t * sizes.channels, total, has_channel & (length > t))


@triton.jit
def _heads_of_kind(
    layer: Layer, kind: tl.tensor, head: tl.tensor, sizes: LayerSizes
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """For some heads of q, k or v: pointers to the first token's inputs, their channels, and which of those exist."""
    element = tl.arange(0, sizes.head_tile)[None, :]
    is_v = kind == V
    key_start = tl.where(kind == Q, layer.q, layer.k) + head * layer.qk_head_stride
    x = tl.where(is_v, v_start(layer, head, sizes), key_start) + element
    dim = tl.where(is_v, sizes.value_dim, sizes.key_dim)
    first_channel = tl.where(is_v, sizes.v_channel, tl.where(kind == Q, sizes.q_channel, sizes.k_channel))
    channels = first_channel + head * dim + element
    exists = (head < tl.where(is_v, sizes.heads, sizes.key_heads)) & (element < dim)
    return x, channels, exists


@triton.jit
def _window_before(
    x: tl.tensor, offset: tl.tensor, layer: Layer, conv_state: Paged, source: tl.tensor, channels: tl.tensor,
    wanted: tl.tensor, sizes: LayerSizes,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """The inputs before x, which lies `offset` tokens into its row. Those before the row are in its source."""
    window = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(sizes.kept):
        in_row = offset + index >= sizes.kept
        in_source = wanted & ~in_row & (source > 0)
        old = tl.load(_locate_input(conv_state, source, offset + index, channels, in_source, sizes), in_source, 0.0)
        new = tl.load(x + layer.qkv_token_stride * (index - sizes.kept), wanted & in_row, 0.0)
        window = window + (tl.where(in_row, new, old),)
    return window


@triton.jit
def save_conv_states(layer: Layer, conv_state: Paged, route: tl.tensor, head: tl.tensor, sizes: LayerSizes) -> None:
    """Writes a head's channels of a long row's targets. `convolve` reads the source, so a later kernel calls this."""
    channels, has_channel, shared = qkv_channels(head, sizes)
    wanted = has_channel & ((head % sizes.group == 0) | ~shared)
    first_token = tl.load(route + FIRST_TOKEN).to(tl.int64)
    source = tl.load(route + SOURCE)
    for segment in range(SEGMENTS):
        target = tl.load(route + TARGETS + segment)
        if target > 0:
            end = tl.load(route + ENDS + segment)
            x = qkv_pointers(layer, first_token + end, head, sizes)
            window = _window_before(x, end, layer, conv_state, source, channels, wanted, sizes)
            tl.debug_barrier()  # the target may be the source
            store_window(conv_state, target, window, channels, wanted, sizes)
