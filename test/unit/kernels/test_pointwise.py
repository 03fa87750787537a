from dataclasses import replace

import pytest
import torch

from banyan_kernel import Rope, reference


@pytest.mark.parametrize("hidden", [64, 576, 4096])
@pytest.mark.parametrize(("parts", "biased"), [(0, False), (1, False), (3, False), (2, True)])
def test_residual_kernels_match_their_twins(triton_kernels, device, dtype, assert_near, hidden, parts, biased):
    torch.manual_seed(0)
    total, (weight, bias, *_) = (torch.randn(2, 5, hidden) + biased).to(device, dtype)
    bias = bias if biased else None
    twin_total, pending = total.clone(), torch.randn(parts, 5, hidden).to(device, dtype) if parts else None
    rows, taken = torch.tensor([4, 0, 4], dtype=torch.int32, device=device), total.new_empty(2, 3, hidden)
    for kernels, out in zip([triton_kernels, reference], taken):
        kernels.take_rows(total, pending, rows, out)
    assert_near(*taken)

    expected = reference.rms_norm(twin_total, pending, weight, 1e-5, bias)
    assert_near(triton_kernels.rms_norm(total, pending, weight, 1e-5, bias), expected)
    assert_near(total, twin_total)


@pytest.mark.parametrize(("parts", "adds", "scaled"), [(1, False, False), (3, True, False), (2, True, True)])
def test_output_norm_matches_its_twin(triton_kernels, device, dtype, assert_near, parts, adds, scaled):
    torch.manual_seed(0)
    total, weight, parts = (torch.randn(shape).to(device, dtype) for shape in [(5, 576), (576,), (parts, 5, 576)])
    scale = torch.tensor([0.3]).to(device, dtype) if scaled else None
    ours, twin = (total.clone() if adds else None for _ in range(2))
    found = triton_kernels.add_normed(ours, parts, weight, 1e-5, scale)
    assert_near(found, reference.add_normed(twin, parts, weight, 1e-5, scale))
    assert not adds or found is ours


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [48, 1536])
def test_gated_activation_matches_its_twin(triton_kernels, device, dtype, assert_near, activation, width):
    torch.manual_seed(0)
    product = (3 * torch.randn(3, 2 * width)).to(device, dtype)
    assert_near(triton_kernels.gated_activation(product, activation), reference.gated_activation(product, activation))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "normed", "rotary"),
    [
        (9, 3, 64, 16, False, 64),
        (16, 8, 128, 64, True, 128),
        (2, 2, 80, 1, True, 80),
        (4, 1, 16, 4, False, 16),
        (4, 2, 128, 4, True, 64),
        (3, 1, 96, 4, False, 72),
    ],
)
def test_rope_and_kv_write_match_their_twin(
    triton_kernels, device, dtype, assert_near, heads, kv_heads, head_dim, page_size, normed, rotary
):
    torch.manual_seed(0)
    tokens, pages = 5, 7
    product = torch.randn(1 + normed, tokens, (heads + 2 * kv_heads) * head_dim).to(device, dtype)
    kv = torch.randn(2, pages, kv_heads, page_size, head_dim).to(device, dtype)
    angles = 7 * torch.rand(50, rotary // 2, device=device)
    positions = torch.randint(50, (tokens,)).to(device, torch.int32)
    addresses = torch.randperm(pages * page_size)[:tokens].to(device, torch.int32)
    norms = torch.randn(2, head_dim).to(device, dtype) if normed else (None, None)
    rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), positions, addresses, *kv, *norms, 1e-6)
    twin = replace(rope, keys=kv[0].clone(), values=kv[1].clone())

    assert_near(triton_kernels.rope_and_store(product, rope), reference.rope_and_store(product, twin))
    assert_near(rope.keys.flatten(0, 2), twin.keys.flatten(0, 2))
    assert torch.equal(rope.values, twin.values)


@pytest.mark.parametrize("projections", ["qkv", "qk", "q"])
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 512), (2, 48)])
def test_normed_values_and_missing_projections_match_their_twin(
    triton_kernels, device, dtype, assert_near, projections, kv_heads, head_dim
):
    torch.manual_seed(0)
    product = torch.randn(2, 5, (4 + (len(projections) - 1) * kv_heads) * head_dim).to(device, dtype)
    kv = torch.randn(2, 2, kv_heads, 4, head_dim).to(device, dtype)
    angles, places = 7 * torch.rand(5, head_dim // 2, device=device), torch.arange(5, dtype=torch.int32, device=device)
    q_norm, k_norm = torch.randn(2, head_dim).to(device, dtype)
    norms = q_norm, k_norm if "k" in projections else None, 1e-6
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    rope = Rope(cos_sin, places, places, *kv.clone(), *norms, v_norm=True, projections=projections)
    twin = replace(rope, keys=kv[0].clone(), values=kv[1].clone())

    assert_near(triton_kernels.rope_and_store(product, rope), reference.rope_and_store(product, twin))
    assert_near(rope.keys.flatten(0, 2), twin.keys.flatten(0, 2))
    assert_near(rope.values.flatten(0, 2), twin.values.flatten(0, 2))
    assert torch.equal(rope.values, kv[1]) == (projections == "q")


@pytest.mark.parametrize(("heads", "kv_heads", "parts"), [(6, 3, 1), (4, 1, 2)])
def test_gates_are_taken_from_between_the_queries(triton_kernels, device, dtype, assert_near, heads, kv_heads, parts):
    torch.manual_seed(0)
    q, gates, kv = (torch.randn(parts, 5, count, 48).to(device, dtype) for count in (heads, heads, 2 * kv_heads))
    angles, places = 7 * torch.rand(5, 6, device=device), torch.arange(5, dtype=torch.int32, device=device)
    plain_cache, gated_cache = torch.ones(2, 2, 2, kv_heads, 4, 48).to(device, dtype)
    norms = torch.randn(2, 48).to(device, dtype)
    plain = Rope(torch.cat([angles.cos(), angles.sin()], 1), places, places, *plain_cache, *norms, 1e-6)
    gated = replace(plain, keys=gated_cache[0], values=gated_cache[1], gated=True)
    product = torch.cat([torch.cat([q, gates], 3).flatten(2), kv.flatten(2)], 2)

    for kernels in reference, triton_kernels:
        queries, openings = kernels.rope_and_store(product, gated)
        assert_near(queries, kernels.rope_and_store(torch.cat([q, kv], 2).flatten(2), plain))
        assert_near(openings, gates.double().sum(0).sigmoid())
        assert_near(gated_cache.flatten(0, 3), plain_cache.flatten(0, 3))
        gated_cache.fill_(1)


@pytest.mark.parametrize("scales", [None, (0.5, 0.004)])
def test_an_fp8_cache_gets_scaled_keys_and_values_that_saturate(triton_kernels, device, dtype, assert_near, scales):
    torch.manual_seed(0)
    product, angles = torch.randn(1, 5, 8 * 32).to(device, dtype), 7 * torch.rand(5, 16, device=device)
    places = torch.arange(5, dtype=torch.int32, device=device)

    def stored(kernels, kind, kv_scales):
        kv = torch.zeros(2, 2, 2, 4, 32).to(device, kind)
        rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), places, places, *kv, kv_scales=kv_scales)
        return kernels.rope_and_store(product, rope), kv.float()

    q, kv = stored(reference, torch.float32, None)
    factors = torch.tensor(scales or (1.0, 1.0), device=device)
    for kernels in reference, triton_kernels:
        scaled, codes = stored(kernels, torch.float8_e4m3fn, scales and factors)
        assert_near(scaled, q * factors[0])
        expected = (kv / factors.view(2, 1, 1, 1, 1)).clamp(-448, 448)
        torch.testing.assert_close(codes, expected, rtol=1 / 16, atol=2**-10)
        assert (codes.max() == 448) == bool(scales)
