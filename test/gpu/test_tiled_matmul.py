"""tiled_matmul.cu and route_few.cu against their torch twins, over ragged sizes that reach every tiling."""

from dataclasses import replace

import pytest
import torch

from banyan_kernel import Gate, Normed, Residual, gated_linear, linear, mix_experts, reference
from banyan_kernel.cuda import route_few, tiled_experts
from banyan_kernel.cuda.tiled_matmul import Format
from banyan_kernel.experts import Clamp, Experts, Router, Routes, Routing, Stack
from banyan_kernel.weights import Rounded
from weight_kinds import draw_weight

pytestmark = pytest.mark.gpu

BLOCKS = "fp8 square blocks"
MOST_EXACT_TOKENS = 256  # in a step whose inputs keep their remainders
MIXTURES = {  # format, experts, hidden size, width, routing, activation, biases, a shared expert
    "fp8": (BLOCKS, 24, 528, 256, Routing(3), "silu", False, True),
    "fp8, many": (BLOCKS, 256, 256, 256, Routing(8), "silu", False, True),
    "plain": ("plain", 20, 328, 200, Routing(4, "sigmoid", scale=1.8), "gelu_tanh", False, True),
    "plain, biased": ("plain", 7, 136, 72, Routing(2, normalize=False), "silu", True, False),
    "mxfp4": ("mxfp4", 10, 1120, 352, Routing(3), Clamp(1.5, 1.702), True, False),
}


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def row_errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def exact_matmul(x, weight, bias):
    return replace(x, dtype=torch.float32).dense() @ weight.dense(torch.float32).T + bias.float()


def draw_rounded(tokens, inputs, dtype):
    """Its scales differ by token and by block."""
    x = normal(tokens, inputs) * normal(tokens, inputs // 128 + 1).mul(0.5).exp().repeat_interleave(128, 1)[:, :inputs]
    rounded = reference.round_input(x.to(dtype), 128, None, keeps_remainders=tokens <= MOST_EXACT_TOKENS)
    return replace(rounded, scales=rounded.scales.T.contiguous().T)


TOKENS = [1, 7, 13, 30, 50, 90, 127, 150, 250, 333, 700, 1300, 2500]


@pytest.mark.parametrize("epilogue", ["none", "residual"])
@pytest.mark.parametrize(("inputs", "outputs"), [(2064, 328), (1552, 34440)])
@pytest.mark.parametrize("tokens", TOKENS)
def test_dense_block_fp8(tokens, inputs, outputs, epilogue, dtype=torch.bfloat16):
    torch.manual_seed(tokens)
    weight, bias = draw_weight(BLOCKS, (outputs, inputs), "cuda", dtype), normal(outputs, dtype=dtype)
    x = draw_rounded(tokens, inputs, dtype)
    expected = exact_matmul(x, weight, bias)
    if epilogue == "residual":
        stream = Residual(normal(tokens, outputs, dtype=dtype))
        expected += stream.total
        linear(x, weight, bias, stream)
        actual = stream.value()
    else:
        actual = linear(x, weight, bias)
    assert row_errors(actual, expected).max() < 6e-3


@pytest.mark.parametrize("tokens", [1, 100, 150])
def test_blocks_that_share_tiles_give_the_same_result_at_each_launch(tokens):
    torch.manual_seed(0)
    weight = draw_weight(BLOCKS, (34816, 1552), "cuda", torch.bfloat16)
    inputs = [draw_rounded(tokens, 1552, torch.bfloat16) for _ in range(2)]
    results = [linear(inputs[turn % 2], weight, None, Gate()) for turn in range(12)]
    for turn, result in enumerate(results):
        assert torch.equal(result, results[turn % 2])
    expected = reference.gated_activation(exact_matmul(inputs[1], weight, torch.zeros(1, device="cuda")), "silu")
    assert row_errors(results[1], expected).max() < 1e-2


def test_dense_block_fp8_in_float16():
    test_dense_block_fp8(13, 2064, 328, "residual", torch.float16)


@pytest.mark.parametrize(("activation", "may_round"), [("silu", True), ("gelu_tanh", False)])
@pytest.mark.parametrize("tokens", TOKENS)
def test_dense_block_fp8_with_a_gate(tokens, activation, may_round):
    torch.manual_seed(tokens)
    weight, bias = draw_weight(BLOCKS, (1280, 656), "cuda", torch.bfloat16), normal(1280)
    x = draw_rounded(tokens, 656, torch.bfloat16)
    expected = reference.gated_activation(exact_matmul(x, weight, bias), activation)
    actual = gated_linear(x, weight, bias, Gate(activation, may_round), None)
    if not isinstance(actual, Rounded):
        assert row_errors(actual, expected).max() < 1e-2
        return
    assert may_round
    torch.testing.assert_close(actual.scales, reference.round_input(expected, 128, None).scales, rtol=3e-2, atol=0)
    assert row_errors(actual.dense(), expected).max() < (1e-2 if tokens <= MOST_EXACT_TOKENS else 5e-2)


@pytest.mark.parametrize("tokens", [tokens for tokens in TOKENS if tokens <= MOST_EXACT_TOKENS])
def test_short_steps_lose_nothing_by_rounding_their_inputs(tokens):
    torch.manual_seed(tokens)
    weight = draw_weight(BLOCKS, (328, 2064), "cuda", torch.bfloat16)
    x = normal(tokens, 2064)
    assert row_errors(linear(x, weight), x.float() @ weight.dense(torch.float32).T).max() < 6e-3


def draw_mixture(name, tokens):
    kind, count, hidden, width, routing, activation, biased, shared = MIXTURES[name]
    torch.manual_seed(tokens)

    def stack(outputs, inputs):
        bias = normal(count, outputs) if biased else None
        if kind == "mxfp4":
            blocks = count, outputs, inputs // 32
            codes, exponents = torch.randint(256, (*blocks, 16)), torch.randint(118, 123, blocks)
            if outputs == hidden:
                exponents[0] += 12  # weights of up to 768
            return Stack(codes.to("cuda", torch.uint8), bias, exponents.to("cuda", torch.uint8))
        own = draw_weight(kind, (outputs, inputs), "cuda", torch.bfloat16) if shared else None
        return Stack(draw_weight(kind, (count, outputs, inputs), "cuda", torch.bfloat16), bias, shared=own)

    router = Router(
        routing,
        normal(count, hidden, scale=hidden**-0.5),
        bias=normal(count) if biased else None,
        correction_bias=normal(count, scale=0.2).float() if routing.scoring == "sigmoid" else None,
        picks_shared=shared,
        shared_gate=normal(1, hidden, scale=hidden**-0.5) if kind == BLOCKS else None,
    )
    if not routing.normalize:  # as Gemma 4's
        router = replace(router, norm_weight=1 + normal(hidden, scale=0.3), expert_scales=1 + normal(count, scale=0.2))
    stream = Residual(normal(tokens, hidden, scale=3), normal(tokens % 7, tokens, hidden) if tokens % 7 else None)
    x = Normed(stream, 1 + normal(hidden, scale=0.3), 1e-5)
    return x, router, Experts(stack(2 * width, hidden), stack(hidden, width), activation)


def twin_route(x, router):
    """The stream's new total, its norm and its routes."""
    total = x.stream.total.clone()
    return total, *reference.route(total, x.stream.pending, x.weight, x.eps, router)


def with_lists(routes, router):
    tokens, lists = len(routes.chosen), len(router.weight) + router.picks_shared
    picks = torch.zeros(lists, tokens, dtype=torch.int32)
    counts = torch.zeros(lists, dtype=torch.int32)
    for expert in range(lists):
        [own] = torch.where(routes.chosen.flatten().cpu() == expert)
        picks[expert, : len(own)], counts[expert] = own[torch.randperm(len(own))], len(own)
    return Routes(routes.chosen.contiguous(), routes.weights.contiguous(), counts.cuda(), picks.cuda())


def assert_parts_match(name, parts, twin_parts):
    errors = row_errors(parts, twin_parts)
    if "fp8" in name:  # between the two matmuls, a value near the middle of two codes may go to either
        assert errors.max() < 1 / 8 and errors.median() < 3e-2
    else:
        assert errors.max() < 1.5e-2


STEPS = [(1, False), (3, False), *((tokens, True) for tokens in (5, 37, 70, 130))]


@pytest.mark.parametrize(
    ("name", "tokens", "listed"),
    [(name, *step) for name in MIXTURES for step in STEPS]
    + [(name, 2100, True) for name in MIXTURES if "plain" not in name],  # long steps of plain experts are Triton's
)
def test_experts(name, tokens, listed):
    x, router, experts = draw_mixture(name, tokens)
    _, normed, routes = twin_route(x, router)
    routes = with_lists(routes, router)
    parts = tiled_experts.run(normed, routes if listed else Routes(routes.chosen, routes.weights), experts)
    assert_parts_match(name, parts, reference.run_experts(normed, routes, experts))


@pytest.mark.parametrize("tokens", [1, 2, 6, 8])
@pytest.mark.parametrize("name", MIXTURES)
def test_routing_a_few_tokens(name, tokens):
    x, router, experts = draw_mixture(name, tokens)
    twin_total, twin_normed, twin_routes = twin_route(x, router)
    weight_format = tiled_experts.format_of(experts.gate_up)
    normed, routes, operand = route_few.run(x, router, weight_format)
    assert row_errors(x.stream.total, twin_total).max() < 1e-3
    assert row_errors(normed, twin_normed).max() < 2e-3
    if weight_format == Format.MXFP4:
        assert torch.equal(operand, reference.interleave(normed))
    if weight_format == Format.BLOCK_FP8:
        twin_operand = reference.round_input(normed.cpu(), 128, None)  # a CPU divides exactly, as the kernel does
        assert row_errors(operand.dense().cpu(), twin_operand.dense()).max() < 1e-2

    # Rounding may swap experts that nearly tie, so weights are compared by expert, where the two chose the same.
    (ours, order), (theirs, twin_order) = routes.chosen.sort(), twin_routes.chosen.sort()
    same = (ours == theirs).all(1)
    assert (~same).sum() <= (tokens + 2) // 4
    weights, twin_weights = routes.weights.gather(1, order), twin_routes.weights.gather(1, twin_order)
    torch.testing.assert_close(weights[same], twin_weights[same], rtol=3e-2, atol=0)
    if routes.counts is not None:
        for expert, count in enumerate(routes.counts.tolist()):
            [own] = torch.where(routes.chosen.flatten() == expert)
            assert sorted(routes.picks[expert, :count].tolist()) == own.tolist()


@pytest.mark.parametrize("tokens", [2, 12])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_padding_disturbs_no_token(tokens, junk):
    def mixed(real):
        x, router, experts = draw_mixture("fp8", tokens)
        x.stream.total[real:, 3] = junk
        return mix_experts(x, router, experts).parts[:, : tokens // 2]

    assert torch.equal(mixed(tokens // 2), mixed(tokens))


@pytest.mark.parametrize("tokens", [2, 12])
def test_shares_of_the_experts_add_up_to_all_of_them(tokens):
    def mixed(first, end):
        x, router, experts = draw_mixture("plain, biased", tokens)
        stacks = (Stack(stack.weight[first:end], stack.bias[first:end]) for stack in (experts.gate_up, experts.down))
        return mix_experts(x, router, Experts(*stacks, experts.activation, (first, 7))).parts

    assert torch.equal(mixed(0, 3) + mixed(3, 7), mixed(0, 7))


@pytest.mark.parametrize("tokens", [1, 12])
def test_chain_of_layers_in_a_graph_matches_one_kernel_at_a_time(tokens):
    """A kernel starts before its predecessor ends, so one that read too early would see the last layer's values."""
    x, router, experts = draw_mixture("fp8", tokens)
    weight = draw_weight(BLOCKS, (528, 528), "cuda", torch.bfloat16)

    def chain(pause):
        stream = Residual(x.stream.total.clone())
        for _ in range(6):
            linear(replace(x, stream=stream), weight, None, stream)
            pause()
            stream.defer(mix_experts(replace(x, stream=stream), router, experts).parts)
            pause()
        return stream.value()

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)
