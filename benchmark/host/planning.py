#!/usr/bin/env python3
"""Times the scheduler's host work: the real loop and message encoding, on a runner that does nothing."""

import argparse
import random
import statistics
import time
from collections import deque

import msgspec

from banyan.grammar.masks import Grammars
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.protocol.plan import StepPlan, StepResult, TokenMasks
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import SchedulerConfig
from banyan.workers.loop import Loop

VOCAB_SIZE = 128_256
RANDOM = random.Random(0)


class NullRunner:
    """Every row samples token 7."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._plans: deque[StepPlan] = deque()

    def forward(self, plan: StepPlan) -> None:
        self._plans.append(plan)

    def sample(self, masks: TokenMasks | None, processings: object) -> None:
        pass

    def collect(self) -> StepResult:
        plan = self._plans.popleft()
        return StepResult(plan.step, [[7] if samples else [] for samples in plan.samples])


def new_loop(page_size: int, pool_tokens: int = 1 << 19, **settings: str) -> Loop:
    capacity = Capacity("none", VOCAB_SIZE, 1 << 17, page_size, pool_tokens // page_size, 512)
    scheduler = Scheduler(SchedulerConfig(**settings), capacity, Grammars(None, VOCAB_SIZE, lambda: None))
    return Loop(scheduler, NullRunner(capacity), 1, msgspec.msgpack.Encoder().encode)


def text(length: int) -> list[int]:
    return RANDOM.choices(range(VOCAB_SIZE), k=length)


def submit(prompts: list[list[int]], max_tokens: int) -> list[Submit]:
    return [Submit([GenerateRequest(id, prompt, Sampling(max_tokens)) for id, prompt in enumerate(prompts)])]


def decode_step(page_size: int, rows: int, prefix: int) -> list[float]:
    """The seconds of each of 1,000 steps, once every row decodes."""
    loop, shared = new_loop(page_size), text(prefix)
    loop.turn(submit([shared + text(RANDOM.randint(64, 256)) for _ in range(rows)], 1200))
    for _ in range(50):
        loop.turn([])
    seconds = []
    for _ in range(1000):
        began = time.thread_time()
        loop.turn([])
        seconds.append(time.thread_time() - began)
    assert loop.load.running == rows
    return seconds


def per_request(loop: Loop, prompts: list[list[int]]) -> float:
    """The seconds from submission to release, for requests that arrive at once and ask for one token."""
    messages = submit(prompts, 1)
    began = time.thread_time()
    while loop.turn(messages):
        messages = []
    assert loop.load.waiting == 0
    return (time.thread_time() - began) / len(prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page-size", type=int, default=64)
    page_size = parser.parse_args().page_size

    print("A decode step, in µs of CPU time")
    for rows, prefix in (1, 0), (64, 0), (96, 8192), (256, 0), (256, 8192):
        cuts = statistics.quantiles(decode_step(page_size, rows, prefix), n=100)
        print(
            f"  {rows:4} rows behind {prefix:5} shared tokens: median {cuts[49] * 1e6:5.0f}, p99 {cuts[98] * 1e6:5.0f}"
        )

    print("A request's admission, prefill and release, in µs of CPU time")
    for policy in "fair", "fcfs", "lpm":
        for count, prefixes, prefix, own, pool in [
            (1_000, 8, 256, 256, 1 << 17),
            (10_000, 8, 256, 256, 1 << 17),  # ten times the queue
            (10_000, 8, 256, 256, 10 << 17),  # and ten times the cached prefixes
            (1_000, 8, 2560, 2560, 1 << 17),  # ten times the prompt
            (1_000, 1, 8192, 160, 1 << 17),
        ]:
            shared = [text(prefix) for _ in range(prefixes)]
            prompts = [RANDOM.choice(shared) + text(own) for _ in range(count)]
            seconds = per_request(new_loop(page_size, pool, schedule_policy=policy), prompts)
            case = f"{count:6} requests of {prefix:4} shared and {own:4} own tokens, pool of {pool:7}"
            print(f"  {policy:4} {case}: {seconds * 1e6:5.0f}")


if __name__ == "__main__":
    main()
