#!/usr/bin/env python3
"""Times whole steps of a model with random weights on a GPU, says which kernels they go to, and tries other tunings.

python benchmark/kernels/kernel_speed.py llama-8b --steps chat,agents --vary persistent.overhead=64,256
python benchmark/kernels/kernel_speed.py qwen-moe --steps single --vary mixing.up.columns=32,64
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import torch

from banyan.protocol.messages import GenerateRequest, Sampling
from banyan.protocol.plan import StepPlan
from banyan.runner import model_runner
from banyan.runner.step import Step as RunnerStep
from banyan.scheduler.batch import Batch
from banyan.scheduler.memory import Memory
from banyan.scheduler.planner import Planner
from banyan.scheduler.prompt import Prompt
from banyan.scheduler.recent_outputs import RecentOutputs
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.speculation import DraftPolicy
from banyan.settings.config import CacheConfig, Config, ModelConfig, RunnerConfig, SchedulerConfig
from banyan_kernel.tuning import tuning

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import SHAPES, shape  # noqa: E402

DEVICE = torch.device("cuda", 0)
ROWS, CONTEXT, POOL = 256, 65_536, 360_000
WEIGHTS = {
    "fp8": {"quant_method": "fp8"},
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}

Step = tuple[list[int], list[tuple[int, int]]]  # the lengths of shared prefixes; each row's own cached and new tokens


def decoding(rows: int, least: int, most: int) -> list[tuple[int, int]]:
    draw = random.Random(0)
    return [(draw.randint(least, most), 1) for _ in range(rows)]


STEPS: dict[str, Step] = {
    "single": ([0], [(256, 1)]),
    "single-16k": ([0], [(16384, 1)]),
    "few": ([0], decoding(8, 300, 1200)),
    "some": ([0], decoding(24, 300, 1200)),
    "chat": ([0], decoding(64, 200, 1200)),
    "chat-mixed": ([0], [*decoding(63, 200, 1200), (0, 576)]),
    "agents": ([8192], decoding(96, 100, 800)),
    "agents-mixed": ([8192], [*decoding(95, 100, 800), (300, 160)]),
    "four-prompts": ([2048] * 4, decoding(96, 100, 800)),
    "offline": ([0], decoding(256, 200, 1500)),
    "offline-late": ([0], decoding(160, 600, 1600)),
    "prompt-128": ([0], [(0, 128)]),
    "prompts": ([0], [(0, 512)] * 16),
    "long": ([0], [(8192, 8192)]),
    "coding": ([12288], decoding(12, 4000, 48000)),
    "coding-mixed": ([12288], [*decoding(11, 4000, 48000), (26000, 1013)]),
    "coding-cold": ([12288], [(8192, 8192)]),
}


class Bench:
    """The real runner with random weights. It compiles and captures only the steps that are asked for."""

    def __init__(self, keys: dict[str, Any], runner: RunnerConfig, cache: CacheConfig) -> None:
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(model_runner, "warm_up"):
            Path(folder, "config.json").write_text(json.dumps(keys | {"torch_dtype": "bfloat16"}))
            context = min(CONTEXT, keys["max_position_embeddings"])
            model = ModelConfig(folder, load_format="dummy", context_length=context)
            self.runner = model_runner.ModelRunner(Config(model, SchedulerConfig(8192, ROWS), runner, cache))
        self.runner.loaded.model.embedding.normal_()  # as in the yardstick: distinct tokens spread over the experts
        for lane in self.runner.pool.banks[0]:
            lane.random_().bitwise_and_(0xBB)  # small numbers, in whichever type they are read
        self._prompts = random.Random(0)

    def prepare(self, step: Step, **sampling: float) -> Callable[[], None]:
        """A function that runs the step as the server would, always from the same state."""
        forward = self.runner.forward_pass
        plan = self._plan(step, Sampling(2, **sampling))
        forward.capture([])
        forward.run(RunnerStep.of(plan))
        plan = replace(plan, admitted=(), page_writes=())
        lengths = forward.slots.device.settings.clone()

        def run() -> None:
            forward.slots.device.settings.copy_(lengths)
            self.runner.forward(plan)
            self.runner.sample(None)
            self.runner._in_flight.clear()

        run()
        if sum(plan.counts) <= 2048:
            forward.capture([sum(plan.counts)])
            forward.output.capture([len(plan.slots)])
        return run

    def _plan(self, step: Step, sampling: Sampling) -> StepPlan:
        """The rows are dealt evenly among the prefixes."""
        prefix_lengths, rows = step
        capacity = self.runner.capacity
        memory = Memory(capacity, ROWS, step_tokens=8192, reuses_prefixes=True)
        batch = Batch(capacity.page_size)
        prefixes = [self._text(length) for length in prefix_lengths]
        for row, (cached, new) in enumerate(rows):
            prefix = prefixes[row * len(prefixes) // len(rows)]
            allocation = self._allocate(memory, prefix + self._text(cached + new), len(prefix) + cached, sampling)
            allocation.count = new
            batch.add(allocation)
        planned = Planner(capacity, batch, memory, DraftPolicy(capacity, adaptive=False), RecentOutputs(0)).plan(1)
        plain_rows = [row._replace(checkpoints=()) for row in planned.plan.state_rows]
        return replace(planned.plan, state_rows=plain_rows)

    def _allocate(self, memory: Memory, prompt: list[int], cached: int, sampling: Sampling) -> Allocation:
        """As if a transfer had brought the KV of the first `cached` tokens."""
        request = Request(GenerateRequest(0, prompt, sampling), (False, 0), 0, CONTEXT, Prompt(prompt), None)
        allocation = memory.allocate(request, transferred_len=cached - cached % memory.page_size)
        if allocation is None:
            sys.exit("The step does not fit in the pool. Keep fewer --layers.")
        allocation.computed_len = allocation.planned_len = cached
        memory.publish(allocation)
        memory.free(allocation.take_duplicates())
        return allocation

    def _text(self, length: int) -> list[int]:
        return self._prompts.choices(range(self.runner.capacity.vocab_size), k=length)


def milliseconds(run: Callable[[], None], duration: float) -> float:
    """The mean of as many runs as fill `duration` ms. Clocks drop under sustained load, so short trials flatter."""

    def timed(count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        run()
        start.record()
        for _ in range(count):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count

    first = timed(1)
    return timed(int(duration / first)) if duration >= 2 * first else first


def profile(run: Callable[[], None]) -> str:
    """The µs of each kernel of a layer, and of the costly others. Kernels overlap, so each counts from the last end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        run(), run()
        torch.cuda.synchronize()
    events = [event for event in trace.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    ends = sorted((event.start_ns() + event.duration_ns(), event.name()[:28]) for event in events)[len(events) // 2 :]
    costs = defaultdict(list)
    for (_, earlier), (start, before), (end, name) in zip(ends, ends[1:], ends[2:]):
        costs[earlier, before, name].append((end - start) / 1e3)
    shown = [(name, times) for (*_, name), times in costs.items() if len(times) > 1 or sum(times) > 12]
    return "  ".join(f"{name} {len(times)}x{sum(times) / len(times):.1f}" for name, times in shown)


def retune(changes: dict[str, Any]) -> None:
    """Makes this device's table the shipped one with `changes`. A dotted path through a list sets every entry."""
    table = msgspec.json.decode(msgspec.json.encode(SHIPPED.setdefault("table", msgspec.to_builtins(tuning(DEVICE)))))
    for path, value in changes.items():
        (*sections, key), entries = path.split("."), [table]
        for section in sections:
            found = [entry[section] for entry in entries]
            entries = [entry for each in found for entry in (each if isinstance(each, list) else [each])]
        for entry in entries:
            entry[key] = value
    changed = msgspec.convert(table, type(tuning(DEVICE)))
    for name in table:
        msgspec.structs.force_setattr(tuning(DEVICE), name, getattr(changed, name))


SHIPPED: dict[str, Any] = {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", default=",".join(STEPS), help="comma-separated")
    parser.add_argument("--weights", choices=WEIGHTS, help="in place of the shape's own format")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--state-dtype", default="auto")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--vary", action="append", default=[], help="a path in tuning.json, =, and JSON values")
    parser.add_argument("--duration", type=float, default=300, help="milliseconds for each measurement")
    args = parser.parse_args()

    varied = {path: json.loads(f"[{values}]") for path, values in (vary.split("=") for vary in args.vary)}
    keys = shape(args.shape, args.layers) | ({"quantization_config": WEIGHTS[args.weights]} if args.weights else {})
    runner = RunnerConfig(max_total_tokens=POOL, kv_cache_dtype="fp8" if args.fp8_cache else "auto")
    bench = Bench(keys, runner, CacheConfig(max_mamba_cache_size=3 * ROWS, mamba_ssm_dtype=args.state_dtype))
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name, values in itertools.product(args.steps.split(","), list(itertools.product(*varied.values()))):
        retune(changes := dict(zip(varied, values)))
        run = bench.prepare(STEPS[name], temperature=0)
        print(f"{name} {changes or ''} {milliseconds(run, args.duration):.3f} ms\n    {profile(run)}", flush=True)


if __name__ == "__main__":
    main()
