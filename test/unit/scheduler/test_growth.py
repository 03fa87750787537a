"""Ten times the load costs about ten times the work and the memory. Work is lines executed, so no clock is read."""

import sys
import tracemalloc
from collections import deque

import pytest

from banyan.grammar.masks import Grammars
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Load, Submit
from banyan.protocol.plan import StepResult
from banyan.scheduler.policy import PrefixQueue
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import SchedulerConfig
from banyan.workers.loop import Loop
from scheduler.simulation import request, text


class IdleRunner(deque):
    forward = deque.append

    def sample(self, masks, processings):
        pass

    def collect(self):
        plan = self.popleft()
        return StepResult(plan.step, [[7] * samples for samples in plan.samples])


def cost(policy, queue=130, length=32, cached=0):
    """The lines that a queue of requests takes to its end, and the peak of memory with the cache that it finds."""
    settings = SchedulerConfig(chunked_prefill_size=256, schedule_policy=policy)
    capacity = Capacity("none", 256, 4096, 16, 1 << 13, 16)
    loop = Loop(Scheduler(settings, capacity, Grammars(None, 256, None)), IdleRunner(), 1, lambda _: None)
    requests = [request(i, text(i % 8, length // 2) + text(8 + i, length // 2), 2) for i in range(cached + queue)]
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    def run(batch):
        messages = [Submit(batch)]
        while loop.turn(messages):
            messages = []

    tracer = sys.gettrace()
    tracemalloc.start()
    try:
        for start in range(0, cached, 10):
            run(requests[start : start + 10])
        sys.settrace(count)
        run(requests[cached:])
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
        assert loop.load == Load()


@pytest.mark.parametrize("policy", ["fair", "fcfs", "lpm"])
@pytest.mark.parametrize(("what", "small", "most_work"), [("queue", 130, 12), ("length", 64, 12), ("cached", 130, 1.2)])
def test_cost_grows_at_most_linearly(policy, what, small, most_work):
    (work, memory), (more_work, more_memory) = (cost(policy, **{what: size}) for size in (small, 10 * small))
    assert more_work < most_work * work and more_memory < 12 * memory


def test_planted_scan_of_the_queue_is_caught(monkeypatch):
    pop = PrefixQueue.pop
    monkeypatch.setattr(PrefixQueue, "pop", lambda queue: (pop(queue), [entry[1] for entry in queue._later._heap]))
    assert cost("lpm", queue=1300)[0] > 12 * cost("lpm")[0]
