"""NVIDIA's ModelOpt: FP8 and NVFP4, for the whole model or mixed by module."""

from collections import defaultdict
from typing import Any

import msgspec
import torch

from banyan.weights.quant.eight_bit import Fp8Format, StoredFp8, require_fp8
from banyan.weights.quant.encoded import EVERY_LINEAR, Encoded, FormatByInputs, Parts, Scheme, Target
from banyan.weights.quant.nvfp4 import Nvfp4Format, StoredNvfp4
from banyan_kernel.weights import FP8_BLOCK, NVFP4_BLOCK

MIXED = "MIXED_PRECISION"
SQUARE = FP8_BLOCK, FP8_BLOCK
NVFP4_ALGORITHMS = "NVFP4", "W4A16_NVFP4"  # they differ in their activations, which stay unquantized here
ALGORITHMS: dict[str, FormatByInputs] = {
    "FP8": lambda inputs: Fp8Format(static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda inputs: Fp8Format(),
    "FP8_PB_WO": lambda inputs: Fp8Format.of(SQUARE, inputs, static=False),
    **dict.fromkeys(NVFP4_ALGORITHMS, Nvfp4Format.of),
}


class Algorithm(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.quant_algo not in ALGORITHMS:
            raise ValueError(f"the quant_algo {self.quant_algo} does not load. {', '.join(ALGORITHMS)} do")
        if self.quant_algo in NVFP4_ALGORITHMS and self.group_size not in (None, NVFP4_BLOCK):
            raise ValueError(f"NVFP4's group_size is {self.group_size}, and only {NVFP4_BLOCK} loads")


class ModelOptScheme(Scheme):
    markers = (".weight_scale",)

    quant_algo: str | None = None  # None if only the KV cache is quantized
    group_size: int | None = None
    quantized_layers: dict[str, Algorithm] = {}
    # hf_quant_config.json has the first of these, and config.json the second.
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.quant_algo not in (None, MIXED):
            self.quantized_layers = {EVERY_LINEAR: Algorithm(self.quant_algo, self.group_size)}
        if self.quant_algo == MIXED and not self.quantized_layers:
            raise ValueError(f"{MIXED} needs quantized_layers")
        cache = self.kv_cache_quant_algo or self.kv_cache_scheme or "FP8"
        if isinstance(cache, dict):
            cache = f"{cache.get('type')}{cache.get('num_bits')}"
        if cache.lower() not in ("fp8", "float8", "none"):
            raise ValueError(f"the KV cache is quantized as {cache}, and only FP8's scales load")

    def encoded(self, parts: Parts) -> Encoded:
        if ".weight_scale_2" not in parts:
            return StoredFp8.take(parts, [SQUARE])
        parts.discard(".input_scale")
        return StoredNvfp4.take(parts, ".weight", ".weight_scale_2", divides=False)

    def targets(self) -> list[Target]:
        modules = defaultdict(list)
        for module, algorithm in self.quantized_layers.items():
            modules[algorithm.quant_algo].append(module)
        return [Target(names, ALGORITHMS[algorithm]) for algorithm, names in modules.items()]

    def check(self, device: torch.device) -> None:
        used = {algorithm.quant_algo for algorithm in self.quantized_layers.values()}
        if used and used.isdisjoint(NVFP4_ALGORITHMS):  # beside NVFP4, a card without FP8 expands those layers
            require_fp8(device)


SCHEME = ModelOptScheme
