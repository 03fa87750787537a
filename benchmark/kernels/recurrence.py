#!/usr/bin/env python3
"""Times one Gated DeltaNet layer on a GPU, inside a CUDA graph and without its matrix products."""

import argparse
import itertools
import math
from collections.abc import Callable

import torch
from triton.testing import do_bench

from banyan_kernel import gated_delta_rule, plan_state_rows
from banyan_kernel.gated_delta_net import MAX_PENDING, DeltaNetInputs, DeltaNetState, DeltaNetWeights, pending_width
from banyan_kernel.states import PagedState

KEY_HEADS = 16
DIM = 128
CONV_KERNEL = 4
LANES = 32
STRETCH_BYTES = 128 << 10
LAYERS = 8  # each with states of its own, so that none is found in the cache
MAX_ROWS = 256
STEPS = {
    "1 decode": [1],
    "12 decodes": [1] * 12,
    "64 decodes": [1] * 64,
    "256 decodes": [1] * 256,
    "1 row of 4": [4],
    "64 rows of 4": [4] * 64,
    "a prompt of 128": [128],
    "a prompt of 600": [600],
    "a prompt of 2,048": [2048],
    "a prompt of 8,192": [8192],
    "16 prompts of 512": [512] * 16,
    "a prompt of 600 and 12 decodes": [600] + [1] * 12,
}


def layers(lengths: list[int], heads: int, state_dtype: torch.dtype, max_row_tokens: int | None = None) -> Callable:
    """A function that runs LAYERS layers over rows of these lengths, which advance their states in place."""
    tokens = sum(lengths)
    channels = (2 * KEY_HEADS + heads) * DIM
    tensors = [
        ((heads, DIM, DIM), state_dtype),
        ((heads, pending_width(DIM, DIM)), torch.float32),
        ((CONV_KERNEL - 1, channels), torch.bfloat16),
    ]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in tensors]
    pages_a_state = math.ceil(LAYERS * sum(sizes) / (LANES * STRETCH_BYTES))
    page_lists = torch.randperm((len(lengths) + 1) * pages_a_state).int()
    pool = torch.zeros(LANES, len(page_lists), STRETCH_BYTES, dtype=torch.uint8)

    def state(layer: int) -> DeltaNetState:
        starts = [LAYERS * sum(sizes[:index]) + layer * size for index, size in enumerate(sizes)]
        ssm, pending, conv = (
            PagedState(pool.view(dtype), page_lists, start // dtype.itemsize, shape)
            for (shape, dtype), start in zip(tensors, starts)
        )
        return DeltaNetState(conv, ssm, pending)

    routes = torch.zeros(max(len(lengths), min(tokens, MAX_ROWS)), 8, dtype=torch.int32)
    first_tokens = itertools.accumulate(lengths, initial=0)
    ids = itertools.count(pages_a_state, pages_a_state)
    used = [[first, own, 0, 0, length, 0, 0, own] for length, first, own in zip(lengths, first_tokens, ids)]
    routes[: len(used)] = torch.tensor(used)
    rows = plan_state_rows(routes, tokens, max_row_tokens)

    widths = [KEY_HEADS * DIM, KEY_HEADS * DIM, heads * DIM, heads * DIM]
    qkvz = torch.randn(tokens, sum(widths), dtype=torch.bfloat16)
    ba = torch.randn(tokens, 2 * heads, dtype=torch.bfloat16)
    inputs = DeltaNetInputs(*(part.unflatten(1, (KEY_HEADS, -1)) for part in qkvz.split(widths, 1)), ba)
    weights = DeltaNetWeights(
        conv_weight=torch.randn(channels, 1, CONV_KERNEL, dtype=torch.bfloat16),
        A_log=torch.randn(heads) - 2,
        dt_bias=torch.randn(heads),
        norm_weight=torch.randn(DIM, dtype=torch.bfloat16),
        norm_eps=1e-6,
    )

    def run() -> None:
        for layer in range(LAYERS):
            gated_delta_rule(inputs, weights, state(layer), rows)

    return run


def microseconds_a_layer(run: Callable) -> float:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    steps = MAX_PENDING + 1  # of which one writes the matrices

    def replay() -> None:
        for _ in range(steps):
            graph.replay()

    return 1000 * do_bench(replay, warmup=2, rep=10, return_mode="median") / (steps * LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--value-heads", type=int, default=48)
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    arguments = parser.parse_args()

    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    for name, lengths in STEPS.items():
        run = layers(lengths, arguments.value_heads, getattr(torch, arguments.state_dtype))
        print(f"{name:32}{microseconds_a_layer(run):10,.1f} µs", flush=True)


if __name__ == "__main__":
    main()
