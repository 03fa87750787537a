"""The scheduler process: makes the runners and their schedulers, and feeds the loop from the sockets."""

import gc
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache

from llguidance import LLTokenizer

from banyan.grammar.masks import Grammars
from banyan.process.launch import Child
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Submit
from banyan.protocol.plan import Runner
from banyan.scheduler.scheduler import Scheduler
from banyan.scheduler.statistics import StatisticsLog, Totals, TotalsReport
from banyan.workers.dp_attention import Lockstep
from banyan.workers.loop import Loop, Message

QUIET_SECONDS = 2.0  # without a message, after which garbage is collected
TRANSFER_POLL_SECONDS = 0.002  # while a transfer is in progress and no step runs
NEVER = 1 << 30  # as a threshold of the garbage collector


def main(child: Child) -> None:
    from banyan.workers.rank_process import lead  # it imports torch, and `serve` must run without that

    serve(child, *lead(child))


def serve(child: Child, *runners: Runner) -> None:
    """Never returns. A runner's exception ends the process, since the device's state is then unknown."""
    capacity = runners[0].capacity
    totals = Totals()
    loop = _new_loop(child, runners, totals)
    statistics = StatisticsLog(totals, capacity, child.config.scheduler.decode_log_interval)
    report = TotalsReport(totals, child.outbox("front").send)
    child.ready(capacity)
    # A full collection walks every waiting prompt. Under load, each object is examined once, while it is young.
    gc.set_threshold(2000, NEVER, NEVER)
    while True:
        idle_since = time.monotonic()
        messages = child.receive(TRANSFER_POLL_SECONDS) if loop.awaits_transfers else _sleep(child)
        statistics.skip(time.monotonic() - idle_since)
        while loop.turn(messages):
            statistics.update(loop.load)
            report.update()
            messages = child.receive(0)
        report.flush()


def _new_loop(child: Child, runners: Sequence[Runner], totals: Totals) -> Loop | Lockstep:
    config = child.config.scheduler
    capacity = runners[0].capacity
    adaptive = not child.config.speculation.disable_adaptive_speculation
    schedulers = [
        Scheduler(config, capacity, grammars, adaptive, connector=runner, totals=totals)
        for runner, grammars in zip(runners, _grammars(child, capacity, len(runners)))
    ]
    depth = 0 if config.disable_overlap_schedule else capacity.stages
    send = child.outbox("detokenizer").send
    reply = child.outbox("front").send
    if len(runners) > 1:
        return Lockstep(schedulers, runners, depth, send, reply)
    return Loop(schedulers[0], runners[0], depth, send, reply)


def _sleep(child: Child) -> list[Message]:
    """Waits for messages, and collects garbage once if none comes soon."""
    messages = child.receive(QUIET_SECONDS)
    if messages:
        return messages
    gc.collect()
    return child.receive(None)


def _waker(child: Child) -> Callable[[], None]:
    """Lets any thread end the loop's sleep."""
    own_inbox = child.outbox("scheduler")
    lock = threading.Lock()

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
