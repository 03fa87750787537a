#!/usr/bin/env python3
"""Measures how the host's time and memory grow with ten times the queue, the prompt length and the cached prefixes.

The three processes are the real ones, under an Engine, and only the runner does nothing. Each case starts them afresh,
queues all its requests behind a pause, and then lets them run. It needs Linux, for the peaks of memory.
"""

import argparse
import asyncio
import math
import multiprocessing
import random
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

import banyan
from banyan.process import launch
from banyan.protocol.capacity import Capacity
from banyan.workers.scheduler_process import serve
from planning import NullRunner

POOL_TOKENS, PAGE_SIZE, OUTPUT_TOKENS = 1 << 26, 64, 16  # a pool from which nothing is evicted
WORDS = [f"{first}{second}" for first in ("the ", "a ", "of ", "to ") for second in ("tide", "port", "moon", "ship")]


class Case(NamedTuple):
    requests: int
    words: int  # in a prompt, at about two tokens each. The first half is one of eight that are shared.
    cached: int  # prompts of that length that have been answered beforehand

    def scaled(self, share: float) -> "Case":
        return Case(math.ceil(share * self.requests), self.words, math.ceil(share * self.cached))


GROWTHS = {
    "queue": (Case(2_000, 256, 0), Case(20_000, 256, 0)),
    "prompt length": (Case(1_000, 1_024, 0), Case(1_000, 10_240, 0)),
    "cached prefixes": (Case(2_000, 256, 2_000), Case(2_000, 256, 20_000)),
}


def main(child: launch.Child) -> None:
    """The scheduler process."""
    serve(child, NullRunner(Capacity("none", 1 << 18, 1 << 17, PAGE_SIZE, POOL_TOKENS // PAGE_SIZE, 256)))


def prompts(count: int, words: int) -> list[str]:
    shared = [" ".join(random.Random(seed).choices(WORDS, k=words // 2)) for seed in range(8)]
    return [" ".join([random.choice(shared), *random.choices(WORDS, k=words // 2)]) for _ in range(count)]


def memory(process: psutil.Process, field: str) -> float:
    """In MB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


async def answer_all(engine: banyan.Engine, texts: list[str]) -> None:
    await engine.async_request("/pause_generation")
    settings = {"max_new_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    call = asyncio.create_task(engine.async_generate(texts, settings, progress=False))
    while not call.done() and engine.server_info()["internal_states"][0]["num_waiting_reqs"] < len(texts):
        await asyncio.sleep(0.1)
    await engine.async_request("/continue_generation")
    assert all(len(reply["output_ids"]) == OUTPUT_TOKENS for reply in await call)


def measure(model: str, policy: str, case: Case) -> list[float]:
    """The CPU seconds of the front, the scheduler and the detokenizer, then how far the memory of each has risen."""
    random.seed(0)
    launch.CHILDREN["scheduler"] = "growth"
    earlier, texts = prompts(case.cached, case.words), prompts(case.requests, case.words)
    with banyan.Engine(model, schedule_policy=policy) as engine:
        processes = [psutil.Process(), *sorted(psutil.Process().children(), key=psutil.Process.cmdline, reverse=True)]
        engine.generate("Hello", {"max_new_tokens": 1})
        idle = [memory(process, "VmRSS") for process in processes]
        for start in range(0, len(earlier), 500):
            engine.generate(earlier[start : start + 500], {"max_new_tokens": 1}, progress=False)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        asyncio.run(answer_all(engine, texts))
        seconds = [sum(process.cpu_times()[:2]) - spent for process, spent in zip(processes, before)]
        return seconds + [memory(process, "VmHWM") - size for process, size in zip(processes, idle)]


def report() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Only its tokenizer is loaded.")
    parser.add_argument("--schedule-policy", default="fcfs")
    parser.add_argument("--runs", type=int, default=3, help="Of each case. The median is shown.")
    parser.add_argument("--share", type=float, default=1.0, help="Of each case's requests, for a quick trial.")
    arguments = parser.parse_args()
    print(f"{'':16}{'requests':>9}{'words':>7}{'cached':>7} | CPU s: front, scheduler, detokenizer | MB: the same")
    for name, cases in GROWTHS.items():
        rows = []
        for whole_case in cases:
            case = whole_case.scaled(arguments.share)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
                runs = fresh.map(partial(measure, arguments.model, arguments.schedule_policy), [case] * arguments.runs)
                rows.append(row := [statistics.median(figures) for figures in zip(*runs)])
            figures = "".join(f"{figure:9.2f}" for figure in row)
            print(f"{name:16}{case.requests:9}{case.words:7}{case.cached:7} |{figures}", flush=True)
        small, large = ((sum(row[:3]), sum(row[3:])) for row in rows)
        print(f"{'':16}time x{large[0] / small[0]:.1f}, memory x{large[1] / small[1]:.1f}")


if __name__ == "__main__":
    report()
