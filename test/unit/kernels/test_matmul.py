import pytest
import torch

from banyan_kernel import Normed, Residual, reference
from banyan_kernel.fusion import Gated
from banyan_kernel.weights import Fp8, Int4
from weight_kinds import KINDS, draw_weight


def test_a_packed_weight_is_its_code_less_its_zero_times_its_scale():
    torch.manual_seed(0)
    codes, zeros = torch.randint(16, (3, 64), dtype=torch.uint8), torch.randint(17, (3, 2), dtype=torch.uint8)
    scales, order = torch.rand(3, 2), torch.randperm(64)
    dense = Int4.pack(codes, scales, zeros, order.int()).dense(torch.float32)
    expected = (codes.float() - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert torch.equal(dense[:, order], expected)


def test_a_row_is_rounded_better_than_by_the_scale_that_just_fits():
    torch.manual_seed(0)
    weight = torch.randn(50, 96) * torch.logspace(-6, 3, 50)[:, None]
    fitting = weight.abs().amax(1, keepdim=True) / 448
    plain = ((weight / fitting).to(torch.float8_e4m3fn).float() * fitting - weight).norm(dim=1)
    ratios = (Fp8.of(weight).dense(torch.float32) - weight).norm(dim=1) / plain
    assert ratios.max() < 1.0001 and ratios.mean() < 0.95
    assert not Fp8.of(torch.zeros(2, 8)).dense(torch.float32).any()


@pytest.mark.parametrize("prologue", ["none", "norm", "layer norm", "gate"])
@pytest.mark.parametrize(("span", "fixed"), [(320, None), (128, None), (320, 0.004)])
def test_rounding_matches_its_twin(triton_kernels, device, dtype, prologue, span, fixed):
    def rounded(kernels):
        torch.manual_seed(0)
        x, more, gain = (torch.randn(shape).to(device, dtype) for shape in [(5, 320), (2, 5, 320), (2, 320)])
        x[0], more[:, 0] = 0, 0
        x[1, :128] *= 50
        source = {
            "none": x,
            "norm": Normed(Residual(x, more), gain[0], 1e-5),
            "layer norm": Normed(Residual(x), gain[0], 1e-5, gain[1]),
            "gate": Gated(torch.cat([x, more[0]], 1), "silu"),
        }[prologue]
        return kernels.round_input(source, span, fixed and torch.tensor([fixed], device=device)), x

    (ours, total), (twin, twin_total) = rounded(triton_kernels), rounded(reference)
    assert torch.equal(total, twin_total)
    torch.testing.assert_close(ours.scales, twin.scales, rtol=1e-2, atol=0)
    # A value that lies between two codes may go to either.
    codes, twin_codes = ours.codes.float(), twin.codes.float()
    torch.testing.assert_close(codes, twin_codes, rtol=1 / 7, atol=2**-9)
    assert (codes == twin_codes).float().mean() > 0.9


@pytest.mark.parametrize("width", [320, 2200])
def test_remainders_restore_what_rounding_lost(triton_kernels, device, width):
    torch.manual_seed(0)
    x = (torch.randn(3, width) * torch.logspace(-2, 2, width)).to(device)
    for kernels in triton_kernels, reference:
        plain, kept = (kernels.round_input(x, 128, None, keeps_remainders) for keeps_remainders in (False, True))
        assert torch.equal(plain.codes.float(), kept.codes.float())
        assert ((kept.dense() - x) / x).abs().mean() < 2**-9 < ((plain.dense() - x) / x).abs().mean() / 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(3, 1056, 72), (40, 256, 136), (70, 160, 40), pytest.param(300, 2048, 1024, marks=pytest.mark.gpu)],
)
def test_matmul_matches_its_twin(triton_kernels, device, dtype, assert_near, kind, tokens, inputs, outputs):
    torch.manual_seed(0)
    weight = draw_weight(kind, (outputs, inputs), device, dtype)
    x, bias = torch.randn(tokens, inputs).to(device, dtype), torch.randn(outputs).to(device, dtype)
    if isinstance(weight, Fp8) and weight.rounds_inputs:
        x = reference.round_input(x, weight.span, weight.input_scale)
    assert_near(triton_kernels.multiply(x, weight, bias, True).sum(0), reference.multiply(x, weight, bias)[0])


@pytest.mark.parametrize(("tokens", "inputs"), [(3, 464), (70, 176)])
def test_nvfp4_takes_a_ranks_share_of_any_whole_blocks(triton_kernels, device, dtype, assert_near, tokens, inputs):
    test_matmul_matches_its_twin(triton_kernels, device, dtype, assert_near, "nvfp4", tokens, inputs, 40)
    weight = draw_weight("nvfp4", (40, inputs), device, dtype)
    assert_near(triton_kernels.unpack_nvfp4(weight, dtype), reference.unpack_nvfp4(weight, dtype))


@pytest.mark.parametrize("width", [128, 352, 1056])
def test_interleaving_matches_its_twin(triton_kernels, device, dtype, width):
    x = torch.randn(3, width).to(device, dtype)
    assert torch.equal(triton_kernels.interleave(x), reference.interleave(x))


def test_interleaving_pairs_the_inputs_whose_codes_are_half_a_word_apart():
    [order] = reference.interleave(torch.arange(128)[None]).tolist()
    assert order[:12] == [
        0,
        4,
        32,
        36,
        64,
        68,
        96,
        100,
        1,
        5,
        33,
        37,
    ]


def test_square_blocks_scale_all_their_rows():
    weight = Fp8(torch.ones(130, 140).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2], [3, 4]]), block_rows=128)
    corners = weight.dense(torch.float32)[[0, 127, 128, 129]][:, [127, 128]]
    assert corners.tolist() == [[1, 2], [1, 2], [3, 4], [3, 4]]


def test_rounding_a_wide_row_in_stretches_matches_its_twin(triton_kernels, device, dtype):
    torch.manual_seed(0)
    x = (torch.randn(3, 2200) * torch.logspace(-2, 2, 2200)).to(device, dtype)
    ours = triton_kernels.round_input(x, 128, None)
    twin = reference.round_input(x.cpu(), 128, None)  # on a GPU, torch divides by a number inexactly, which moves ties
    assert torch.equal(ours.scales.cpu(), twin.scales)
    assert torch.equal(ours.codes.float().cpu(), twin.codes.float())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "int4" in kind])
def test_unpacking_for_cublas_matches_its_twin(triton_kernels, device, dtype, assert_near, kind):
    torch.manual_seed(0)
    weight = draw_weight(kind, (40, 416), device, dtype)
    assert_near(triton_kernels.unpack_int4(weight), reference.unpack_int4(weight))
