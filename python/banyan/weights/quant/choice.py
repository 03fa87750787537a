"""Reads the flags and a checkpoint's quantization_config, and refuses what cannot be served."""

import importlib
import pkgutil
from typing import Any

import msgspec
import torch

from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.quant import methods
from banyan.weights.quant.encoded import Scheme
from banyan.weights.quant.torchao import Torchao

METHODS = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(methods.__path__))
ON_LOAD = "fp8", "bitsandbytes"  # those that need no calibration
ALIASES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "compressed_tensors": "compressed-tensors", "w8a8_fp8": "fp8"}


def choose_quantization(
    config: ModelConfig, keys: dict[str, Any], device: torch.device
) -> tuple[Scheme | None, Scheme | None]:
    """How the checkpoint is quantized, and how its weights are to be quantized as they load. One at most is set."""
    settings = keys.get("quantization_config") or keys.get("compression_config") or {}
    if not isinstance(settings, dict) or (settings and not isinstance(settings.get("quant_method"), str)):
        raise StartupError("config.json's quantization_config must be an object with a quant_method.")
    stored = str(settings.get("quant_method", "")).lower()
    flags = {
        f"--quantization {config.quantization}": ALIASES.get(config.quantization or "", config.quantization),
        "--load-format bitsandbytes": config.load_format == "bitsandbytes" and "bitsandbytes",
        "--torchao-config": config.torchao_config and "torchao",
    }
    compatibility.check(config)  # which leaves one method at most
    method, flag = next(((method, flag) for flag, method in flags.items() if method), (stored, ""))
    if stored and method != stored and (method, stored) != ("fp8", "compressed-tensors"):
        raise StartupError(f"The checkpoint is already quantized ({stored}), so {flag} cannot apply. Leave it out.")
    if stored:
        return (None if stored == "mxfp4" else _scheme(stored, settings, device)), None  # its tensors load by name
    if config.torchao_config:
        request = Torchao(name=config.torchao_config)
        request.check(device)
        return None, request
    if method and method not in ON_LOAD:
        raise StartupError(
            f"{flag} cannot be applied to an unquantized checkpoint. {' and '.join(ON_LOAD)} can, and checkpoints "
            f"may come quantized with {', '.join(METHODS)}."
        )
    return None, _scheme(method, {}, device) if method else None


def _scheme(method: str, settings: dict[str, Any], device: torch.device) -> Scheme:
    if method.replace("_", "-") not in METHODS:  # methods spell their names with either
        raise StartupError(f"config.json has a quantization_config ({method}). Supported: {', '.join(METHODS)}.")
    kind: type[Scheme] = importlib.import_module(f"{methods.__name__}.{method.replace('-', '_')}").SCHEME
    try:
        scheme = msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json's quantization_config ({method}) is not supported: {error}.") from error
    scheme.check(device)
    return scheme
