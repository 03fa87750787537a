"""`--torchao-config`: torchao quantizes each matmul, and multiplies by it."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.layers.parameters import memory_of
from banyan.process.extras import import_extra
from banyan.settings.config import StartupError
from banyan.weights.quant.eight_bit import require_fp8
from banyan.weights.quant.encoded import Scheme
from banyan_kernel.weights import Foreign

NAMES = "int8wo, int8dq, int4wo-GROUP, fp8wo, fp8dq-per_tensor, fp8dq-per_row, gemlite-BITS-GROUP"
INT8_ROWS = 32  # cuBLAS takes no int8 matmul of few rows
_QUIET = {"set_inductor_config": False}  # torchao would otherwise change the process's float32 precision


def _int4(ao: Any, on_gpu: bool, group: str = "128") -> Any:
    if on_gpu:
        return ao.Int4WeightOnlyConfig(int(group), int4_packing_format="tile_packed_to_4d", **_QUIET)
    return ao.IntxWeightOnlyConfig(
        weight_dtype=vars(torch)["int4"], granularity=ao.PerGroup(int(group))
    )  # a byte for each


def _fp8_dynamic(ao: Any, on_gpu: bool, scale: str = "per_row") -> Any:
    granularity = ao.PerRow() if scale == "per_row" else ao.PerTensor()
    return ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity, **_QUIET)


@functools.cache
def _prepare_gemlite() -> None:
    import_extra("gemlite", "gemlite").set_autotune(False)  # it would time kernels at new sizes, inside graph captures


def _gemlite(ao: Any, on_gpu: bool, bits: str, group: str | None = None, packing: str | None = None) -> Any:
    if not on_gpu:
        raise ValueError("gemlite's kernels need a GPU")
    _prepare_gemlite()
    config = import_extra("torchao.prototype.quantization.quant_api", "torchao").UIntxWeightOnlyConfig
    return config(group and int(group), int(bits), packing and int(packing), **_QUIET)


_GROUP = "(?P<group>32|64|128|256)"
CONFIGS: dict[str, Callable[..., Any]] = {
    "int8wo": lambda ao, on_gpu: ao.Int8WeightOnlyConfig(**_QUIET),
    "int8dq": lambda ao, on_gpu: ao.Int8DynamicActivationInt8WeightConfig(**_QUIET),
    f"int4wo(-{_GROUP})?": _int4,
    "fp8wo": lambda ao, on_gpu: ao.Float8WeightOnlyConfig(**_QUIET),
    "fp8dq(-(?P<scale>per_row|per_tensor))?": _fp8_dynamic,
    f"gemlite(-(?P<packing>8|16|32))?-(?P<bits>4|8)-({_GROUP}|None)": _gemlite,
}


def _int8_matmul(x: Tensor, weight: Any) -> Tensor:
    """torchao's own prints its input to learn whether it is being traced, and no CUDA graph can wait for that."""
    rounded = type(weight).from_hp(x, weight.act_quant_kwargs.granularity)
    sums = torch._int_mm(F.pad(rounded.qdata, (0, 0, 0, -len(x) % INT8_ROWS)), weight.qdata.T)[: len(x)]
    return (sums.float() * rounded.scale * weight.scale.flatten()).to(x.dtype)


@dataclass
class TorchaoMatmul:
    weight: Tensor  # one of torchao's tensor subclasses, and empty until it is loaded
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight)


@dataclass(frozen=True)
class TorchaoFormat:
    name: str
    piecewise: ClassVar[bool] = False
    stacks: ClassVar[bool] = False

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Foreign:
        half_scales = _parse(self.name)[1].get("bits") == "4"  # as torchao makes them for gemlite
        if half_scales and dtype != torch.float16 and device.type != "cpu":  # on a CPU no type would help
            raise StartupError(f"--torchao-config {self.name} needs --dtype float16.")
        _try_out(self, dtype, device)
        linear = _int8_matmul if self.name == "int8dq" else F.linear
        return Foreign(TorchaoMatmul(torch.empty(0, dtype=dtype, device=device), linear), shape)

    def store(self, weight: Any, pieces: dict[int, Tensor], afresh: bool) -> None:
        matmul = weight.multiply
        quantized = self.quantize(torch.cat(list(pieces.values())).to(matmul.weight.dtype))
        if not matmul.weight.numel():
            matmul.weight = quantized
            return
        for old, new in zip(memory_of(matmul.weight), memory_of(quantized), strict=True):
            old.copy_(new)

    def dense(self, weight: Any, dtype: torch.dtype) -> Tensor:
        held = weight.multiply.weight
        if "dequantize" in vars(type(held)) and not self.name.startswith("gemlite"):
            return held.dequantize().to(dtype)
        return F.linear(torch.eye(held.shape[1], dtype=dtype, device=held.device), held).T  # only its kernel reads it

    def quantize(self, weight: Tensor) -> Tensor:
        ao = import_extra("torchao.quantization", "torchao")
        configure, options = _parse(self.name)
        module = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        module.weight = torch.nn.Parameter(weight, requires_grad=False)
        ao.quantize_(module, configure(ao, weight.is_cuda, **options))
        return module.weight


class Torchao(Scheme):
    name: str

    def weight_format(self, inputs: int) -> TorchaoFormat | None:
        group = _parse(self.name)[1].get("group", 128 if self.name == "int4wo" else 1)
        return None if inputs % int(group) else TorchaoFormat(self.name)

    def check(self, device: torch.device) -> None:
        _parse(self.name)
        if self.name.startswith("fp8dq"):
            require_fp8(device)


def _parse(name: str) -> tuple[Callable[..., Any], dict[str, str]]:
    for pattern, configure in CONFIGS.items():
        if match := re.fullmatch(pattern, name):
            return configure, {key: value for key, value in match.groupdict().items() if value}
    raise StartupError(f"--torchao-config {name!r} is none of {NAMES}. A group is 32, 64, 128 or 256.")


@functools.cache
def _try_out(weight_format: TorchaoFormat, dtype: torch.dtype, device: torch.device) -> None:
    """What torchao can run depends on its version, the device and the dtype, so only a trial tells."""
    x = torch.eye(256, dtype=dtype, device=device)
    try:
        with torch.inference_mode():
            F.linear(x, weight_format.quantize(x))
    except StartupError:
        raise
    except Exception as error:  # the library asserts, and raises errors of many kinds
        raise StartupError(
            f"--torchao-config {weight_format.name} cannot run on {device} in {dtype}: {error}"
        ) from error
