#!/usr/bin/env python3
"""Times one gated delta-rule layer of Qwen3-Next's sizes on a GPU, without its matrix products."""

import torch
from triton.testing import do_bench_cudagraph

from banyan_kernel import delta_rule
from banyan_kernel.recurrence import Delta, StateRows
from banyan_kernel.states import PagedState

KEY_HEADS, HEADS, DIM, TAPS = 16, 32, 128, 4
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
STEPS = {
    "1 decode": [1],
    "64 decodes": [1] * 64,
    "256 decodes": [1] * 256,
    "a prompt of 512": [512],
    "a prompt of 8,192": [8192],
    "16 prompts of 512": [512] * 16,
    "a prompt of 192 and 64 decodes": [192] + [1] * 64,
}


def microseconds(counts: list[int]) -> float:
    tokens, rows = sum(counts), range(len(counts))
    columns = (
        [[sum(counts[:row]), row + 1, 0, 0, counts[row], 0, 0, row + 1] for row in rows],
        [sum(count > 1 for count in counts)],
        [row + 1 for row in rows],
        [row for row in rows for _ in range(counts[row])],
        [offset for count in counts for offset in range(count)],
    )
    table = StateRows._make(torch.tensor(column, dtype=torch.int32) for column in columns)
    shapes = (tokens, CHANNELS + HEADS * DIM), (tokens, 2 * HEADS), (CHANNELS, 1, TAPS), (DIM,)
    x, controls, taps, norm = (torch.randn(shape).bfloat16() for shape in shapes)
    delta = Delta(taps, torch.randn(HEADS) - 2, torch.randn(HEADS), norm, 1e-6)
    pages = torch.arange(len(rows) + 1, dtype=torch.int32)
    recent = PagedState(x.new_zeros(1, len(pages), (TAPS - 1) * CHANNELS), pages, 0, (TAPS - 1, CHANNELS))
    states = PagedState(torch.zeros(1, len(pages), HEADS * DIM * DIM), pages, 0, (HEADS, DIM, DIM))
    return 1000 * do_bench_cudagraph(lambda: delta_rule(x, controls, delta, recent, states, table))


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    for name, counts in STEPS.items():
        print(f"{name:32}{microseconds(counts):10,.0f} µs")
