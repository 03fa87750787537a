"""Which backend takes a matmul on each kind of device. The choice needs no card, only its compute capability."""

import pytest
import torch

from banyan.layers.matmul_log import log_matmul_backends
from banyan.layers.parameters import Parameters
from banyan_kernel import moe, tuning
from banyan_kernel.cuda import nvrtc
from banyan_kernel.experts import Experts, Router, Routing, Stack
from banyan_kernel.fusion import InputRows
from banyan_kernel.matmul import name_backends
from banyan_kernel.weights import Nvfp4
from weight_kinds import draw_weight

HOPPER, ADA = (9, 0), (8, 9)


@pytest.fixture
def steps_on(monkeypatch):
    def steps(capability, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(nvrtc, "obstacle", lambda: None)
        tuning.tuning.cache_clear()
        device = torch.device("cuda", 0) if capability else torch.device("cpu")
        return [InputRows(count, dtype, device) for count in range(1, 1025)]

    yield steps
    tuning.tuning.cache_clear()


@pytest.fixture
def choices(steps_on):
    def named(capability, kind, shape=(256, 512), dtype=torch.bfloat16):
        return name_backends(steps_on(capability, dtype), draw_weight(kind, shape, "cpu", dtype))

    return named


@pytest.mark.parametrize(
    ("capability", "kind", "expected"),
    [
        (HOPPER, "plain", "fused_linear up to 8 rows, then split_linear up to 192 rows, then cuBLAS"),
        (HOPPER, "fp8", "split_linear up to 192 rows, then cuBLAS"),
        (HOPPER, "fp8 weights only", "unpacking_linear up to 512 rows, then Triton"),
        (HOPPER, "fp8 square blocks", "tiled_matmul"),
        (HOPPER, "fp8 blocks", "unpacking_linear up to 512 rows, then Triton"),
        (HOPPER, "int4", "unpacking_linear up to 512 rows, then cuBLAS"),
        (HOPPER, "nvfp4", "unpacking_linear up to 512 rows, then cuBLAS"),
        (ADA, "nvfp4", "Triton up to 192 rows, then cuBLAS"),
        (ADA, "plain", "cuBLAS"),
        (ADA, "fp8", "Triton up to 192 rows, then cuBLAS"),
        (ADA, "fp8 square blocks", "Triton"),
        (None, "int4", "torch"),
    ],
)
def test_backends_follow_the_format_and_the_rows(choices, capability, kind, expected):
    assert choices(capability, kind) == expected


def test_weight_that_a_kernel_cannot_take_goes_to_the_next(choices):
    assert choices(HOPPER, "plain", dtype=torch.float16) == "split_linear up to 192 rows, then cuBLAS"
    assert choices(HOPPER, "plain", shape=(250, 512)) == "cuBLAS"


def test_nvfp4_head_is_too_large_to_expand_for_cublas(steps_on):
    head = Nvfp4.empty((248320, 5120), torch.device("meta"))
    assert name_backends(steps_on(HOPPER), head) == "unpacking_linear up to 512 rows, then Triton"


def test_narrow_weight_has_a_kernel_of_its_own(choices):
    assert choices(HOPPER, "plain", shape=(96, 5120)) == "narrow_linear up to 96 rows, then cuBLAS"


@pytest.mark.parametrize(
    ("kind", "after_few"),
    [("plain", "tiled_matmul up to 320 rows, then Triton"), ("fp8 square blocks", "tiled_matmul")],
)
def test_experts_backends_follow_the_format_and_the_load(steps_on, kind, after_few):
    router = Router(Routing(2), torch.empty(16, 256))
    stacks = [Stack(draw_weight(kind, (16, outputs, 256), "cpu", torch.bfloat16)) for outputs in (512, 256)]
    named = moe.name_backends(steps_on(HOPPER), router, Experts(*stacks, "silu"))
    assert named == f"route_few and tiled_matmul up to 8 rows, then {after_few}"
    assert moe.name_backends(steps_on(ADA), router, Experts(*stacks, "silu")) == "Triton"


def test_log_names_each_format_once(caplog):
    parameters = Parameters(torch.float32, torch.device("cpu"), 16)
    for name in "abc":
        parameters.linear({name: 32}, 64)
    parameters.linears[0].weight = draw_weight("int4", (32, 64), "cpu", torch.float32)
    with caplog.at_level("INFO"):
        log_matmul_backends(parameters)
    assert caplog.messages == ["Matmuls by 4-bit weights run on torch.", "Matmuls by float32 weights run on torch."]
