"""Mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan_kernel.experts import Experts, Router, Routes
from banyan_kernel.reference.pointwise import gated_activation, rms_norm


def route(total: Tensor, pending: Tensor | None, weight: Tensor, eps: float, router: Router) -> tuple[Tensor, Routes]:
    """Does what `rms_norm` does, and routes the result."""
    x, routing = rms_norm(total, pending, weight, eps), router.routing
    logits = F.linear(x.float(), router.weight.float(), None if router.bias is None else router.bias.float())
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if router.preference is None else scores + router.preference
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        closed = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)[:, routing.top_groups :]
        merits = grouped.scatter(1, closed[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return x, Routes(chosen.int(), weights * routing.scale)


def run_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """[top_k, tokens, hidden]: each pick's weighted output."""
    parts = x.new_empty(routes.chosen.shape[1], *x.shape)
    for expert in routes.chosen.unique().tolist():
        tokens, ranks = torch.where(routes.chosen == expert)
        up_bias, down_bias = (None if b is None else b[expert] for b in (experts.gate_up_bias, experts.down_bias))
        opened = gated_activation(F.linear(x[tokens], experts.gate_up[expert], up_bias), experts.gate.activation)
        weighted = F.linear(opened, experts.down[expert], down_bias) * routes.weights[tokens, ranks, None]
        parts[ranks, tokens] = weighted.to(x.dtype)
    return parts
