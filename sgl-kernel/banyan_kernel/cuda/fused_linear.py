"""Launches fused_linear.cu. Its specification is the torch path of `linear`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.fusion import Epilogue, Gate, Normed, Residual, Rope
from banyan_kernel.tuning import Streaming, multiprocessors, tuning
from banyan_kernel.weights import Foreign, Fp8, Int4, Weight

TILE = 16  # weight rows that a block takes at a time
STORE, ADD, SILU, GELU_TANH, ROPE = range(5)
KINDS = {16: "plain", 8: "fp8", 4: "int4"}  # by the bits of a weight


class Variant(NamedTuple):
    """The kernel's macros that depend on the call."""

    fp16: bool
    bits: int
    group: int  # inputs that share a scale
    rows: int
    inputs: int
    outputs: int
    normed: bool
    biased: bool
    epilogue: int
    pair_distance: int  # between the two outputs that an epilogue combines
    kv_heads: int = 1
    page_size: int = 1


def _stored(weight: Weight) -> tuple[Tensor, Tensor | None, int, int]:
    """The codes, their scales, the bits of a code, and the inputs that share a scale."""
    match weight:
        case Fp8():
            return weight.codes, weight.scales, 8, weight.span
        case Int4():
            return weight.words, weight.groups, 4, weight.group
    assert isinstance(weight, Tensor)
    return weight, None, 16, weight.shape[1]


def supports(x: Tensor, weight: Weight) -> bool:
    if not x.is_cuda or x.dtype not in (torch.bfloat16, torch.float16) or isinstance(weight, Foreign):
        return False
    codes, _, bits, group = _stored(weight)
    streaming = tuning(x.device).streaming.get(KINDS[bits])
    return (
        streaming is not None
        and x.shape[0] <= streaming.max_rows
        and weight.shape[0] % TILE == 0
        and weight.shape[1] % streaming.segment == 0
        and (group % streaming.segment == 0 or streaming.segment % group == 0)
        and x.is_contiguous()
        and codes.is_contiguous()
    )


def folds(x: Normed, weight: Weight) -> bool:
    # The norm's weight is applied before its scale, which only bf16 has the range for.
    in_order = not isinstance(weight, Int4) or weight.order is None
    return x.stream.pending is None and x.bias is None and x.weight.dtype == torch.bfloat16 and in_order


def finishes(epilogue: Epilogue) -> bool:
    """Whether a block's outputs are enough for the epilogue."""
    return not isinstance(epilogue, Rope) or (epilogue.pairwise and epilogue.keys.shape[-1] % TILE == 0)


def run(x: Tensor | Normed, weight: Weight, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    x, norm, eps = (x.stream.total, x.weight, x.eps) if isinstance(x, Normed) else (x, None, 0.0)
    x = weight.ordered(x) if isinstance(weight, Int4) else x
    tokens, (outputs, inputs), (codes, scales, bits, group) = x.shape[0], weight.shape, _stored(weight)
    sizes = bits, group, 1 << (tokens - 1).bit_length(), inputs, outputs
    variant = functools.partial(Variant, x.dtype == torch.float16, *sizes, norm is not None, bias is not None)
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
    launch = _kernel(chosen, tuning(x.device).streaming[KINDS[bits]])
    launch(blocks, x, codes, scales, bias, norm, float(eps), out, tokens, *rope)
    return out


@functools.cache
def _kernel(variant: Variant, streaming: Streaming) -> Callable[..., None]:
    scales = 0 if variant.bits == 16 else max(1, streaming.segment // variant.group)
    weight_bytes = TILE * (streaming.segment * variant.bits // 8 + 4 * scales)
    stage_bytes = streaming.warps * (weight_bytes + (variant.rows + variant.normed) * streaming.segment * 2)
    stages = max(2, streaming.ring_bytes // stage_bytes)
    macros = variant._asdict() | {"warps": streaming.warps, "segment": streaming.segment, "stages": stages}
    return kernel("fused_linear", 32 * streaming.warps, stages * stage_bytes, **macros)
