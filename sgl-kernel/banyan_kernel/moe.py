"""Mixtures of experts, and the table that picks their kernels for each weight format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from banyan_kernel.backend_names import name_by_rows
from banyan_kernel.cuda import route_few, tiled_experts
from banyan_kernel.devices import kernels_for
from banyan_kernel.experts import Experts, Router, Routes, Terms
from banyan_kernel.fusion import InputRows, Normed


@dataclass(frozen=True)
class Mixture:
    """What a backend is asked for: the arguments of `mix_experts`."""

    x: Normed
    router: Router
    experts: Experts
    logit_deltas: Tensor | None
    lora_terms: Sequence[Terms | None]
    to_latent: Callable[[Tensor], Tensor] | None


class Mixed(NamedTuple):
    normed: Tensor
    routes: Routes  # among the experts that this rank holds
    parts: Tensor  # [picks of a token, tokens, the experts' outputs]: each pick's weighted output


class ExpertsBackend(NamedTuple):
    name: str
    supports: Callable[[InputRows, Router, Experts], bool]
    run: Callable[[Mixture], Mixed]
    is_portable: bool = False  # only a portable backend takes LoRA adapters and latent experts


def _route(mixture: Mixture) -> tuple[Tensor, Routes]:
    x = mixture.x
    normed, routes = kernels_for(x.weight).route(
        x.stream.total, x.stream.pending, x.weight, x.eps, mixture.router, mixture.logit_deltas
    )
    return normed, mixture.experts.own(routes)


def _supports_few(rows: InputRows, router: Router, experts: Experts) -> bool:
    return route_few.supports(rows, router) and tiled_experts.supports(rows, router, experts)


def _run_few(mixture: Mixture) -> Mixed:
    weight_format = tiled_experts.format_of(mixture.experts.gate_up)
    assert weight_format is not None
    normed, routes, operand = route_few.run(mixture.x, mixture.router, weight_format)
    routes = mixture.experts.own(routes)
    return Mixed(normed, routes, tiled_experts.run(normed, routes, mixture.experts, operand))


def _run_tiled(mixture: Mixture) -> Mixed:
    normed, routes = _route(mixture)
    return Mixed(normed, routes, tiled_experts.run(normed, routes, mixture.experts))


def _run_portable(mixture: Mixture) -> Mixed:
    normed, routes = _route(mixture)
    x = mixture.to_latent(normed) if mixture.to_latent else normed
    return Mixed(normed, routes, kernels_for(x).run_experts(x, routes, mixture.experts, mixture.lora_terms))


# The first that supports a mixture runs it.
BACKENDS = [
    ExpertsBackend("route_few and tiled_matmul", _supports_few, _run_few),
    ExpertsBackend("tiled_matmul", tiled_experts.supports, _run_tiled),
    ExpertsBackend("Triton", lambda rows, router, experts: rows.device.type == "cuda", _run_portable, is_portable=True),
    ExpertsBackend("torch", lambda rows, router, experts: True, _run_portable, is_portable=True),
]


def choose_backend(rows: InputRows, router: Router, experts: Experts, portable: bool = False) -> ExpertsBackend:
    able = (backend for backend in BACKENDS if backend.is_portable or not portable)
    return next(backend for backend in able if backend.supports(rows, router, experts))


def name_backends(steps: Iterable[InputRows], router: Router, experts: Experts) -> str:
    """Says which backends run this mixture without adapters, for steps of ascending size."""
    return name_by_rows(steps, lambda rows: choose_backend(rows, router, experts).name)


def mix_experts(
    x: Normed,
    router: Router,
    experts: Experts,
    logit_deltas: Tensor | None = None,
    lora_terms: Sequence[Terms | None] = (None, None),
    to_latent: Callable[[Tensor], Tensor] | None = None,
) -> Mixed:
    """Routes each token, and runs its experts. The stream's `pending` is added into its `total` on the way.

    The router's logits gain `logit_deltas` [tokens, experts], and each of the two matmuls its entry of `lora_terms`.
    Latent experts read `to_latent` of the normed stream, which the router reads as it is.
    """
    assert x.bias is None, "routing folds in an RMS norm only"
    has_lora = logit_deltas is not None or any(lora_terms)
    backend = choose_backend(InputRows.of(x), router, experts, portable=has_lora or to_latent is not None)
    mixed = backend.run(Mixture(x, router, experts, logit_deltas, lora_terms, to_latent))
    x.stream.pending = None
    if experts.among is not None:
        mixed.parts.masked_fill_(mixed.routes.chosen.T[..., None] == experts.held, 0)
    return mixed
