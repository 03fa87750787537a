"""The kernels that `linear` chooses on a GPU, against its torch path on the CPU in float32."""

from dataclasses import replace

import pytest
import torch

from banyan_kernel import Gate, Normed, Residual, Rope, add_adapters, linear
from banyan_kernel.adapters import LoraBank
from banyan_kernel.fusion import InputRows
from banyan_kernel.matmul import choose_backend
from weight_kinds import draw_weight

pytestmark = pytest.mark.gpu


def run(kind, tokens, inputs, outputs, biased, device, dtype, stored="plain"):
    """Everything that the call writes."""
    torch.manual_seed(0)

    def random(*shape, scale=1.0):
        return (torch.randn(shape) * scale).bfloat16().to(device, dtype)

    x, weight = random(tokens, inputs, scale=3), draw_weight(stored, (outputs, inputs), device, dtype)
    on_gpu = InputRows(tokens, torch.bfloat16, torch.device("cuda", 0))
    if "fp8" in stored and device == "cpu" and choose_backend(on_gpu, weight).name == "unpacking_linear":
        weight = replace(weight, rounds_inputs=False)  # as that kernel does not
    bias, normed = random(outputs) if biased else None, Normed(Residual(x), random(inputs), 1e-5)
    if kind == "residual":
        stream = Residual(random(tokens, outputs))
        linear(x, weight, bias, stream)
        return [stream.value()]
    if "rope" not in kind:
        return [linear(normed, weight, bias, None if kind == "plain" else Gate(kind))]
    kv, angles = random(2, 80, 2, 4, 64), 7 * torch.rand(400, 32).to(device)
    positions, addresses = (torch.randperm(n)[:tokens].to(device, torch.int32) for n in (400, 320))
    norms = random(2, 64) if kind == "normed rope" else (None, None)
    rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), positions, addresses, *kv, *norms, 1e-6)
    return [linear(normed, weight, bias, rope), kv.transpose(2, 3).flatten(0, 2)]


@pytest.mark.parametrize("kind", ["plain", "residual", "silu", "gelu_tanh", "rope", "normed rope"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "biased", "dtype"),
    [
        (1, 4096, 6144, False, torch.bfloat16),
        (3, 640, 640, True, torch.bfloat16),
        (8, 1536, 17024, False, torch.bfloat16),
        (2, 1000, 640, False, torch.float16),
        (27, 4096, 1024, True, torch.bfloat16),
        (64, 1000, 17024, False, torch.bfloat16),
        (100, 2048, 17024, True, torch.float16),
        (180, 960, 640, False, torch.bfloat16),
        (300, 960, 640, True, torch.bfloat16),
    ],
    ids=str,
)
def test_linear_matches_the_torch_path(kind, tokens, inputs, outputs, biased, dtype):
    case = kind, tokens, inputs, outputs, biased
    for actual, expected in zip(run(*case, "cuda", dtype), run(*case, "cpu", torch.float32)):
        actual, expected = actual.flatten(1).float().cpu(), expected.flatten(1)
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-2


@pytest.mark.parametrize("kind", ["plain", "residual"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "biased", "dtype"),
    [(1, 5120, 96, False, torch.bfloat16), (13, 5120, 21, True, torch.bfloat16), (100, 520, 64, True, torch.float16)],
    ids=str,
)
def test_narrow_linear_matches_the_torch_path(kind, tokens, inputs, outputs, biased, dtype):
    test_linear_matches_the_torch_path(kind, tokens, inputs, outputs, biased, dtype)


@pytest.mark.parametrize("kind", ["residual", "silu", "rope"])
@pytest.mark.parametrize(
    ("stored", "tokens", "inputs", "outputs", "biased", "dtype"),
    [
        ("fp8", 1, 4096, 6144, False, torch.bfloat16),
        ("fp8 blocks", 7, 1536, 640, True, torch.bfloat16),
        ("fp8 weights only", 2, 2576, 640, True, torch.float16),
        ("fp8", 27, 4096, 1024, True, torch.bfloat16),
        ("fp8 static", 100, 1040, 17024, False, torch.float16),
        ("fp8", 301, 960, 640, True, torch.bfloat16),
        ("int4", 1, 4096, 6144, False, torch.bfloat16),
        ("int4 by 32", 8, 2560, 640, True, torch.bfloat16),
        ("int4 ordered", 3, 1536, 640, False, torch.float16),
        ("int4 by row", 12, 576, 640, False, torch.bfloat16),
        ("int4", 50, 1184, 17024, True, torch.bfloat16),
        ("int4", 200, 1280, 640, False, torch.float16),
        ("nvfp4", 1, 5120, 34816, False, torch.bfloat16),  # five warpgroups
        ("nvfp4", 2, 5120, 16384, False, torch.bfloat16),  # two
        ("nvfp4", 1, 17408, 5120, False, torch.bfloat16),
        ("nvfp4", 5, 464, 640, True, torch.float16),
        ("nvfp4", 12, 1856, 2688, True, torch.bfloat16),
        ("nvfp4", 30, 1184, 34816, False, torch.float16),
        ("nvfp4", 50, 704, 22016, True, torch.bfloat16),  # three
        ("nvfp4", 200, 1280, 640, False, torch.bfloat16),
        ("fp8 blocks", 130, 1344, 640, False, torch.bfloat16),
    ],
    ids=str,
)
def test_quantized_linear_matches_the_torch_path(kind, stored, tokens, inputs, outputs, biased, dtype):
    case = kind, tokens, inputs, outputs, biased
    # A normed input may round to the next FP8 code, since its float32 twin differs a little.
    limit = 4e-2 if "fp8" in stored and "blocks" not in stored and "only" not in stored and kind != "residual" else 1e-2
    for actual, expected in zip(run(*case, "cuda", dtype, stored), run(*case, "cpu", torch.float32, stored)):
        actual, expected = actual.flatten(1).float().cpu(), expected.flatten(1)
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


@pytest.mark.parametrize("tokens", [3, 50, 700])
def test_adapters_join_each_product_of_a_chain_in_a_graph(tokens):
    """Their first kernel may run beside the product, so one that started too early would read the last layer's x."""
    torch.manual_seed(0)
    shapes = (tokens, 2048), (2048,), (2048, 2048), (4, 1, 1, 16, 2048), (4, 1, 16, 2048)
    drawn = [(torch.randn(shape) * scale).bfloat16() for shape, scale in zip(shapes, (1, 1, 0.01, 0.02, 0.2))]
    places = torch.stack([torch.arange(tokens) % 4, torch.ones(tokens)], 1).int()

    def chain(x, gain, weight, down, up, edges, choices):
        def lora_delta(x, product, beside=False):
            add_adapters(x, product, LoraBank(down, up, edges, (2048,)), choices, beside)

        stream = Residual(x.clone())
        for _ in range(6):
            linear(Normed(stream, gain, 1e-5), weight, None, stream, lora_delta)
        return stream.value()

    indices = torch.tensor([0, 2048], dtype=torch.int32), places
    expected, on_gpu = chain(*(each.float() for each in drawn), *indices), [each.cuda() for each in (*drawn, *indices)]
    chain(*on_gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = chain(*on_gpu)
    for _ in range(20):
        graph.replay()
        assert ((actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 3e-2
