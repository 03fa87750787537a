"""The CUDA kernel against the unfused torch path, run on the CPU in float32."""

import pytest
import torch

from banyan_kernel import Gate, Normed, Residual, Rope, linear
from banyan_kernel.cuda import fused_linear

pytestmark = pytest.mark.gpu


def run(kind, tokens, inputs, outputs, biased, device, dtype):
    """Everything that the call writes."""
    torch.manual_seed(0)

    def random(*shape, scale=1.0):
        return (torch.randn(shape) * scale).bfloat16().to(device, dtype)

    x, weight = random(tokens, inputs, scale=3), random(outputs, inputs, scale=inputs**-0.5)
    bias, normed = random(outputs) if biased else None, Normed(Residual(x), random(inputs), 1e-5)
    if device == "cuda" and not fused_linear.supports(x, weight, None):
        pytest.skip("this GPU takes the portable path")
    if kind == "residual":
        stream = Residual(random(tokens, outputs))
        linear(x, weight, bias, stream)
        return [stream.total if stream.pending is None else stream.total + stream.pending]
    if "rope" not in kind:
        return [linear(normed, weight, bias, None if kind == "plain" else Gate(kind))]
    kv, angles = random(2, 5, 2, 4, 64), 7 * torch.rand(30, 32).to(device)
    positions, addresses = (torch.randperm(n)[:tokens].to(device, torch.int32) for n in (30, 20))
    norms = random(2, 64) if kind == "normed rope" else (None, None)
    rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), positions, addresses, *kv, *norms, 1e-6)
    return [linear(normed, weight, bias, rope), kv.transpose(2, 3).flatten(0, 2)]


@pytest.mark.parametrize("kind", ["plain", "residual", "silu", "gelu_tanh", "rope", "normed rope"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "biased"), [(1, 4096, 6144, False), (3, 576, 640, True), (8, 1536, 17024, False)]
)
def test_fused_kernel_matches_the_unfused_path(kind, tokens, inputs, outputs, biased):
    case = kind, tokens, inputs, outputs, biased
    for actual, expected in zip(run(*case, "cuda", torch.bfloat16), run(*case, "cpu", torch.float32)):
        actual, expected = actual.flatten(1).float().cpu(), expected.flatten(1)
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-2
