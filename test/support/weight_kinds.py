"""Random weights of each kind that the kernels multiply by."""

import torch

from banyan_kernel.weights import Fp8, Int4, Nvfp4

KINDS = [
    "fp8", "fp8 static", "fp8 blocks", "fp8 square blocks", "fp8 weights only",
    "int4", "int4 by 32", "int4 by row", "int4 ordered", "nvfp4",
]  # fmt: skip


def draw_weight(kind, shape, device, dtype):
    """The same values on any device. Products with unit inputs are of about unit size, and no two scales are alike."""
    *rows, inputs = shape

    def scales(count, size):
        return (size * inputs**-0.5 * (0.5 + torch.rand(*rows, count))).bfloat16()

    if kind == "plain":
        return (torch.randn(shape) * inputs**-0.5).bfloat16().to(device, dtype)
    if kind == "nvfp4":
        codes = torch.randint(16, shape).to(device, torch.uint8)
        block_scales = (torch.rand(*rows, inputs // 16) ** 4 * 448).to(device, torch.float8_e4m3fn)  # some are 0
        return Nvfp4.pack(codes, block_scales, scales(1, 1 / 448)[..., 0].to(device, torch.float32))
    if "fp8" in kind:
        codes = (torch.randn(shape) * 4).to(device, torch.float8_e4m3fn)  # some are subnormal
        spans = -(-inputs // 128) if "blocks" in kind else 1
        fixed = torch.tensor([0.05], device=device) if "static" in kind else None
        block_rows = 128 if "square" in kind else 1
        block_scales = scales(spans, 0.25)[..., ::block_rows, :].contiguous().to(device, torch.float32)
        return Fp8(codes, block_scales, fixed, "only" not in kind, block_rows)
    groups = 1 if "row" in kind else inputs // (32 if "32" in kind or inputs % 128 else 128)
    codes, zeros = (
        torch.randint(top, size).to(device, torch.uint8) for top, size in [(16, shape), (17, (*rows, groups))]
    )
    order = torch.rand(*rows[:-1], inputs).argsort().to(device, torch.int32) if "ordered" in kind else None
    return Int4.pack(codes, scales(groups, 0.15).to(device, dtype), zeros, order)
