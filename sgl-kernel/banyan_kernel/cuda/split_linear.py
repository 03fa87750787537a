"""Launches split_linear.cu. Its specification is the torch path of `linear`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.fusion import InputRows, Matmul, PartialSums
from banyan_kernel.prologue import operand_for
from banyan_kernel.sizes import cdiv
from banyan_kernel.tuning import Splitting, multiprocessors, tuning
from banyan_kernel.weights import Fp8, Rounded, Weight

PANEL = 128  # weight rows
GATES = {None: 0, "silu": 1, "gelu_tanh": 2}


def supports(rows: InputRows, weight: Weight) -> bool:
    if isinstance(weight, Fp8) and weight.suits_row_scaled_cores:
        weight = weight.codes
    if not isinstance(weight, Tensor) or not rows.is_16_bit or _settings(rows) is None:
        return False
    outputs, inputs = weight.shape
    if outputs <= PANEL:  # one block would have to take it all
        return False
    return outputs % 4 == 0 and inputs * weight.itemsize % 16 == 0 and weight.is_contiguous()


def run(matmul: Matmul) -> Tensor | PartialSums:
    weight = matmul.weight
    x = operand_for(matmul.x, weight)
    x_scales = weight_scales = None
    if isinstance(x, Rounded):  # TMA moves FP8 codes in pairs, as 16-bit elements
        assert isinstance(weight, Fp8)
        x_scales = x.scales
        weight_scales = weight.scales
        weight = weight.codes.view(x.dtype)
        x = x.codes.view(x.dtype)
    assert isinstance(weight, Tensor)
    x = x.contiguous()
    tokens = len(x)
    outputs, inputs = weight.shape
    settings = _settings(InputRows.of(x))
    assert settings is not None

    # An adapter's first kernel reads only x, so it can run beside this one if x is not rounded first.
    leaves_room = matmul.has_lora_delta and x_scales is None
    gate = matmul.foldable_gate
    panels, splits = _cut(settings, weight, matmul.may_split)
    stage_bytes = (settings.rows + panels * PANEL) * LINE * 2
    stages = (settings.ring_bytes - (settings.room_bytes if leaves_room else 0)) // stage_bytes
    launch = kernel(
        "split_linear",
        threads=128 * cdiv(settings.rows, 64) + 32,
        shared_bytes=stages * stage_bytes,
        leaves_room=leaves_room,
        fp16=x.dtype == torch.float16,
        fp8=x_scales is not None,
        rows=settings.rows,
        panels=panels,
        stages=stages,
        gate=GATES[gate],
        biased=matmul.bias is not None,
        late=leaves_room,
    )
    width = outputs // 2 if gate else outputs
    out = x.new_empty(splits, tokens, width)
    maps = box_map(x[None], settings.rows), box_map(weight[None], PANEL // 2)
    blocks = cdiv(outputs, panels * PANEL) * splits
    launch(blocks, *maps, matmul.bias, x_scales, weight_scales, out, tokens, inputs, width, splits)
    return out[0] if gate else PartialSums(out, leaves_room)


def _cut(settings: Splitting, weight: Tensor, may_split: bool) -> tuple[int, int]:
    """Panels and splits for a block on each multiprocessor. Wide blocks read x less often."""
    outputs, inputs = weight.shape
    sms = multiprocessors(weight.device)
    panels = settings.panels if outputs > sms * PANEL else 1
    if not may_split:
        return panels, 1
    tiles = cdiv(outputs, panels * PANEL)
    return panels, max(1, min(sms // tiles, inputs // settings.least_inputs))


def _settings(rows: InputRows) -> Splitting | None:
    return next((settings for settings in tuning(rows.device).splitting if rows.count <= settings.rows), None)
