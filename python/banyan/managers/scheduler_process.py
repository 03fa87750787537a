"""The scheduler process: the one loop, between the sockets, the scheduler and the runner."""

import gc
import threading
import time
from collections.abc import Callable

from llguidance import LLTokenizer

from banyan.grammar.masks import Grammars
from banyan.launch import Child
from banyan.managers.chores import Chores
from banyan.messages import (
    Abort,
    Capacity,
    Chore,
    Command,
    Flush,
    Load,
    Order,
    Pause,
    Receipt,
    RequestError,
    Resume,
    StartProfile,
    Stop,
    StopProfile,
    Submit,
    TokenBatch,
    Tune,
)
from banyan.plan import Mover, Runner, StepPlan
from banyan.scheduler.hooks import with_pixels
from banyan.scheduler.scheduler import Scheduler
from banyan.scheduler.statistics import StatisticsLog, TotalsReport

QUIET_SECONDS = 2.0
NEVER = 1 << 30

Message = Submit | Abort | Stop | Command


class Loop:
    """`depth` is how many steps stay in flight between turns: 1 overlaps the host with the device, and 0 does not."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        depth: int,
        send: Callable[[TokenBatch], None],
        reply: Callable[[Receipt], None] = lambda _: None,
    ) -> None:
        self.load = Load()  # as last sent
        self._scheduler = scheduler
        self._runner = runner
        self._depth = depth
        self._send, self._reply = send, reply
        self._paused = False
        self._chores = Chores(scheduler, runner, reply)

    def turn(self, messages: list[Message]) -> bool:
        """Launches one step and commits one. Returns False once nothing can happen until the next message."""
        for message in messages:
            self.apply(message)
        if plan := self.plan():
            self._runner.forward(plan)
        return self.finish(plan)

    def plan(self) -> StepPlan | None:
        self._scheduler.land_transfers()
        return None if self._halted else self._scheduler.plan()

    @property
    def _halted(self) -> bool:
        return self._paused or bool(self._chores.released)

    def finish(self, launched: StepPlan | None) -> bool:
        """The rest of a turn."""
        scheduler, runner = self._scheduler, self._runner
        if launched is None:
            if self._commit(keep=0):
                return True
            return self._chores.advance(idle=not scheduler.transferring and (self._halted or not scheduler.midway))
        # Masks depend on the last step's tokens. Both are dealt with while the device runs this forward.
        self._commit(keep=self._depth or 1)
        runner.sample(scheduler.masks(), scheduler.processings())
        if self._depth == 0:
            self._commit(keep=0)
        self._chores.advance(idle=False)
        return True

    def apply(self, message: Message) -> None:
        if isinstance(message, Submit):
            for request in with_pixels(message.requests):
                self._scheduler.add(request)
        elif isinstance(message, Command) and isinstance(message.order, Chore):
            self._chores.add(message.id, message.order)
        elif isinstance(message, Command):
            while self._commit(keep=0):
                pass
            try:
                self._reply(Receipt(message.id, self._obey(message.order)))
            except RequestError as refusal:
                self._reply(Receipt(message.id, refusal.message, True, refusal.param))
        else:
            end = self._scheduler.abort if isinstance(message, Abort) else self._scheduler.stop
            for request_id in message.ids:
                end(request_id)

    def _obey(self, order: Order) -> str:
        match order:
            case Flush():
                self._scheduler.flush()
            case Pause(retract):
                self._paused = True
                if retract:
                    self._scheduler.retract_all()
            case Resume():
                self._paused = False
            case Tune():
                self._scheduler.tune(order)
            case StartProfile():
                self._runner.start_profile(order)
            case StopProfile():
                return self._runner.stop_profile()
        return ""

    def _commit(self, keep: int) -> bool:
        """Commits a step if more than `keep` are in flight, and sends whatever is new."""
        due = self._scheduler.steps_in_flight > keep
        if due:
            self._scheduler.commit(self._runner.collect())
        batch = self._scheduler.take_output()
        if batch.rows or batch.load != self.load:
            self.load = batch.load
            self._send(batch)
        return due


def main(child: Child) -> None:
    from banyan.managers.rank_process import lead  # torch: the loop itself runs without it

    config = child.config
    if not config.transfer.moves_pages:
        serve(child, *lead(child))
    from banyan.kv_transfer.link import Link
    from banyan.kv_transfer.mover import PageMover
    from banyan.runner.model_runner import ModelRunner

    link = None if config.transfer.disaggregation_mode == "null" else Link(config)
    [runner] = lead(child)
    assert isinstance(runner, ModelRunner), "pages move only on a single rank"
    serve(child, runner, mover=PageMover(config, runner.parts.pools, runner.parts.identity(), link, _waker(child)))


def serve(child: Child, *runners: Runner, mover: Mover | None = None) -> None:
    """Never returns. A runner's exception ends the process, since the device's state is then unknown."""
    from banyan.managers.lockstep import Lockstep

    config, capacity = child.config.scheduler, runners[0].capacity
    adaptive = not child.config.speculation.disable_adaptive_speculation
    schedulers = [Scheduler(config, capacity, _grammars(child, capacity), adaptive, mover) for _ in runners]
    scheduler, depth = schedulers[0], 0 if config.disable_overlap_schedule else capacity.stages
    outputs = child.outbox("detokenizer").send, child.outbox("front").send
    alone = len(runners) == 1
    loop = Loop(scheduler, runners[0], depth, *outputs) if alone else Lockstep(schedulers, runners, depth, *outputs)
    statistics = StatisticsLog(scheduler.totals, capacity, config.decode_log_interval)
    report = TotalsReport(scheduler.totals, child.outbox("front").send)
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


def _grammars(child: Child, capacity: Capacity) -> Grammars:
    def vocabulary() -> LLTokenizer:
        from banyan.grammar.compiler import load_vocabulary  # start-up does not pay for the tokenizer's imports
        from banyan.tokenizer import Tokenizer

        return load_vocabulary(Tokenizer.load(child.config.model), capacity.vocab_size)

    return Grammars(vocabulary, capacity.vocab_size, _waker(child))
