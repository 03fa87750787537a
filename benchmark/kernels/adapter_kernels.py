#!/usr/bin/env python3
"""Times what adapters add to the four products of a layer, in a CUDA graph, and tries other tiles for their kernels.

python benchmark/kernels/adapter_kernels.py llama-8b
python benchmark/kernels/adapter_kernels.py llama-8b --tokens 64 --shrink --expand
python benchmark/kernels/adapter_kernels.py llama-8b --tokens 2048 --expand 64,256,1,8 128,64,1,4

Up to 192 tokens, `shrink` runs beside the product in tiles of its own, which --shrink does not vary.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from banyan.layers.lora import AdapterBanks
from banyan.layers.mixers.mlp import Mlp, MlpSpec
from banyan.layers.parameters import Parameters
from banyan_kernel import Normed, Residual
from banyan_kernel.adapters import BAND
from banyan_kernel.triton.adapters import TILES

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import SHAPES  # noqa: E402

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
LAYERS, DECODES, PROMPT = 8, 64, 576  # enough layers that no adapter stays in the L2 cache
# What is tried by default, as the fields of Shrinking and of Expanding: for the first entry of TILES, and the others.
SHRINKS = (
    ["64,1,256,1024,16,4,4", "64,4,128,512,16,4,4", "32,1,256,512,16,4,3"],
    ["64,4,128,256,16,4,3,1", "64,4,256,2048,2,4,2"],
)
EXPANDS = ["64,64,8,4", "32,128,8,4", "64,256,8,8"], ["64,256,1,8", "32,256,1,4", "64,64,1,4"]


class Layers:
    """Their products, with the norms and the activation between them, but no attention."""

    def __init__(self, shape: str, places: int, rank: int) -> None:
        config, parameters = SHAPES[shape], Parameters(torch.bfloat16, DEVICE, 1)
        hidden, spec = config["hidden_size"], MlpSpec(config["intermediate_size"], "silu", False)
        q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
        self.blocks, self.gain, self.q = [], parameters.weight("norm", hidden), q
        for name in (f"model.layers.{i}" for i in range(LAYERS)):
            qkv = parameters.linear({f"{name}.self_attn.{x}_proj": n for x, n in zip("qkv", (q, kv, kv))}, hidden)
            output = parameters.linear({f"{name}.self_attn.o_proj": hidden}, q)
            self.blocks.append((qkv, output, Mlp(spec, hidden, f"{name}.mlp", parameters)))
        self.banks = AdapterBanks(parameters.linears, (), places, rank, self.gain)
        for tensor in *parameters.targets.values(), self.banks.memory:
            tensor.normal_(0, 0.02)

    def microseconds(self, tokens: int, adapted: bool) -> float:
        """For one layer. Decode rows take the adapters in turn, and so do the prompts that follow them."""
        (places, bands, _), token = self.banks.memory.shape, torch.arange(tokens)
        place = torch.where(token < DECODES, token, (token - DECODES) // PROMPT) % places
        choices = {tokens: torch.stack([place, torch.full_like(place, bands)], 1).int().to(DEVICE)}
        x, attended = (self.gain.new_empty(tokens, width).normal_() for width in (len(self.gain), self.q))

        def run() -> None:
            stream = Residual(x.clone())
            with self.banks.attached(choices) if adapted else nullcontext():
                for qkv, output, mlp in self.blocks:
                    qkv(Normed(stream, self.gain, 1e-5))
                    output(attended, stream)
                    mlp.output(Normed(stream, self.gain, 1e-5), stream)

        return 1e6 * seconds(run) / LAYERS


def seconds(run: Callable[[], None]) -> float:
    run()
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    count, wait = 0, torch.get_device_module(DEVICE).synchronize
    run(), wait()
    began = time.perf_counter()
    while time.perf_counter() - began < 0.2:
        run(), run(), run(), run(), wait()
        count += 4
    return (time.perf_counter() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 256, 640, 2048])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=BAND)
    for kernel in "shrink", "expand":
        parser.add_argument(f"--{kernel}", nargs="*", help="tiles to try, or with none a few likely ones")
    args = parser.parse_args()

    layers = Layers(args.shape, args.adapters, args.rank)
    for tokens in args.tokens:
        entry = min((most for most in TILES if tokens <= most), default=max(TILES))
        base, best = layers.microseconds(tokens, False), layers.microseconds(tokens, True)
        print(f"{tokens} tokens: {base:.1f} µs a layer, and adapters add {best - base:.1f}", flush=True)
        for side, (given, usual) in enumerate(((args.shrink, SHRINKS), (args.expand, EXPANDS))):
            for text in () if given is None else given or usual[entry > min(TILES)]:
                kept, tiles = TILES[entry], list(TILES[entry])
                tiles[side] = tiles[side]._make(map(int, text.split(",")))
                TILES[entry] = tuple(tiles)
                cost = layers.microseconds(tokens, True)
                print(f"  {cost - base:.1f} with {tiles[side]}", flush=True)
                best, TILES[entry] = (cost, TILES[entry]) if cost < best else (best, kept)
        if (args.shrink, args.expand) != (None, None):
            print(f"  The best adds {best - base:.1f}. {entry}: {TILES[entry]}")


if __name__ == "__main__":
    main()
