"""Every CUDA kernel compiles for Hopper without a card, and without the two faults that silently halve its speed."""

# ruff: noqa: C408

import re
import subprocess
from importlib import resources

import pytest
import torch

from banyan_kernel import tuning
from banyan_kernel.cuda import nvrtc, paged_attention, tiled_matmul

MAX_SPILLED_BYTES = 64  # a few scalars may spill, but no array of sums


def attention_macros(heads, kv_heads, head_dim, latent_dim=None, fp8=False, window=None, capped=False, trees=False):
    q = torch.empty(1, heads, head_dim, dtype=torch.bfloat16)
    keys = torch.empty(1, kv_heads, 64, head_dim)
    values = keys[..., :latent_dim]
    tiles = paged_attention.tiling(head_dim, values.shape[3], fp8, tuning._tables()["sm90"].persistent.ring_bytes)
    return paged_attention.macros(q, keys, values, tiles, window=window, capped=capped, trees=trees)


# A kernel's macros, as its launcher gives them for some real model.
KERNELS = {
    "fused_linear": dict(
        rows=1, inputs=4096, outputs=6144, normed=1, biased=0, epilogue=4, pair_distance=64, kv_heads=8, page_size=64,
        warps=8, segment=128, stages=5,
    ),
    "gated_delta_net": dict(
        fp16=0, state_format=0, key_heads=16, group=3, key_dim=128, value_dim=128, conv_kernel=4, qk_head_stride=128,
        v_head_stride=384, z_head_stride=384, ba_head_stride=3, a_offset=48, conv_lanes=32, conv_width=65536,
        ssm_lanes=32, ssm_width=32768, pending_lanes=32, pending_width=32768, hidden=0, blocks_per_sm=3,
        keeps=1, inputs_ready=0,
    ),
    "split_linear": dict(fp16=0, fp8=1, rows=64, panels=1, stages=9, gate=1, biased=0, late=0),
    "unpacking_linear": dict(
        fp16=0, nvfp4=0, bits=4, group=128, rows=16, warpgroups=4, batch=4, stages=5, gate=0, biased=1,
    ),
    "tiled_matmul": dict(
        fp16=0, format=1, grouped=0, remainders=0, tokens=128, half=128, transposed=0, stages=4, producers=128,
    ),
    "narrow_linear": dict(fp16=0, inputs=6144, warps=16),
    "route_few": dict(
        fp16=0, format=1, hidden=2048, experts=256, top_k=8, shared=1, softmax=1, normalize=1, warps=16,
    ),
    "paged_attention": attention_macros(32, 8, 128),
}  # fmt: skip


def assert_compiles_well(name, macros):
    pytest.importorskip("cuda.bindings")
    code, report = nvrtc.compile_with_report(name, macros, "sm_90a")
    assert code.startswith(b"\x7fELF") and name.encode() in code
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= MAX_SPILLED_BYTES, report
    assert "Potential Performance Loss" not in report, report  # such as products that are serialized
    return code


def test_every_kernel_is_listed():
    files = [file.name for file in resources.files("banyan_kernel.cuda").iterdir()]
    assert sorted(f"{name}.cu" for name in KERNELS) == sorted(name for name in files if name.endswith(".cu"))


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_compiles(name):
    assert_compiles_well(name, KERNELS[name])


@pytest.mark.parametrize(("entry", "fp16"), [(0, 0), (2, 1)])
def test_nvfp4_compiles_with_its_most_warpgroups(entry, fp16):
    settings = tuning._tables()["sm90"].unpacking[entry]
    macros = dict(fp16=fp16, nvfp4=1, group=64, rows=settings.rows, warpgroups=max(settings.nvfp4_warpgroups), gate=1)
    assert_compiles_well("unpacking_linear", KERNELS["unpacking_linear"] | macros)


@pytest.mark.parametrize("weight_format", tuning._tables()["sm90"].experts)
@pytest.mark.parametrize("entry", [0, -1], ids=["smallest", "largest"])
def test_experts_compile_in_each_weight_format(weight_format, entry):
    tile = tuning._tables()["sm90"].experts[weight_format][entry].tile
    weight_format = tiled_matmul.Format[weight_format.upper()]
    assert_compiles_well("tiled_matmul", tiled_matmul.macros(tile, weight_format, torch.bfloat16, grouped=True))


@pytest.mark.parametrize(
    "shape",
    [
        dict(heads=24, kv_heads=4, head_dim=256, fp8=True, window=1024, capped=True, trees=True),
        dict(heads=20, kv_heads=1, head_dim=576, latent_dim=512),
    ],
    ids=["fp8", "mla"],
)
def test_attention_compiles_for_wide_heads(shape):
    assert_compiles_well("paged_attention", attention_macros(**shape))


@pytest.mark.parametrize("tokens", [8, 96, 192, 256, 8192])
def test_block_fp8_loop_keeps_its_descriptors_in_uniform_registers(tmp_path, tokens):
    """One branch that seems to diverge moves them out, and copying them back slows every step."""
    pytest.importorskip("cuda.bindings")
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    [tiling] = [each for each in tuning._tables()["sm90"].block_fp8 if each.tokens == tokens]
    macros = tiled_matmul.macros(
        tiling.tile, tiled_matmul.Format.BLOCK_FP8, torch.bfloat16, False, tiling.keeps_remainders
    )
    code = assert_compiles_well("tiled_matmul", macros)
    (tmp_path / "kernel.cubin").write_bytes(code)
    listing = subprocess.check_output([nvdisasm, "-c", tmp_path / "kernel.cubin"], text=True)
    assert "R2UR" not in listing[listing.index("QGMMA") : listing.rindex("QGMMA")]


def test_source_that_does_not_compile_is_reported_with_its_cause():
    pytest.importorskip("cuda.bindings")
    with pytest.raises(RuntimeError, match='identifier "ROWS" is undefined'):
        nvrtc.compile_with_report("split_linear", {}, "sm_90a")
