"""Launches fused_linear.cu. Its specification is the torch path of `linear`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.fusion import Epilogue, Gate, Normed, Residual, Rope
from banyan_kernel.tuning import Streaming, multiprocessors, tuning

TILE = 16  # weight rows that a block takes at a time
STORE, ADD, SILU, GELU_TANH, ROPE = range(5)


class Variant(NamedTuple):
    """The kernel's macros that depend on the call."""

    rows: int
    inputs: int
    outputs: int
    normed: bool
    biased: bool
    epilogue: int
    pair_distance: int  # between the two outputs that an epilogue combines
    kv_heads: int = 1
    page_size: int = 1


def supports(x: Tensor, weight: Tensor, epilogue: Epilogue) -> bool:
    # The norm's weight is applied before its scale, which only bf16 has the range for.
    if not weight.is_cuda or weight.dtype != torch.bfloat16:
        return False
    streaming = tuning(weight.device).streaming
    return (
        streaming is not None
        and x.shape[0] <= streaming.max_rows
        and weight.shape[0] % TILE == 0
        and weight.shape[1] % streaming.segment == 0
        and x.is_contiguous()
        and weight.is_contiguous()
        and not (isinstance(epilogue, Rope) and epilogue.keys.shape[-1] % TILE)
    )


def run(x: Tensor | Normed, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    x, norm, eps = (x.stream.total, x.weight, x.eps) if isinstance(x, Normed) else (x, None, 0.0)
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    variant = functools.partial(
        Variant, 1 << (tokens - 1).bit_length(), inputs, outputs, norm is not None, bias is not None
    )
    rope: list[Tensor | None] = [None] * 5
    match epilogue:
        case Residual():
            out, chosen = epilogue.total, variant(ADD, TILE // 2)
        case Gate():
            kind = SILU if epilogue.activation == "silu" else GELU_TANH
            out, chosen = x.new_empty(tokens, outputs // 2), variant(kind, outputs // 2)
        case Rope():
            _, kv_heads, page_size, head_dim = epilogue.keys.shape
            out = x.new_empty(tokens, outputs // head_dim - 2 * kv_heads, head_dim)
            chosen = variant(ROPE, head_dim // 2, kv_heads, page_size)
            rope = [epilogue.cos_sin, epilogue.positions, epilogue.kv_addresses, epilogue.keys, epilogue.values]
        case None:
            out, chosen = x.new_empty(tokens, outputs), variant(STORE, TILE // 2)
    tiles = outputs // TILE
    blocks = -(-tiles // -(-tiles // multiprocessors(x.device)))  # as few as give the same longest share
    _kernel(chosen, tuning(x.device).streaming)(blocks, x, weight, bias, norm, float(eps), out, tokens, *rope)
    return out


@functools.cache
def _kernel(variant: Variant, streaming: Streaming) -> Callable[..., None]:
    stage_bytes = streaming.warps * (TILE + variant.rows + variant.normed) * streaming.segment * 2
    stages = max(2, streaming.ring_bytes // stage_bytes)
    macros = variant._asdict() | {"warps": streaming.warps, "segment": streaming.segment, "stages": stages}
    return kernel("fused_linear", 32 * streaming.warps, stages * stage_bytes, **macros)
