"""The scheduler process: makes the runners and their schedulers, and feeds the loop from the sockets."""

import gc
import threading
import time
from collections.abc import Callable
from functools import cache

from llguidance import LLTokenizer

from banyan.grammar.masks import Grammars
from banyan.process.launch import Child
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Submit
from banyan.protocol.plan import Runner
from banyan.protocol.transfer import Mover
from banyan.scheduler.scheduler import Scheduler
from banyan.scheduler.statistics import StatisticsLog, Totals, TotalsReport
from banyan.workers.dp_attention import Lockstep
from banyan.workers.loop import Loop, Message

QUIET_SECONDS = 2.0
NEVER = 1 << 30


def main(child: Child) -> None:
    from banyan.workers.rank_process import lead  # torch: the loop itself runs without it

    config = child.config
    if not config.transfer.moves_pages:
        serve(child, *lead(child))
    from banyan.kv_transfer.link import Link
    from banyan.kv_transfer.mover import PageMover
    from banyan.runner.model_runner import ModelRunner

    link = None if config.transfer.disaggregation_mode == "null" else Link(config)
    [runner] = lead(child)
    assert isinstance(runner, ModelRunner), "pages move only on a single rank"
    serve(child, runner, mover=PageMover(config, runner.parts.pools, runner.parts.model.weights, link, _waker(child)))


def serve(child: Child, *runners: Runner, mover: Mover | None = None) -> None:
    """Never returns. A runner's exception ends the process, since the device's state is then unknown."""
    config, capacity = child.config.scheduler, runners[0].capacity
    adaptive, totals = not child.config.speculation.disable_adaptive_speculation, Totals()
    grammars = _grammars(child, capacity, len(runners))
    schedulers = [Scheduler(config, capacity, own, adaptive, mover, totals) for own in grammars]
    depth = 0 if config.disable_overlap_schedule else capacity.stages
    outputs = child.outbox("detokenizer").send, child.outbox("front").send
    alone = len(runners) == 1
    loop = Loop(schedulers[0], runners[0], depth, *outputs) if alone else Lockstep(schedulers, runners, depth, *outputs)
    statistics = StatisticsLog(totals, capacity, config.decode_log_interval)
    report = TotalsReport(totals, child.outbox("front").send)
    child.ready(capacity)
    # A full collection walks every waiting prompt. Under load, each object is examined once, while it is young.
    gc.set_threshold(2000, NEVER, NEVER)
    while True:
        idle_since = time.monotonic()
        messages = _sleep(child)
        statistics.skip(time.monotonic() - idle_since)
        while loop.turn(messages):
            statistics.update(loop.load)
            report.update()
            messages = child.receive(0)
        report.flush()


def _sleep(child: Child) -> list[Message]:
    """Waits for messages, and collects garbage once if none comes soon."""
    if messages := child.receive(QUIET_SECONDS):
        return messages
    gc.collect()
    return child.receive(None)


def _waker(child: Child) -> Callable[[], None]:
    """Lets any thread end the loop's sleep."""
    own_inbox, lock = child.outbox("scheduler"), threading.Lock()

    def wake() -> None:
        with lock:
            own_inbox.send(Submit([]))

    return wake


def _grammars(child: Child, capacity: Capacity, schedulers: int) -> list[Grammars]:
    """Reading the vocabulary takes as long as hundreds of steps on a GPU, so there it is part of start-up."""

    @cache
    def vocabulary() -> LLTokenizer:
        from banyan.grammar.compiler import load_vocabulary  # only a server that needs them pays for the imports
        from banyan.text.tokenizer import Tokenizer

        return load_vocabulary(Tokenizer.load(child.config.model), capacity.vocab_size)

    grammars = [Grammars(vocabulary, capacity.vocab_size, _waker(child)) for _ in range(schedulers)]
    if capacity.device != "cpu" and not capacity.pooling:
        grammars[0].read_vocabulary()
    return grammars
