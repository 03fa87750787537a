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
from pathlib import Path
from typing import Any

import msgspec
import torch

from banyan.distributed.groups import ALONE
from banyan.models.load import load_model
from banyan.protocol.messages import Sampling
from banyan.protocol.plan import Admission, PageWrite, StepPlan
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.forward import ForwardPass
from banyan.runner.outputs.sampler import Sampler
from banyan.runner.slots import SlotTable
from banyan.settings.config import ModelConfig
from banyan_kernel import attention_planner
from banyan_kernel.tuning import tuning

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from shapes import SHAPES  # noqa: E402

DEVICE = torch.device("cuda", 0)
ROWS, CONTEXT, POOL = 512, 20_000, 280_000
WEIGHTS = {
    "bf16": None,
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
}


class Bench:
    def __init__(self, shape: str, weights: str = "bf16", fp8_cache: bool = False, page_size: int = 64) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(
                json.dumps(SHAPES[shape] | {"quantization_config": WEIGHTS[weights]})
            )
            self.model = load_model(ModelConfig(folder, load_format="dummy", context_length=CONTEXT), DEVICE)
        self.model.embedding.normal_()  # as in the yardstick: distinct tokens spread over the experts
        group, self.page_size = self.model.cache_group, page_size
        size = group.layers, group.planes, POOL // page_size, group.kv_heads, page_size, group.head_dim
        self.kv = torch.empty(size, dtype=self.model.dtype, device=DEVICE).normal_()
        self.kv = self.kv.to(torch.float8_e4m3fn) if fp8_cache else self.kv
        self.slots = SlotTable(ROWS, CONTEXT, page_size, self.model.spec.vocab_size, 1, DEVICE)
        self.slots.device.tokens.random_(self.model.spec.vocab_size)

    def prepare(self, step: Step, **sampling: float) -> Callable[[], None]:
        """A function that runs the step as the server would, always from the same state."""
        plan, spec = self._plan(step, Sampling(1, **sampling)), self.model.spec
        planner = attention_planner(self.kv[0, 0], spec.heads, spec.plain_softmax, self.model.cache_group.latent)
        rows, tokens = Rows.of(plan), sum(plan.counts)
        buffer = StepBuffer(ROWS, ROWS, Shape(tokens, planner.largest_size(tokens, ROWS)), ROWS, DEVICE)
        sampler = Sampler(self.model, self.slots.device, buffer.inputs(tokens), None, [], ALONE.attention)
        forward = ForwardPass(self.model, self.kv, self.slots, buffer, sampler.hidden, planner)
        self.slots.apply(plan)
        lengths = self.slots.device.settings.clone()

        def run() -> None:
            self.slots.device.settings.copy_(lengths)
            forward.run(rows, plan.shared, keep_stream=False)
            sampler.sample(len(plan.slots))

        run()
        if tokens <= 2048:
            forward.capture([tokens])
            sampler.capture([len(plan.slots)])
        return run

    def _plan(self, step: Step, sampling: Sampling) -> StepPlan:
        """The rows are dealt evenly among the prefixes."""
        (prefixes, rows), free = step, iter(random.Random(0).sample(range(1, self.kv.shape[2]), self.kv.shape[2] - 1))
        shared = [list(itertools.islice(free, length // self.page_size)) for length in prefixes]
        groups = [slot * len(prefixes) // len(rows) for slot in range(len(rows))]
        starts = [prefixes[group] + cached for group, (cached, _) in zip(groups, rows)]
        overlaps = [0] + [prefixes[group] * (group == before) for before, group in itertools.pairwise(groups)]
        plan = StepPlan(0, list(range(len(rows))), starts, [new for _, new in rows], [True] * len(rows), overlaps)
        for slot, (cached, new) in enumerate(rows):
            plan.admitted.append(Admission(slot, [], 0, starts[slot], sampling, None))
            own = itertools.islice(free, (cached + new) // self.page_size + 1)
            plan.page_writes.append(PageWrite(slot, 0, [*shared[groups[slot]], *own]))
        return plan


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
    ends = sorted((event.start_ns() + event.duration_ns(), event.name()[:20]) for event in events)[len(events) // 2 :]
    costs = defaultdict(list)
    for (_, earlier), (start, before), (end, name) in zip(ends, ends[1:], ends[2:]):
        costs[earlier, before, name].append((end - start) / 1e3)
    shown = [(name, times) for (*_, name), times in costs.items() if len(times) > 3 or sum(times) > 12]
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
    parser.add_argument("--weights", choices=WEIGHTS, default="bf16")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--vary", action="append", default=[], help="a path in tuning.json, =, and JSON values")
    parser.add_argument("--duration", type=float, default=300, help="milliseconds for each measurement")
    args = parser.parse_args()

    varied = {path: json.loads(f"[{values}]") for path, values in (vary.split("=") for vary in args.vary)}
    bench = Bench(args.shape, args.weights, args.fp8_cache)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name, values in itertools.product(args.steps.split(","), list(itertools.product(*varied.values()))):
        retune(changes := dict(zip(varied, values)))
        run = bench.prepare(STEPS[name], temperature=0)
        print(f"{name} {changes or ''} {milliseconds(run, args.duration):.3f} ms\n    {profile(run)}", flush=True)


if __name__ == "__main__":
    main()
