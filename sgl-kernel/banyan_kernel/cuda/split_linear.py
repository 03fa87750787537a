"""Launches split_linear.cu. Its specification is the unfused path of `ops.linear`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.fusion import Epilogue, Gate
from banyan_kernel.tuning import Splitting, multiprocessors, tuning

PANEL = 128  # weight rows
GATES = {"silu": 1, "gelu_tanh": 2}


def supports(x: Tensor, weight: Tensor) -> bool:
    return (
        _settings(x) is not None
        and weight.dtype in (torch.bfloat16, torch.float16)
        and weight.shape[0] % 4 == 0
        and weight.shape[1] % 8 == 0
        and x.is_contiguous()
        and weight.is_contiguous()
    )


def run(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Partial products [parts, tokens, width]. A Gate is applied; with it, or with no epilogue, there is one part."""
    settings, tokens, (outputs, inputs) = _settings(x), len(x), weight.shape
    assert settings is not None
    gate = GATES[epilogue.activation] if isinstance(epilogue, Gate) else 0
    panels, splits = _cut(settings, weight, can_split=epilogue is not None and not gate)
    stage_bytes = (settings.rows + panels * PANEL) * LINE * 2
    stages = settings.ring_bytes // stage_bytes
    launch = kernel(
        "split_linear", 128 * -(-settings.rows // 64) + 32, stages * stage_bytes, fp16=x.dtype == torch.float16,
        rows=settings.rows, panels=panels, stages=stages, gate=gate, biased=bias is not None,
    )  # fmt: skip
    out = x.new_empty(splits, tokens, outputs // 2 if gate else outputs)
    maps = box_map(x[None], settings.rows), box_map(weight[None], PANEL // 2)
    launch(-(-outputs // (panels * PANEL)) * splits, *maps, bias, out, tokens, inputs, out.shape[2], splits)
    return out


def _cut(settings: Splitting, weight: Tensor, can_split: bool) -> tuple[int, int]:
    """Panels and splits for a block on each multiprocessor. Wide blocks read x less often."""
    (outputs, inputs), sms = weight.shape, multiprocessors(weight.device)
    panels = settings.panels if outputs > sms * PANEL else 1
    tiles = -(-outputs // (panels * PANEL))
    splits = min(sms // tiles, inputs // settings.least_inputs) if can_split else 1
    return panels, max(1, splits)


def _settings(x: Tensor) -> Splitting | None:
    return next((settings for settings in tuning(x.device).splitting if len(x) <= settings.rows), None)
