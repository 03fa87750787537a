#!/usr/bin/env python3
"""Times one layer's attention on a GPU, for the heads of real models, and checks a few tokens against float32.

python benchmark/kernels/attention_speed.py qwen-27b glm-flash --steps coding,chunk-600 --fp8-cache
python benchmark/kernels/attention_speed.py llama-8b --backend portable

TB/s counts each key that the step sees once. TFLOP/s counts the heads' own widths, also where MLA runs on latents.
"""

import argparse
import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from banyan_kernel.attention.backends import BACKENDS, AttentionBackend, choose_backend
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList, WorkPlanner
from banyan_kernel.mla import Expansion, project_heads

DEVICE = torch.device("cuda", 0)
DTYPE = torch.bfloat16
PAGE_SIZE = 64
POOL_ELEMENTS = 1 << 30
MOST_LAYERS = 8  # that are timed in turn, so that none finds its keys in L2


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    sinks: bool = False
    latent_dim: int | None = None
    expanded_dims: tuple[int, int] | None = None


MODELS = {
    "qwen-27b": Heads(24, 4, 256),
    "qwen-35b": Heads(16, 2, 256),
    "gpt-oss": Heads(64, 8, 64, sinks=True),
    "gpt-oss-window": Heads(64, 8, 64, window=128, sinks=True),
    "gemma-global": Heads(16, 2, 512),
    "gemma-window": Heads(16, 8, 256, window=1024),
    "glm-flash": Heads(20, 1, 576, latent_dim=512, expanded_dims=(256, 256)),
    "deepseek": Heads(128, 1, 576, latent_dim=512, expanded_dims=(192, 128)),
    "llama-8b": Heads(32, 8, 128),
}


class Step(NamedTuple):
    prefix: int  # that all rows share
    rows: list[tuple[int, int]]  # each one's own cached tokens, and its new ones


def decoding(rows: int, least: int, most: int) -> list[tuple[int, int]]:
    draw = random.Random(0)
    return [(draw.randint(least, most), 1) for _ in range(rows)]


STEPS = {
    "single": Step(0, [(256, 1)]),
    "single-2k": Step(0, [(2048, 1)]),
    "single-40k": Step(0, [(40_000, 1)]),
    "single-128k": Step(0, [(131_071, 1)]),
    "chat": Step(0, decoding(64, 200, 1200)),
    "chat-mixed": Step(0, [*decoding(63, 200, 1200), (0, 576)]),
    "agents": Step(8192, decoding(96, 100, 800)),
    "agents-mixed": Step(8192, [*decoding(95, 100, 800), (300, 160)]),
    "private": Step(0, [(40_000, 1)] * 12),
    "coding": Step(12_288, decoding(12, 3500, 42_000)),
    "coding-mixed": Step(12_288, [*decoding(11, 3500, 42_000), (27_000, 600)]),
    "prompts": Step(0, [(0, 512)] * 16),
    "prompt-8k": Step(0, [(0, 8192)]),
    **{f"chunk-{tokens}": Step(0, [(40_000, tokens)]) for tokens in (100, 300, 700, 1200, 2048, 4096, 8192)},
}


@functools.cache
def pool(dtype: torch.dtype) -> Tensor:
    return torch.randn(POOL_ELEMENTS, dtype=DTYPE, device=DEVICE).to(dtype)


class Case:
    """One step of one kind of layer, with its pages scattered over the pool."""

    def __init__(self, heads: Heads, step: Step, fp8: bool) -> None:
        self.heads = heads
        self.variant = AttentionVariant(
            DEVICE, DTYPE, torch.float8_e4m3fn if fp8 else DTYPE, *heads[:3], PAGE_SIZE,
            latent_dim=heads.latent_dim,
            expanded_dims=heads.expanded_dims,
            window=heads.window is not None,
            sinks=heads.sinks,
        )  # fmt: skip
        cached, self.counts = np.array(step.rows).T
        self.prefix = step.prefix
        if heads.window:  # older pages are gone
            cached, self.prefix = np.minimum(cached + step.prefix, heads.window), 0
        self.ends = self.prefix + cached + self.counts
        self.positions = np.concatenate([np.arange(end - count, end) for count, end in zip(self.counts, self.ends)])
        self.table = self._page_table()
        self.layers = self._layers(int(self.table.max()) + 1)

        self.q = torch.randn(len(self.positions), heads.heads, heads.head_dim, dtype=DTYPE, device=DEVICE)
        self.scale = heads.head_dim**-0.5
        self.sinks = torch.randn(heads.heads, dtype=DTYPE, device=DEVICE) if heads.sinks else None
        self.expansion = self._expansion() if heads.latent_dim else None

    def _page_table(self) -> np.ndarray:
        shared = self.prefix // PAGE_SIZE
        own = self.ends // PAGE_SIZE + 1 - shared
        prefix, *rows = np.split(np.random.default_rng(0).permutation(shared + own.sum()), shared + own.cumsum() - own)
        return np.array([np.pad(np.r_[prefix, row], (0, own.max() - len(row))) for row in rows])

    def _layers(self, pages: int) -> list[tuple[Tensor, Tensor]]:
        latent_dim = self.heads.latent_dim
        shape = (1 if latent_dim else 2, pages, self.heads.kv_heads, PAGE_SIZE, self.heads.head_dim)
        size = int(np.prod(shape))
        count = min(MOST_LAYERS, POOL_ELEMENTS // size, max(1, 4096 // len(self.positions)))
        layers = pool(self.variant.kv_dtype)[: count * size].view(count, *shape)
        return [(layer[0], layer[-1, ..., :latent_dim]) for layer in layers]

    def _expansion(self) -> Expansion:
        """Also makes `q` what absorbing the expansion's queries gives."""
        heads, rank = self.heads.heads, self.heads.latent_dim
        key_dim, value_dim = self.heads.expanded_dims
        plain = key_dim - (self.heads.head_dim - rank)
        weight = torch.randn(heads, plain + value_dim, rank, dtype=DTYPE, device=DEVICE) * plain**-0.5
        expansion = Expansion(self.q[..., :plain].clone(), weight)
        self.q[..., :rank] = project_heads(expansion.queries, expansion.to_keys)
        return expansion

    def work_list(self, planner: WorkPlanner) -> WorkList:
        rows = len(self.counts)
        schedule = planner.plan(np.arange(rows), self.counts, self.ends, [0] + [self.prefix] * (rows - 1))
        arrays = schedule.bounds, schedule.items, schedule.part_starts, self.positions, self.table
        return WorkList(*(torch.as_tensor(array).to(DEVICE, torch.int32) for array in arrays), schedule.size)

    def attend(self, backend: AttentionBackend) -> Callable[[Tensor, Tensor], Tensor]:
        work = self.work_list(backend.planner(self.variant))
        options = {"sinks": self.sinks, "expansion": self.expansion}
        return lambda keys, values: backend.run(self.q, keys, values, self.scale, self.heads.window, work, **options)

    def error(self, out: Tensor) -> float:
        """The worst relative error of the first and the last token, in the first layer."""
        errors = []
        for token, row in (0, 0), (-1, -1):
            end = int(self.positions[token]) + 1
            start = max(0, end - (self.heads.window or end))
            pages = torch.as_tensor(self.table[row], device=DEVICE)
            keys, values = (x[pages].transpose(0, 1).flatten(1, 2)[:, start:end].float() for x in self.layers[0])
            scores = self.q[token].float().unflatten(0, (len(keys), -1)) @ keys.mT * self.scale
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks.view(len(keys), -1, 1)], 2)
            expected = (scores.softmax(2)[..., : end - start] @ values).flatten(0, 1)
            if self.expansion:
                expected = (self.expansion.to_values.float() @ expected[..., None])[..., 0]
            errors.append((out[token] - expected).norm() / expected.norm())
        return torch.stack(errors).max().item()

    def report(self, attend: Callable[[Tensor, Tensor], Tensor], milliseconds: float) -> str:
        error = self.error(attend(*self.layers[0]))
        seconds = timed(lambda: [attend(*layer) for layer in self.layers], milliseconds) / len(self.layers)
        heads = self.heads
        keys = self.prefix + (self.ends - self.prefix).sum()
        key_bytes = heads.kv_heads * heads.head_dim * self.variant.kv_dtype.itemsize * (1 if heads.latent_dim else 2)
        pairs = np.minimum(self.positions + 1, heads.window or self.ends.max()).sum()
        operations = 2 * pairs * heads.heads * sum(heads.expanded_dims or [heads.head_dim] * 2)
        rates = f"{keys * key_bytes / seconds / 1e12:5.2f} TB/s {operations / seconds / 1e12:4.0f} TFLOP/s"
        return f"{seconds * 1e6:8.1f} us {rates}  error {error:.4f}"


def timed(run: Callable[[], object], milliseconds: float) -> float:
    """The seconds of one replay. Clocks drop under sustained load, so short trials flatter."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        run()
        graph.capture_end()

    def mean(count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count

    first = mean(1)
    return (mean(int(milliseconds / first)) if 2 * first < milliseconds else first) / 1e3


def main() -> None:
    backends = {backend.name: backend for backend in BACKENDS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--steps", default=",".join(STEPS), help="comma-separated")
    parser.add_argument("--backend", choices=backends, help="by default, the one that the server would choose")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--duration", type=float, default=200, help="milliseconds for each measurement")
    args = parser.parse_args()

    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for model in args.models:
        for step in args.steps.split(","):
            case = Case(MODELS[model], STEPS[step], args.fp8_cache)
            backend = backends[args.backend] if args.backend else choose_backend(case.variant)
            print(f"{model:15}{step:14}{backend.name:9}{case.report(case.attend(backend), args.duration)}", flush=True)


if __name__ == "__main__":
    main()
