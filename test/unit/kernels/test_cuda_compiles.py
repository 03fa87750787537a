"""Every CUDA kernel compiles for Hopper without a card, and without the two faults that silently halve its speed."""

# ruff: noqa: C408

import re
from importlib import resources

import pytest

from banyan_kernel.cuda import nvrtc

MAX_SPILLED_BYTES = 64  # a few scalars may spill, but no array of sums

# A kernel's macros, as its launcher gives them for some real model.
KERNELS = {
    "fused_linear": dict(
        rows=1, inputs=4096, outputs=6144, normed=1, biased=0, epilogue=4, pair_distance=64, kv_heads=8, page_size=64,
        warps=8, segment=128, stages=5,
    ),
    "split_linear": dict(fp16=0, fp8=1, rows=64, panels=1, stages=9, gate=1, biased=0, late=0),
    "unpacking_linear": dict(fp16=0, bits=4, group=128, rows=16, warpgroups=4, batch=4, stages=5, gate=0, biased=1),
    "paged_attention": dict(fp16=0, kv_heads=8, group=4, head_dim=128, page_size=64, window=0, buffers=6, trees=0),
}  # fmt: skip


def assert_compiles_well(name, macros):
    pytest.importorskip("cuda.bindings")
    code, report = nvrtc.compile_with_report(name, macros, "sm_90a")
    assert code.startswith(b"\x7fELF") and name.encode() in code
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= MAX_SPILLED_BYTES, report
    assert "Potential Performance Loss" not in report, report  # such as products that are serialized


def test_every_kernel_is_listed():
    files = [file.name for file in resources.files("banyan_kernel.cuda").iterdir()]
    assert sorted(f"{name}.cu" for name in KERNELS) == sorted(name for name in files if name.endswith(".cu"))


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_compiles(name):
    assert_compiles_well(name, KERNELS[name])


def test_source_that_does_not_compile_is_reported_with_its_cause():
    pytest.importorskip("cuda.bindings")
    with pytest.raises(RuntimeError, match='identifier "ROWS" is undefined'):
        nvrtc.compile_with_report("split_linear", {}, "sm_90a")
