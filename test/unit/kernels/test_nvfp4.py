"""NVFP4's layout and widening, for every code under every scale. Products are tested with the other formats'."""

import ctypes
import shutil
import subprocess
from importlib import resources

import pytest
import torch

from banyan_kernel import linear, tuning
from banyan_kernel.cuda.unpacking_linear import choose_grid
from banyan_kernel.weights import Nvfp4

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALES = 127  # the e4m3 codes from 0 to 448
H100_SMS = 132
HOST_PROGRAM = """
#define __device__
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
#include "nvfp4.cuh"

// Each 64 inputs have 8 words and 32 bits of scales. The kernel's ldmatrix gives a lane its own word of each four.
extern "C" float widen(const unsigned* words, const unsigned* scales, int spans, unsigned* pairs, short* factors) {
  for (int span = 0; span < spans; ++span)
    for (int eighth = 0; eighth < 8; ++eighth)
      for (int lane = 0; lane < 4; ++lane) {
        *pairs++ = nvfp4_code_pair(words[span * 8 + eighth / 4 * 4 + lane], eighth);
        *factors++ = nvfp4_two_scales(scales[span], eighth / 2 % 2) >> eighth / 4 * 16;
      }
  return NVFP4_UNIT;
}
"""


def every_weight(device="cpu"):
    """256 inputs, at each of which every code meets every scale, beside random others. Also their values."""
    generator = torch.Generator().manual_seed(0)
    code_shifts = torch.randint(16, (256,), generator=generator)
    scale_shifts = torch.randint(SCALES, (16,), generator=generator)
    row = torch.arange(16 * SCALES)[:, None]
    codes = (row + code_shifts) % 16
    scales = ((row // 16 + scale_shifts) % SCALES).byte().view(torch.float8_e4m3fn)
    weight = Nvfp4.pack(codes.byte().to(device), scales.to(device), torch.ones(len(row), device=device))
    return weight, VALUES[codes] * scales.float().repeat_interleave(16, 1)


def test_packed_weight_is_its_code_times_its_scale():
    weight, exact = every_weight()
    assert torch.equal(weight.dense(torch.float32), exact)


def test_triton_widens_every_weight_exactly(triton_kernels, device):
    weight, exact = every_weight(device)
    assert torch.equal(triton_kernels.unpack_nvfp4(weight, torch.float32).cpu(), exact)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_cuda_functions_widen_every_weight_exactly_on_the_host(half, tmp_path):
    flags = [f"-DFP16={half == torch.float16:d}", f"-I{resources.files('banyan_kernel.cuda')}", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, "-o", tmp_path / "host.so", "-xc++", "-"], input=HOST_PROGRAM, text=True, check=True)
    widen = ctypes.CDLL(tmp_path / "host.so").widen
    widen.restype = ctypes.c_float

    weight, exact = every_weight()
    pairs = torch.empty(exact.numel() // 2, 2, dtype=half)
    factors = torch.empty(exact.numel() // 2, 1, dtype=half)
    words, scales, *results = (ctypes.c_void_p(x.data_ptr()) for x in (weight.words, weight.scales, pairs, factors))
    unit = widen(words, scales, exact.numel() // 64, *results)
    assert torch.equal((pairs * factors).float().view_as(exact) * unit, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [8, 64, 256])
def test_unit_vectors_read_every_weight_back_on_a_card(half, tokens):
    weight, exact = every_weight("cuda")
    columns = [linear(x, weight) for x in torch.eye(256, dtype=half, device="cuda").split(tokens)]
    assert torch.equal(torch.cat(columns).T.float().cpu(), exact)


@pytest.mark.parametrize(
    ("shape", "may_split"),
    [((34816, 5120), False), ((5120, 17408), True), ((16384, 5120), False), ((14336, 5120), True)],
    ids=["gate and up", "down", "qkvz", "qkv"],
)
def test_qwens_27b_fills_an_h100_in_one_wave(shape, may_split):
    weight = Nvfp4.empty(shape, torch.device("meta"))
    grid = choose_grid(weight, 1, may_split, tuning._tables()["sm90"].unpacking[0], H100_SMS)
    assert 0.8 * H100_SMS < grid.tiles * grid.splits <= H100_SMS
