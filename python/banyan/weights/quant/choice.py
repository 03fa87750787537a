"""Reads the flags and a checkpoint's quantization_config, and refuses what cannot be served."""

import importlib
import pkgutil
from typing import Any, NamedTuple

import msgspec
import torch

from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.quant import methods
from banyan.weights.quant.encoded import Scheme
from banyan.weights.quant.torchao import Torchao

METHODS = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(methods.__path__))
ON_LOAD = "fp8", "bitsandbytes"  # those that need no calibration
MAY_HOLD_FP8 = "compressed-tensors", "modelopt"  # so --quantization fp8 is no mistake for their checkpoints
ALIASES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "w8a8_fp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "petit_nvfp4": "modelopt",
}


class Quantization(NamedTuple):
    """One at most is set."""

    stored: Scheme | None = None  # how the checkpoint is quantized
    on_load: Scheme | None = None  # how its weights are to be quantized as they load


def choose_quantization(config: ModelConfig, keys: dict[str, Any], device: torch.device) -> Quantization:
    settings = keys.get("quantization_config") or keys.get("compression_config") or {}
    if not isinstance(settings, dict) or (settings and not isinstance(settings.get("quant_method"), str)):
        raise StartupError("config.json's quantization_config must be an object with a quant_method.")
    compatibility.check(config)  # which leaves the flags one method at most
    requested, flag = _requested(config)

    if settings:
        stored = settings["quant_method"].lower()
        stored = ALIASES.get(stored, stored)
        agrees = requested in (None, stored) or (requested == "fp8" and stored in MAY_HOLD_FP8)
        if not agrees:
            raise StartupError(f"The checkpoint is already quantized ({stored}), so {flag} cannot apply. Leave it out.")
        if stored == "mxfp4":  # its tensors load by name
            return Quantization()
        return Quantization(stored=_scheme(stored, settings, device))

    if requested is None:
        return Quantization()
    if config.torchao_config:
        torchao = Torchao(name=config.torchao_config)
        torchao.check(device)
        return Quantization(on_load=torchao)
    if requested not in ON_LOAD:
        raise StartupError(
            f"{flag} cannot be applied to an unquantized checkpoint. {' and '.join(ON_LOAD)} can, and checkpoints "
            f"may come quantized with {', '.join(METHODS)}."
        )
    return Quantization(on_load=_scheme(requested, {}, device))


def _requested(config: ModelConfig) -> tuple[str | None, str]:
    """The method that the flags ask for, and the flag that does."""
    if config.quantization:
        return ALIASES.get(config.quantization, config.quantization), f"--quantization {config.quantization}"
    if config.load_format == "bitsandbytes":
        return "bitsandbytes", "--load-format bitsandbytes"
    if config.torchao_config:
        return "torchao", "--torchao-config"
    return None, ""


def _scheme(method: str, settings: dict[str, Any], device: torch.device) -> Scheme:
    if method not in METHODS:
        raise StartupError(f"config.json has a quantization_config ({method}). Supported: {', '.join(METHODS)}.")
    kind: type[Scheme] = importlib.import_module(f"{methods.__name__}.{method.replace('-', '_')}").SCHEME
    try:
        scheme = msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"The checkpoint's quantization_config ({method}) is not supported: {error}.") from error
    scheme.check(device)
    return scheme
