"""The experts' two matmuls on Hopper, in 16 bits, block FP8 or MXFP4. Its specification is `reference.run_experts`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.tiled_matmul import (
    ACTIVATIONS,
    Format,
    Problem,
    blocks_for,
    launch,
    line_map,
    new_rounded,
    takes_fp8,
)
from banyan_kernel.devices import kernels_for
from banyan_kernel.experts import MX_BLOCK, Clamp, Experts, Router, Routes, Stack
from banyan_kernel.fusion import Activation, InputRows
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import LARGEST_REHEARSED, MatmulTile, multiprocessors, tuning
from banyan_kernel.weights import FP8_BLOCK, Fp8, Rounded

MAX_EXPERTS = 512


def format_of(stack: Stack) -> Format | None:
    """The stack's weight format, or None if the kernel cannot take it."""
    weight = stack.weight
    if takes_fp8(weight):
        return Format.BLOCK_FP8
    if not isinstance(weight, Tensor) or weight.shape[1] % 8:
        return None
    if stack.scales is not None:
        return Format.MXFP4
    return Format.PLAIN if weight.shape[2] % 8 == 0 else None


def supports(rows: InputRows, router: Router, experts: Experts) -> bool:
    weight_format = format_of(experts.gate_up)
    if weight_format is None or weight_format != format_of(experts.down):
        return False
    if not experts.gated:
        return False
    if weight_format == Format.MXFP4 and rows.dtype != torch.bfloat16:  # float16 lacks the range to widen it in
        return False
    if weight_format == Format.BLOCK_FP8 and experts.down.weight.shape[2] % FP8_BLOCK:  # up must start a block
        return False
    has_tile = _choose_tile(rows, router.picks, experts, weight_format) is not None
    return has_tile and rows.is_16_bit and experts.held <= MAX_EXPERTS


def run(x: Tensor, routes: Routes, experts: Experts, operand: Tensor | Rounded | None = None) -> Tensor:
    """Each pick's weighted output, [top_k, tokens, hidden]. `operand` is x in the weights' format, if it is at hand."""
    weight_format = format_of(experts.gate_up)
    assert weight_format is not None and experts.activation != "relu2"
    tokens, top_k = routes.chosen.shape
    tile = _choose_tile(InputRows.of(x), top_k, experts, weight_format)
    assert tile is not None
    width = experts.gate_up.weight.shape[1] // 2

    activated: Tensor | Rounded
    if weight_format == Format.BLOCK_FP8 and tile.half == FP8_BLOCK:
        activated = new_rounded(tokens * top_k, width, x.dtype, x.device)
    else:
        activated = x.new_empty(tokens * top_k, width)
    operand = _as_operand(x, weight_format) if operand is None else operand
    _multiply(tile, operand, experts.gate_up, routes, experts.activation, activated)

    parts = x.new_empty(top_k, tokens, x.shape[1])
    _multiply(tile, _as_operand(activated, weight_format), experts.down, routes, None, parts)
    return parts


def _choose_tile(rows: InputRows, picks: int, experts: Experts, weight_format: Format) -> MatmulTile | None:
    """The tile for this load on an average expert, or None where Triton is faster."""
    load = rows.count * picks / experts.routed if rows.count <= LARGEST_REHEARSED else float("inf")
    tilings = tuning(rows.device).experts.get(weight_format.name.lower(), ())
    return next((tiling.tile for tiling in tilings if tiling.load is None or load <= tiling.load), None)


def _as_operand(x: Tensor | Rounded, weight_format: Format) -> Tensor | Rounded:
    if isinstance(x, Rounded) or weight_format == Format.PLAIN:
        return x
    kernels = kernels_for(x)
    if weight_format == Format.MXFP4:
        return kernels.interleave(x)
    return kernels.round_input(x, FP8_BLOCK, None)


def _tensors(value: Tensor | Rounded | Fp8) -> tuple[Tensor, Tensor | None]:
    """The value's elements or codes, and their scales."""
    return (value, None) if isinstance(value, Tensor) else (value.codes, value.scales)


def _multiply(
    tile: MatmulTile,
    x: Tensor | Rounded,
    stack: Stack,
    routes: Routes,
    activation: Activation | Clamp | None,
    out: Tensor | Rounded,
) -> None:
    """Runs the gate and up matmul if there is an activation, and otherwise the down matmul."""
    weight_format = format_of(stack)
    assert weight_format is not None and isinstance(stack.weight, Tensor | Fp8)
    assert isinstance(stack.shared, Tensor | Fp8 | None)
    source, x_scales = _tensors(x)
    target, out_scales = _tensors(out)
    weight, weight_scales = _tensors(stack.weight)
    shared, shared_scales = (weight, None) if stack.shared is None else _tensors(stack.shared)
    experts, outputs, inputs, *_ = weight.shape
    if weight_format == Format.MXFP4:
        weight = shared = weight.flatten(2)
        weight_scales = stack.scales
        inputs *= MX_BLOCK
    clamp = activation if isinstance(activation, Clamp) else Clamp(0, 0)
    tokens, top_k = routes.chosen.shape
    problem = Problem(
        x=source,
        x_scales=x_scales,
        weight_scales=weight_scales,
        shared_scales=shared_scales,
        bias=stack.bias,
        out=target,
        out_scales=out_scales,
        chosen=routes.chosen,
        route_weights=routes.weights,
        counts=routes.counts,
        picks=routes.picks,
        tokens=tokens,
        x_rows=len(source),
        x_row_bytes=source.shape[1] * source.itemsize,
        out_rows=tokens * top_k,
        inputs=inputs,
        outputs=outputs,
        activation=ACTIVATIONS["clamped" if isinstance(activation, Clamp) else activation],
        limit=float(clamp.limit),
        sharpness=float(clamp.sharpness),
        experts=experts,
        lists=experts + (stack.shared is not None),
        count_stride=0 if routes.counts is None else routes.counts.stride(0),
        top_k=top_k,
        is_down=activation is None,
    )
    maps = line_map(weight, tile.half) + line_map(shared, tile.half)
    if routes.counts is None:
        blocks = blocks_for(tokens * top_k * cdiv(outputs, 2 * tile.half), source.device)
    else:  # only the device knows how many tiles there are
        blocks = multiprocessors(source.device)
    launch(tile, weight_format, x.dtype, maps, problem, blocks)
