"""Launches split_linear.cu. Its specification is the torch path of `linear`."""

import torch
from torch import Tensor

from banyan_kernel.cuda.nvrtc import LINE, box_map, kernel
from banyan_kernel.fusion import Activation
from banyan_kernel.tuning import Splitting, multiprocessors, tuning
from banyan_kernel.weights import Fp8, Rounded, Weight

PANEL = 128  # weight rows
GATES = {None: 0, "silu": 1, "gelu_tanh": 2}


def supports(x: Tensor | Rounded, weight: Weight) -> bool:
    if isinstance(x, Rounded) and isinstance(weight, Fp8) and weight.scales.shape[1] == 1:
        source, codes = x.codes, weight.codes
    elif isinstance(x, Tensor) and isinstance(weight, Tensor):
        source, codes = x, weight
    else:
        return False
    return (
        _settings(source) is not None
        and x.dtype in (torch.bfloat16, torch.float16)
        and codes.shape[0] % 4 == 0
        and codes.shape[1] * codes.itemsize % 16 == 0
        and source.is_contiguous()
        and codes.is_contiguous()
    )


def run(
    x: Tensor | Rounded,
    weight: Weight,
    bias: Tensor | None,
    gate: Activation | None,
    may_split: bool,
    shares: bool = False,
) -> Tensor:
    """Partial products [parts, tokens, width]. There is one unless `may_split`, which a gate rules out.

    With `shares`, the next kernel runs beside it, and need not wait to read x.
    """
    scales: tuple[Tensor | None, ...] = None, None
    fp8 = isinstance(x, Rounded)
    if isinstance(x, Rounded) and isinstance(weight, Fp8):  # the copy engine moves codes in pairs
        scales = x.scales, weight.scales
        x, weight = x.codes.view(x.dtype), weight.codes.view(x.dtype)
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    settings, tokens, (outputs, inputs) = _settings(x), len(x), weight.shape
    assert settings is not None
    panels, splits = _cut(settings, weight, may_split)
    stage_bytes = (settings.rows + panels * PANEL) * LINE * 2
    stages = (settings.ring_bytes - shares * settings.room_bytes) // stage_bytes
    launch = kernel(
        "split_linear", 128 * -(-settings.rows // 64) + 32, stages * stage_bytes, shares, fp16=x.dtype == torch.float16,
        fp8=fp8, rows=settings.rows, panels=panels, stages=stages, gate=GATES[gate], biased=bias is not None,
        late=shares,
    )  # fmt: skip
    out = x.new_empty(splits, tokens, outputs // 2 if gate else outputs)
    maps = box_map(x[None], settings.rows), box_map(weight[None], PANEL // 2)
    launch(-(-outputs // (panels * PANEL)) * splits, *maps, bias, *scales, out, tokens, inputs, out.shape[2], splits)
    return out


def _cut(settings: Splitting, weight: Tensor, may_split: bool) -> tuple[int, int]:
    """Panels and splits for a block on each multiprocessor. Wide blocks read x less often."""
    (outputs, inputs), sms = weight.shape, multiprocessors(weight.device)
    panels = settings.panels if outputs > sms * PANEL else 1
    tiles = -(-outputs // (panels * PANEL))
    splits = min(sms // tiles, inputs // settings.least_inputs) if may_split else 1
    return panels, max(1, splits)


def _settings(x: Tensor) -> Splitting | None:
    return next((settings for settings in tuning(x.device).splitting if len(x) <= settings.rows), None)
