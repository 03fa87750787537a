"""Mixtures of experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.experts import Clamp, ExpertActivation, Experts, Router, Routes, Stack, Terms
from banyan_kernel.nibbles import split_bytes
from banyan_kernel.reference.matmul import multiply, round_input
from banyan_kernel.reference.pointwise import gated_activation, rms_norm
from banyan_kernel.weights import Fp8, fp4_values


def route(
    total: Tensor, pending: Tensor | None, weight: Tensor, eps: float, router: Router, shifts: Tensor | None = None
) -> tuple[Tensor, Routes]:
    """Does what `rms_norm` does, and routes the result. The logits gain `shifts` [tokens, experts]."""
    x = rms_norm(total, pending, weight, eps)
    routing = router.routing
    router_input = x if router.norm_weight is None else rms_norm(total, None, router.norm_weight, eps)
    bias = None if router.bias is None else router.bias.float()
    logits = F.linear(router_input.float(), router.weight.float(), bias)
    if shifts is not None:
        logits += shifts
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if router.correction_bias is None else scores + router.correction_bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        worth = grouped.topk(routing.group_leaders).values.sum(2)
        closed = worth.argsort(dim=1, descending=True, stable=True)[:, routing.top_groups :]
        merits = grouped.scatter(1, closed[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.scale
    if router.expert_scales is not None:
        weights *= router.expert_scales[chosen]
    if router.picks_shared:
        chosen = F.pad(chosen, (0, 1), value=len(router.weight))
        weights = F.pad(weights, (0, 1), value=1)
    if router.shared_gate is not None:
        weights[:, -1:] = F.linear(x.float(), router.shared_gate.float()).sigmoid()
    return x, Routes(chosen.int(), weights)


def run_experts(
    x: Tensor, routes: Routes, experts: Experts, lora_terms: Sequence[Terms | None] = (None, None)
) -> Tensor:
    """[top_k, tokens, hidden]: each pick's weighted output. `lora_terms` has an entry for each matmul."""
    chosen = routes.chosen.flatten()
    lists = experts.held + (experts.gate_up.shared is not None)
    held = chosen[chosen < lists].unique().tolist()

    def matmul(source: Tensor, stack: Stack, terms: Terms | None) -> Tensor:
        picks_per_row = len(chosen) // len(source)  # top_k for gate and up, and 1 for down
        out = x.new_zeros(len(chosen), stack.weight.shape[1])
        for expert in held:
            [picks] = torch.where(chosen == expert)
            out[picks] = _multiply_by_expert(source[picks // picks_per_row], stack, expert)
        return out + terms(source, routes.chosen) if terms else out

    activated = _activate(matmul(x, experts.gate_up, lora_terms[0]), experts.activation)
    outputs = matmul(activated, experts.down, lora_terms[1]).unflatten(0, routes.chosen.shape)
    return (outputs * routes.weights[..., None]).to(x.dtype).transpose(0, 1).contiguous()


def _multiply_by_expert(x: Tensor, stack: Stack, expert: int) -> Tensor:
    weight = stack.weight[expert] if expert < stack.weight.shape[0] else stack.shared
    assert weight is not None
    if stack.scales is not None:
        assert isinstance(weight, Tensor)
        values = fp4_values(split_bytes(weight))
        weight = values.ldexp(stack.scales[expert, ..., None].int() - 127).flatten(1).to(x.dtype)
    bias = None if stack.bias is None else stack.bias[expert]
    if isinstance(weight, Fp8) and weight.rounds_inputs:
        return multiply(round_input(x, weight.span, weight.input_scale), weight, bias)[0]
    return multiply(x, weight, bias)[0]


def _activate(projected: Tensor, activation: ExpertActivation) -> Tensor:
    if activation == "relu2":
        return projected.float().relu().square().to(projected.dtype)
    if not isinstance(activation, Clamp):
        return gated_activation(projected, activation)
    gate, up = projected.float().clamp(max=activation.limit).chunk(2, -1)
    return (gate * (activation.sharpness * gate).sigmoid() * (up.clamp(min=-activation.limit) + 1)).to(projected.dtype)
