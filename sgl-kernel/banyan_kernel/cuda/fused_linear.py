"""Launches fused_linear.cu. Its specification is the torch path of `linear`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.fusion import Epilogue, Gate, InputRows, Matmul, Normed, PartialSums, Residual, Rope, rows_of
from banyan_kernel.prologue import evaluate
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import Streaming, multiprocessors, tuning
from banyan_kernel.weights import Weight

TILE = 16  # weight rows that a block takes at a time
STORE, ADD, SILU, GELU_TANH, ROPE = range(5)


class Variant(NamedTuple):
    """The kernel's macros that depend on the call."""

    rows: int
    inputs: int
    outputs: int
    normed: bool
    biased: bool
    epilogue: int = STORE
    pair_distance: int = TILE // 2  # between the two outputs that an epilogue combines
    kv_heads: int = 1
    page_size: int = 1


def supports(rows: InputRows, weight: Weight) -> bool:
    # The norm's weight is applied before its scale, which only bf16 has the range for.
    if not isinstance(weight, Tensor) or weight.dtype != torch.bfloat16:
        return False
    streaming = tuning(rows.device).streaming
    if streaming is None or rows.count > streaming.max_rows:
        return False
    outputs, inputs = weight.shape
    return outputs % TILE == 0 and inputs % streaming.segment == 0 and weight.is_contiguous()


def run(matmul: Matmul) -> Tensor | PartialSums:
    """Folds in the prologue and the epilogue, wherever the kernel has them."""
    x = matmul.x
    assert isinstance(matmul.weight, Tensor)
    if not (isinstance(x, Normed) and x.stream.pending is None and x.bias is None):
        x = evaluate(x).contiguous()
    if matmul.has_lora_delta or not _can_fold(matmul.epilogue):
        return PartialSums(_launch(x, matmul.weight, matmul.bias, None)[None])
    return _launch(x, matmul.weight, matmul.bias, matmul.epilogue)


def _can_fold(epilogue: Epilogue) -> bool:
    return not isinstance(epilogue, Rope) or (epilogue.pairwise and epilogue.keys.shape[-1] % TILE == 0)


def _launch(x: Tensor | Normed, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    norm_weight = x.weight if isinstance(x, Normed) else None
    eps = x.eps if isinstance(x, Normed) else 0.0
    x = rows_of(x)
    tokens = len(x)
    outputs, inputs = weight.shape
    variant = Variant(
        rows=1 << (tokens - 1).bit_length(),
        inputs=inputs,
        outputs=outputs,
        normed=norm_weight is not None,
        biased=bias is not None,
    )
    rope: list[Tensor | None] = [None] * 5
    match epilogue:
        case Residual():
            out = epilogue.total
            variant = variant._replace(epilogue=ADD)
        case Gate():
            out = x.new_empty(tokens, outputs // 2)
            activation = SILU if epilogue.activation == "silu" else GELU_TANH
            variant = variant._replace(epilogue=activation, pair_distance=outputs // 2)
        case Rope():
            _, kv_heads, page_size, head_dim = epilogue.keys.shape
            out = x.new_empty(tokens, outputs // head_dim - 2 * kv_heads, head_dim)
            variant = variant._replace(
                epilogue=ROPE, pair_distance=head_dim // 2, kv_heads=kv_heads, page_size=page_size
            )
            rope = [epilogue.cos_sin, epilogue.positions, epilogue.kv_addresses, epilogue.keys, epilogue.values]
        case None:
            out = x.new_empty(tokens, outputs)
    tiles = outputs // TILE
    longest_share = cdiv(tiles, multiprocessors(x.device))
    launch = _kernel(variant, tuning(x.device).streaming)
    launch(cdiv(tiles, longest_share), x, weight, bias, norm_weight, float(eps), out, tokens, *rope)
    return out


@functools.cache
def _kernel(variant: Variant, streaming: Streaming) -> Callable[..., None]:
    stage_bytes = streaming.warps * (TILE + variant.rows + variant.normed) * streaming.segment * 2
    stages = max(2, streaming.ring_bytes // stage_bytes)
    macros = variant._asdict() | {"warps": streaming.warps, "segment": streaming.segment, "stages": stages}
    return kernel("fused_linear", 32 * streaming.warps, stages * stage_bytes, **macros)
