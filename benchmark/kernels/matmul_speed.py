#!/usr/bin/env python3
"""Times a layer's quantized matmuls, or its mixture of experts, in a CUDA graph, against the card's limits.

python benchmark/kernels/matmul_speed.py qwen-27b --tokens 1,12,96,512,8192
python benchmark/kernels/matmul_speed.py qwen-35b gpt-oss glm-flash gemma-26b
python benchmark/kernels/matmul_speed.py qwen-27b qwen-35b --nvfp4

Successive layers read different weights, so that L2 holds none of them. The norms around the matmuls are included.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from banyan_kernel import Gate, Normed, Residual, gated_linear, linear, mix_experts, norm
from banyan_kernel.experts import MX_BLOCK, Clamp, Experts, Router, Routing, Stack
from banyan_kernel.weights import FP8_BLOCK, NVFP4_BLOCK, Fp8, Nvfp4

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import SHAPES  # noqa: E402

WEIGHT_BYTES = {"fp8": 1, "mxfp4": 17 / 32, "nvfp4": 9 / 16, None: 2}
DEVICE = torch.device("cuda", 0)
LONG_STEP = 1024  # tokens, from which two layers are enough to time


def microseconds(launch: Callable[[], object], replays: int = 5) -> float:
    """The median time of what `launch` puts in a CUDA graph."""
    launch()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        launch()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(end) for start, end in zip(events, events[1:]))


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def block_fp8(*shape: int) -> Fp8:
    *experts, outputs, inputs = shape
    codes = normal(*shape, scale=100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.full((*experts, outputs // FP8_BLOCK, inputs // FP8_BLOCK), 0.01 * inputs**-0.5, device=DEVICE)
    return Fp8(codes, scales, block_rows=FP8_BLOCK)


def nvfp4(*shape: int) -> Nvfp4:
    *rows, inputs = shape
    codes = torch.randint(16, shape, dtype=torch.uint8, device=DEVICE)
    scales = torch.ones(*rows, inputs // NVFP4_BLOCK, device=DEVICE).to(torch.float8_e4m3fn)
    return Nvfp4.pack(codes, scales, torch.full(rows, 0.3 * inputs**-0.5, device=DEVICE))


def first_of(config: dict[str, Any], *keys: str) -> int:
    return int(next((config[key] for key in keys if key in config), 0))


class DenseLayer:
    """The four large matmuls of a Gated DeltaNet layer and its MLP."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.hidden = hidden = config["hidden_size"]
        self.values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        self.method = config["quantization_config"]["quant_method"]
        draw = nvfp4 if self.method == "nvfp4" else block_fp8
        self.weights = [
            draw(2 * keys + 2 * self.values, hidden),
            draw(hidden, self.values),
            draw(2 * config["intermediate_size"], hidden),
            draw(hidden, config["intermediate_size"]),
        ]

    def work(self, tokens: int) -> tuple[float, float]:
        """The bytes of weights that a layer reads, and its floating-point operations."""
        count = sum(math.prod(weight.shape) for weight in self.weights)
        return count * WEIGHT_BYTES[self.method], 2 * tokens * count

    def prepare(self, tokens: int, layers: int) -> Callable[[], None]:
        total, mixed, gain = normal(tokens, self.hidden), normal(tokens, self.values), normal(self.hidden)
        in_proj, out_proj, gate_up, down = self.weights

        def launch() -> None:
            stream = Residual(total)
            x = Normed(stream, gain, 1e-6)
            for _ in range(layers):
                linear(x, in_proj)
                linear(mixed, out_proj, None, stream)
                linear(gated_linear(x, gate_up, None, Gate("silu", may_round=True), None), down, None, stream)

        return launch


class ExpertLayer:
    """Routing, the experts, and the norm that adds them up. Each layer has a router of its own."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.hidden = hidden = config["hidden_size"]
        self.width = width = first_of(config, "moe_intermediate_size", "intermediate_size")
        self.count = first_of(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.top_k = first_of(config, "num_experts_per_tok", "top_k_experts")
        self.shared = bool(first_of(config, "shared_expert_intermediate_size", "n_shared_experts"))
        self.method = config.get("quantization_config", {}).get("quant_method")
        activation = Clamp(config["swiglu_limit"], 1.702) if "swiglu_limit" in config else "silu"
        self.experts = Experts(self._stack(2 * width, hidden), self._stack(hidden, width), activation)

    def _stack(self, outputs: int, inputs: int) -> Stack:
        if self.method == "mxfp4":
            blocks = self.count, outputs, inputs // MX_BLOCK
            codes = torch.randint(256, (*blocks, MX_BLOCK // 2), dtype=torch.uint8, device=DEVICE)
            exponents = torch.randint(118, 120, blocks, dtype=torch.uint8, device=DEVICE)
            return Stack(codes, normal(self.count, outputs, scale=0.02), exponents)

        def draw(*shape: int) -> Tensor | Fp8 | Nvfp4:
            if self.method == "nvfp4":
                return nvfp4(*shape)
            return block_fp8(*shape) if self.method == "fp8" else normal(*shape, scale=inputs**-0.5)

        return Stack(draw(self.count, outputs, inputs), shared=draw(outputs, inputs) if self.shared else None)

    def work(self, tokens: int) -> tuple[float, float]:
        """As DenseLayer's, if routing is uniform."""
        expert = 3 * self.hidden * self.width
        chosen = self.count * (1 - (1 - self.top_k / self.count) ** tokens) + self.shared
        return chosen * expert * WEIGHT_BYTES[self.method], 2 * tokens * (self.top_k + self.shared) * expert

    def router(self) -> Router:
        weight = normal(self.count, self.hidden, scale=self.hidden**-0.5)
        return Router(Routing(self.top_k), weight, picks_shared=self.shared)

    def prepare(self, tokens: int, layers: int) -> Callable[[], None]:
        total, gain = normal(tokens, self.hidden, scale=10), normal(self.hidden)
        attended = normal(1, tokens, self.hidden)
        routers = [self.router() for _ in range(layers)]

        def launch() -> None:
            for router in routers:
                x = Normed(Residual(total, attended), gain, 1e-6)
                x.stream.defer(mix_experts(x, router, self.experts).parts)
                norm(x)

        return launch


def report(name: str, layer: DenseLayer | ExpertLayer, tokens: int) -> None:
    layers = 2 if tokens >= LONG_STEP else 12
    time = microseconds(layer.prepare(tokens, layers)) / layers
    weight_bytes, operations = layer.work(tokens)
    rates = f"{weight_bytes / time / 1e6:5.2f} TB/s {operations / time / 1e6:6.0f} TFLOP/s"
    print(f"{name} {tokens:5} tokens {time:8.1f} us {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=["qwen-27b", "qwen-35b", "gpt-oss", "glm-flash", "gemma-26b"])
    parser.add_argument("--tokens", default="1,12,96,256,1024,8192")
    parser.add_argument("--nvfp4", action="store_true", help="in place of each shape's own format")
    arguments = parser.parse_args()
    for name in arguments.shapes:
        config = SHAPES[name]
        if arguments.nvfp4:
            config = config | {"quantization_config": {"quant_method": "nvfp4"}}
        has_experts = any("experts" in key for key in config)
        layer = ExpertLayer(config) if has_experts else DenseLayer(config)
        for tokens in map(int, arguments.tokens.split(",")):
            report(name, layer, tokens)


if __name__ == "__main__":
    main()
