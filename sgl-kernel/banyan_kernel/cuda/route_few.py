"""Launches route_few.cu. Its specification is `reference.route`, and then `round_input` or `interleave`."""

from typing import NamedTuple

import torch
from torch import Tensor

from banyan_kernel.cuda.arguments import as_struct
from banyan_kernel.cuda.nvrtc import kernel
from banyan_kernel.cuda.tiled_matmul import Format, new_rounded
from banyan_kernel.experts import Router, Routes
from banyan_kernel.fusion import InputRows, Normed
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import mixing
from banyan_kernel.weights import Rounded

BLOCKS = 8
SPAN = 128  # inputs
MAX_TOKENS = BLOCKS
MAX_HIDDEN = 4096
MAX_EXPERTS = 256
MAX_SLICE_WEIGHTS = 1 << 16  # of the router, which a block holds in its registers


class RoutingProblem(NamedTuple):
    """The struct `Problem` of route_few.cu, which says what the fields mean."""

    total: Tensor
    pending: Tensor | None
    gain: Tensor
    router_gain: Tensor
    router: Tensor
    bias: Tensor | None
    correction_bias: Tensor | None
    expert_scales: Tensor | None
    shared_gate: Tensor | None
    normed: Tensor
    operand: Tensor
    operand_scales: Tensor | None
    chosen: Tensor
    weights: Tensor
    counts: Tensor | None
    picks: Tensor | None
    tokens: int
    parts: int
    count_stride: int
    eps: float
    scale: float


def supports(rows: InputRows, router: Router) -> bool:
    # The norm's weight is applied before its factor, which only bf16 has the range for.
    if rows.count > MAX_TOKENS or rows.dtype != torch.bfloat16:
        return False
    experts, hidden = router.weight.shape
    slice_weights = cdiv(experts, 16) * 16 * cdiv(hidden, BLOCKS * SPAN) * SPAN
    fits = hidden <= MAX_HIDDEN and experts <= MAX_EXPERTS and slice_weights <= MAX_SLICE_WEIGHTS
    has_closed_groups = router.routing.top_groups < router.routing.groups
    return fits and hidden % 8 == 0 and router.picks <= 32 and not has_closed_groups


def macros(router: Router, weight_format: Format) -> dict[str, int]:
    experts, hidden = router.weight.shape
    return {
        "fp16": False,
        "format": weight_format,
        "hidden": hidden,
        "experts": experts,
        "top_k": router.routing.top_k,
        "shared": router.picks_shared,
        "softmax": router.routing.scoring == "softmax",
        "normalize": router.routing.normalize,
        "warps": max(8, cdiv(experts, 16)),
    }


def run(x: Normed, router: Router, weight_format: Format) -> tuple[Tensor, Routes, Tensor | Rounded]:
    """The norm, its routes, and the norm as an operand of this format. The pending parts are added to the total."""
    total = x.stream.total
    pending = x.stream.pending
    tokens, hidden = total.shape
    routes = Routes.allocate(total, router, mixing(total, router.routing.top_k, len(router.weight)).grouped)
    normed = torch.empty_like(total)
    operand: Tensor | Rounded = normed
    if weight_format == Format.BLOCK_FP8:
        operand = new_rounded(tokens, hidden, total.dtype, total.device)
    elif weight_format == Format.MXFP4:
        operand = total.new_empty(tokens, cdiv(hidden, SPAN) * SPAN)
    problem = RoutingProblem(
        total=total,
        pending=None if pending is None else pending.contiguous(),
        gain=x.weight,
        router_gain=x.weight if router.norm_weight is None else router.norm_weight,
        router=router.weight,
        bias=router.bias,
        correction_bias=router.correction_bias,
        expert_scales=router.expert_scales,
        shared_gate=router.shared_gate,
        normed=normed,
        operand=operand.codes if isinstance(operand, Rounded) else operand,
        operand_scales=operand.scales if isinstance(operand, Rounded) else None,
        chosen=routes.chosen,
        weights=routes.weights,
        counts=routes.counts,
        picks=routes.picks,
        tokens=tokens,
        parts=0 if pending is None else len(pending),
        count_stride=0 if routes.counts is None else routes.counts.stride(0),
        eps=float(x.eps),
        scale=float(router.routing.scale),
    )
    defined = macros(router, weight_format)
    kernel("route_few", 32 * defined["warps"], 0, True, **defined)(BLOCKS, as_struct(problem))
    return normed, routes, operand
