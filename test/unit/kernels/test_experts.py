import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from banyan_kernel import Gate, linear, reference
from banyan_kernel.adapters import BAND, LoraBank
from banyan_kernel.experts import Clamp, Experts, Router, Routing, Stack
from weight_kinds import KINDS, draw_weight

MIXTURES = {  # experts, hidden size, width, routing, activation, biases
    "softmax": (8, 64, 32, Routing(2), "silu", False),
    "unnormalized, odd sizes": (6, 104, 40, Routing(3, normalize=False), "gelu_tanh", True),
    "sigmoid in groups": (12, 96, 64, Routing(3, "sigmoid", scale=2.5, groups=4, top_groups=2), "silu", False),
    "softmax in groups": (12, 64, 32, Routing(3, groups=3, top_groups=2, group_leaders=1), "silu", False),
    "clamped, in mxfp4": (5, 96, 160, Routing(2), Clamp(1.5, 1.702), True),
    "router norm, expert scales": (6, 64, 32, Routing(3), "gelu_tanh", False),
    "no gate": (6, 64, 40, Routing(3), "relu2", False),
    "many experts": (70, 32, 16, Routing(2), "silu", False),
    "large": (128, 2048, 768, Routing(8), "silu", False),
}
SMALL = list(MIXTURES)[:-2]


def draw(name, tokens, device, dtype):
    """The arguments of `route`, and the experts."""
    count, hidden, width, routing, activation, biased = MIXTURES[name]
    torch.manual_seed(tokens)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    biases = [normal(*shape) if biased else None for shape in [(count,), (count, 2 * width), (count, hidden)]]
    correction_bias = normal(count, scale=0.2).float() if routing.scoring == "sigmoid" else None
    router = Router(routing, normal(count, hidden, scale=hidden**-0.5), biases[0], correction_bias)
    if "router norm" in name:
        router = replace(router, norm_weight=1 + normal(hidden, scale=0.3), expert_scales=1 + normal(count, scale=0.3))

    def stack(outputs, inputs, bias):
        if "mxfp4" not in name:
            return Stack(normal(count, outputs, inputs, scale=inputs**-0.5), bias)
        blocks = count, outputs, inputs // 32
        codes, scales = torch.randint(256, (*blocks, 16)), torch.randint(120, 124, blocks)
        return Stack(codes.to(device, torch.uint8), bias, scales.to(device, torch.uint8))

    pending = normal(2, tokens, hidden) if tokens % 2 else None
    stream = normal(tokens, hidden, scale=3), pending, 1 + normal(hidden, scale=0.3), 1e-5
    outputs = width if activation == "relu2" else 2 * width
    return (*stream, router), Experts(stack(outputs, hidden, biases[1]), stack(hidden, width, biases[2]), activation)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [(name, tokens) for name in SMALL for tokens in (1, 2, 37)]
    + [("many experts", 5)]
    + [pytest.param("large", n, marks=pytest.mark.gpu) for n in (1, 2, 7, 96, 255, 1000, 4097)]
    + [pytest.param(name, 700, marks=pytest.mark.gpu) for name in SMALL],
)
def test_mixture_matches_its_twin(triton_kernels, device, dtype, assert_near, name, tokens):
    (total, *rest), experts = draw(name, tokens, device, dtype)
    twin_total = total.clone()
    x, routes = triton_kernels.route(total, *rest)
    twin_x, twin_routes = reference.route(twin_total, *rest)
    assert_near(total, twin_total)
    assert_near(x, twin_x)

    # Rounding may swap experts that nearly tie, so weights are compared by expert, where the two chose the same.
    (ours, order), (theirs, twin_order) = routes.chosen.sort(), twin_routes.chosen.sort()
    same = (ours == theirs).all(1)
    assert (~same).sum() <= {torch.float32: tokens // 1000, torch.float16: tokens // 50}.get(dtype, 1 + tokens // 8)
    weights, twin_weights = routes.weights.gather(1, order), twin_routes.weights.gather(1, twin_order)
    torch.testing.assert_close(weights[same], twin_weights[same], rtol=max(1e-4, 4 * torch.finfo(dtype).eps), atol=0)

    parts, twin_parts = (kernels.run_experts(x, routes, experts) for kernels in (triton_kernels, reference))
    assert_near(parts.flatten(0, 1), twin_parts.flatten(0, 1))


@pytest.mark.parametrize("tokens", [1, 2, 37, pytest.param(700, marks=pytest.mark.gpu)])
def test_shares_of_the_experts_add_up_to_all_of_them(triton_kernels, device, dtype, assert_near, tokens):
    stream, experts = draw("unnormalized, odd sizes", tokens, device, dtype)
    x, routes = triton_kernels.route(*stream)
    total = 0
    for first in 0, 2, 4:
        stacks = (
            Stack(s.weight[first : first + 2], s.bias[first : first + 2]) for s in (experts.gate_up, experts.down)
        )
        own = routes.within(first, 2)
        parts = triton_kernels.run_experts(x, own, Experts(*stacks, experts.activation, (first, 6)))
        total += parts.masked_fill(own.chosen.T[..., None] == 2, 0)
    assert_near(total.flatten(0, 1), reference.run_experts(x, routes, experts).flatten(0, 1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [2, 6])
@pytest.mark.parametrize("name", ["softmax", "sigmoid in groups"])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_padding_routes_in_range_and_disturbs_no_token(triton_kernels, device, name, tokens, junk):
    (total, *rest), experts = draw(name, tokens, device, torch.float32)
    clean = triton_kernels.run_experts(*triton_kernels.route(total, *rest), experts)
    real = tokens // 2
    total[real:, 3] = junk
    x, routes = triton_kernels.route(total, *rest)
    assert 0 <= routes.chosen.min() <= routes.chosen.max() < len(experts.down.weight)
    assert (routes.chosen[real:] == routes.chosen[-1]).all()
    assert routes.counts is None or routes.counts.sum() == routes.chosen[:real].numel()
    assert torch.equal(triton_kernels.run_experts(x, routes, experts)[:, :real], clean[:, :real])


@pytest.mark.parametrize("tokens", [1, 21, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_experts_match_their_twin(triton_kernels, device, dtype, assert_near, kind, tokens):
    stream, _ = draw("softmax", tokens, device, dtype)
    stacks = [Stack(draw_weight(kind, shape, device, dtype)) for shape in [(8, 320, 64), (8, 64, 160)]]
    x, routes = triton_kernels.route(*stream)
    ours, twin = (each.run_experts(x, routes, Experts(*stacks, "silu")) for each in (triton_kernels, reference))
    if "fp8" not in kind or "only" in kind:
        assert_near(ours.flatten(0, 1), twin.flatten(0, 1))
        return
    # Between the two products, a value near the middle of two FP8 codes may go to either. They are up to 1/8 apart.
    errors = (ours - twin).float().norm(dim=2) / twin.float().norm(dim=2)
    assert errors.max() < 1 / 8 and errors.median() < 4 * max(torch.finfo(dtype).eps, 2e-3)


@pytest.mark.parametrize("tokens", [1, 11, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [176, pytest.param(1856, marks=pytest.mark.gpu)])
def test_ungated_nvfp4_experts_match_their_twin(triton_kernels, device, dtype, assert_near, width, tokens):
    stream, _ = draw("softmax", tokens, device, dtype)
    stacks = [Stack(draw_weight("nvfp4", shape, device, dtype)) for shape in [(8, width, 64), (8, 64, width)]]
    x, routes = triton_kernels.route(*stream)
    ours, twin = (each.run_experts(x, routes, Experts(*stacks, "relu2")) for each in (triton_kernels, reference))
    assert_near(ours.flatten(0, 1), twin.flatten(0, 1))


@pytest.mark.parametrize("tokens", [1, 19, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "gated"), [("plain", True), ("nvfp4", True), ("fp8 square blocks", False)])
def test_shared_expert_is_every_tokens_last_pick(triton_kernels, device, assert_near, kind, gated, tokens):
    (total, *norm, router), _ = draw("softmax", tokens, device, torch.float32)
    gate = torch.randn(1, 64, device=device) / 8 if gated else None
    router = replace(router, picks_shared=True, shared_gate=gate)
    stacks = [
        Stack(draw_weight(kind, (8, *shape), device, total.dtype), shared=draw_weight(kind, shape, device, total.dtype))
        for shape in [(320, 64), (64, 160)]
    ]
    for kernels in triton_kernels, reference:
        x, routes = kernels.route(total.clone(), *norm, router)
        parts = kernels.run_experts(x, routes, Experts(*stacks, "silu"))
        shared = linear(linear(x, stacks[0].shared, None, Gate()), stacks[1].shared)
        assert len(parts) == 3 and routes.chosen[:, :2].max() < 8
        if gated:
            assert_near(parts[2], shared * (x @ gate.T).sigmoid())
        else:  # a value near the middle of two FP8 codes may go to either
            assert ((parts[2] - shared).norm(dim=1) / shared.norm(dim=1)).max() < 2e-2


PLACES = 3


def draw_bank(bands, experts, pieces, inputs, width, device, dtype):
    sizes = [experts * pieces * BAND * inputs, experts * BAND * pieces * width]
    down, up = (torch.randn(PLACES, bands, sum(sizes), device=device) / 8).to(dtype).split(sizes, 2)
    views = down.unflatten(2, (experts, pieces, BAND, -1)), up.unflatten(2, (experts, BAND, -1))
    return LoraBank(*views, torch.arange(pieces + 1, dtype=torch.int32, device=device) * width, (width,) * pieces)


def draw_choices(tokens, bands, device):
    token = torch.arange(tokens)
    return torch.stack([token % PLACES, (bands - token) % (bands + 1)], 1).int().to(device)


@pytest.mark.parametrize(
    "tokens, rows, bands, pieces, inputs, width",
    [(1, 1, 1, 2, 64, 32), (5, 5, 3, 2, 300, 136), (5, 10, 2, 1, 40, 520), (3, 3, 1, 2, 2048, 768)],
)
def test_each_pick_gains_its_own_adapter(
    triton_kernels, device, dtype, assert_near, tokens, rows, bands, pieces, inputs, width
):
    torch.manual_seed(0)
    bank, choices = draw_bank(bands, 4, pieces, inputs, width, device, dtype), draw_choices(tokens, bands, device)
    chosen = (torch.arange(2 * tokens, dtype=torch.int32, device=device) * 3 % 5).view(tokens, 2)  # 4 is elsewhere
    x = torch.randn(rows, inputs, device=device).to(dtype)
    x.view(tokens, -1)[choices[:, 1] == 0] = torch.nan  # as padding may be

    exact = torch.zeros(2 * tokens, pieces, width, dtype=torch.float64, device=device)
    for pick, expert in enumerate(chosen.flatten().tolist()):
        place, count = choices[pick // 2].tolist()
        for band, piece in itertools.product(range(count * (expert < 4)), range(pieces)):
            low = bank.down[place, band, expert, piece].double() @ x[pick * rows // (2 * tokens)].double()
            exact[pick, piece] += low @ bank.up[place, band, expert].double().chunk(pieces, 1)[piece]
    for kernels in reference, triton_kernels:
        assert_near(kernels.expert_terms(x, chosen, bank, choices), exact.flatten(1))


@pytest.mark.parametrize("tokens", [1, 9, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["unnormalized, odd sizes", "clamped, in mxfp4"])
def test_adapted_mixture_matches_its_twin(triton_kernels, device, dtype, assert_near, name, tokens):
    stream, experts = draw(name, tokens, device, dtype)
    count, hidden, width = len(experts.down.weight), stream[0].shape[1], experts.gate_up.weight.shape[1] // 2
    shifts = torch.zeros(tokens, count, dtype=dtype, device=device)
    shifts[range(tokens), [token % count for token in range(tokens)]] = 12
    x, routes = triton_kernels.route(*stream, shifts)
    assert routes.chosen[:, 0].tolist() == shifts.argmax(1).tolist()

    banks = [draw_bank(2, count, *shape, device, dtype) for shape in [(2, hidden, width), (1, width, hidden)]]
    routes, choices, results = routes._replace(weights=routes.weights + 0.5), draw_choices(tokens, 2, device), []
    for kernels in triton_kernels, reference:
        lora_terms = [partial(kernels.expert_terms, bank=bank, choices=choices) for bank in banks]
        results.append(kernels.run_experts(x, routes, experts, lora_terms).flatten(0, 1))
    assert_near(*results)


def test_terms_are_made_of_inputs_that_were_not_rounded_to_fp8(triton_kernels, device, dtype):
    stream, _ = draw("softmax", 2, device, dtype)
    stacks = [Stack(draw_weight("fp8", shape, device, dtype)) for shape in [(8, 320, 64), (8, 64, 160)]]
    x, routes = triton_kernels.route(*stream)
    for kernels in triton_kernels, reference:
        given = []

        def nothing(outputs, source, chosen, given=given):
            given.append(source)
            return source.new_zeros(chosen.numel(), outputs)

        kernels.run_experts(x, routes, Experts(*stacks, "silu"), [partial(nothing, 320), partial(nothing, 64)])
        assert torch.equal(given[0], x) and given[1].dtype == dtype
