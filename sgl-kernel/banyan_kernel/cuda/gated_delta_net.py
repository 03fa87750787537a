"""Launches gated_delta_net.cu, which takes a step's short rows. Its specification is the twin of `gated_delta_rule`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.gated_delta_net import (
    MAX_DEFERRED_TOKENS,
    DeferredProjection,
    DeltaNetInputs,
    DeltaNetState,
    DeltaNetWeights,
    KeptInputs,
)
from banyan_kernel.state_rows import SHORT_ROW, StateRows
from banyan_kernel.states import PagedState
from banyan_kernel.tuning import multiprocessors, tuning

THREADS = 128
TOKEN_BYTES = 2640  # the size of the kernel's Token
HEAD_DIMS = (64, 128)
RUN = 4  # adjacent rows of a state that the kernel finds with one look at the page list
STATE_FORMATS = (torch.float32, torch.bfloat16, torch.float16)


def supports(inputs: DeltaNetInputs, ssm_state: PagedState) -> bool:
    _, key_dim, value_dim = ssm_state.shape
    return (
        inputs.q.is_cuda
        and tuning(inputs.q.device).recurrent.cuda_decode
        and inputs.q.itemsize == 2
        and key_dim in HEAD_DIMS
        and value_dim in HEAD_DIMS
        and ssm_state.offset % (RUN * value_dim) == 0
        and ssm_state.pool.shape[2] % (RUN * value_dim) == 0
    )


def projects(ba: DeferredProjection, inputs: DeltaNetInputs, ssm_state: PagedState) -> bool:
    """Whether the kernel takes this projection on. Each block repeats a head's share of it for each of its tokens."""
    x = ba.x
    tokens, hidden = x.stream.total.shape
    is_rms_norm_of_total = x.stream.pending is None and x.bias is None
    return supports(inputs, ssm_state) and is_rms_norm_of_total and tokens <= MAX_DEFERRED_TOKENS and hidden % 8 == 0


def run(
    inputs: DeltaNetInputs,
    weights: DeltaNetWeights,
    state: DeltaNetState,
    rows: StateRows,
    kept: KeptInputs | None,
    out: Tensor,
) -> None:
    q, k, v, z, ba, *_ = inputs
    conv_state, ssm_state, pending = state
    heads, key_dim, value_dim = ssm_state.shape
    key_heads = q.shape[1]
    group = heads // key_heads
    gates: tuple[Tensor, int, Tensor | None, Tensor | None, float]
    if isinstance(ba, DeferredProjection):
        gates = ba.weight, 0, ba.x.stream.total, ba.x.weight, float(ba.x.eps)
        hidden = ba.weight.shape[1]
        blocks_per_sm = 2
        max_tokens = MAX_DEFERRED_TOKENS
    else:
        gates = ba, ba.stride(0), None, None, 0.0
        hidden = 0
        blocks_per_sm = 3
        max_tokens = SHORT_ROW

    # `out` may lie in memory that the last layer's kernels for long rows are still using.
    may_overlap = inputs.are_ready and not len(rows.long_routes)
    launch = kernel(
        "gated_delta_net",
        THREADS,
        max_tokens * TOKEN_BYTES,
        leaves_room=hidden > 0,  # for the next matmul; a step of many rows gains more from a large cache
        fp16=q.dtype == torch.float16,
        state_format=STATE_FORMATS.index(ssm_state.pool.dtype),
        key_heads=key_heads,
        group=group,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_kernel=weights.conv_weight.shape[2],
        qk_head_stride=q.stride(1),
        v_head_stride=v.stride(1),
        z_head_stride=z.stride(1),
        ba_head_stride=2 * group if inputs.interleaved else group,
        a_offset=group if inputs.interleaved else heads,
        conv_lanes=len(conv_state.pool),
        conv_width=conv_state.pool.shape[2],
        ssm_lanes=len(ssm_state.pool),
        ssm_width=ssm_state.pool.shape[2],
        pending_lanes=len(pending.pool),
        pending_width=pending.pool.shape[2],
        hidden=hidden,
        keeps=kept is not None,
        inputs_ready=may_overlap,
        blocks_per_sm=blocks_per_sm,
    )
    routes = rows.short_routes
    blocks = min(len(routes) * heads, blocks_per_sm * multiprocessors(q.device))
    launch(
        blocks,
        *(q, k, v, q.stride(0), z, z.stride(0)),
        *gates,
        *(weights.conv_weight, weights.A_log, weights.dt_bias, weights.norm_weight, float(weights.norm_eps)),
        *_paged(conv_state),
        *_paged(ssm_state),
        *_paged(pending),
        *((kept.qkv, kept.ba, kept.tokens, len(kept.tokens)) if kept else (None, None, None, 0)),
        *(routes, len(routes), rows.arrivals, rows.arrivals.stride(0), out),
    )


def _paged(state: PagedState) -> tuple[Tensor, Tensor, int, int]:
    return state.pool, state.page_lists, state.pool.shape[1], state.offset
