"""The kernels that `linear` chooses on a GPU, against its torch path on the CPU in float32."""

import pytest
import torch

from banyan_kernel import Gate, Normed, Residual, Rope, linear

pytestmark = pytest.mark.gpu


def run(kind, tokens, inputs, outputs, biased, device, dtype):
    """Everything that the call writes."""
    torch.manual_seed(0)

    def random(*shape, scale=1.0):
        return (torch.randn(shape) * scale).bfloat16().to(device, dtype)

    x, weight = random(tokens, inputs, scale=3), random(outputs, inputs, scale=inputs**-0.5)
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
