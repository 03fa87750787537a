"""Starts the scheduler and the detokenizer, and makes all the processes live and die together.

The parent holds `Processes`. A child is a module with a function `main(child: Child) -> None`:

    def main(child: Child) -> None:
        runner = load(child.config)              # a StartupError's message reaches the operator
        detokenizer = child.outbox("detokenizer")
        child.ready(runner.capacity)
        while True:
            for message in child.receive(0 if has_work() else None):
                ...
            detokenizer.send(step())

That is all a child does. Its title, logging, signals, watchdog and exit are arranged here. Children
are fresh interpreters, so they inherit no threads and never import the parent's `__main__`.

A replica of the model is a detokenizer, a scheduler, which is its rank 0, and a child for each of its other ranks. On
a machine other than the first there are only such ranks.
"""

import contextlib
import faulthandler
import gc
import importlib
import logging
import mmap
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import psutil
from setproctitle import setproctitle

from banyan.process.ipc import READ_SECONDS, Inbox, Outbox, Role
from banyan.process.stacks import dump_stacks, offer_stacks
from banyan.protocol.capacity import Capacity
from banyan.settings.compatibility import check, check_ranks
from banyan.settings.config import Config, StartupError

CHILDREN: dict[Role, str] = {
    "scheduler": "banyan.workers.scheduler_process",
    "detokenizer": "banyan.workers.detokenizer",
}
RANK = "banyan.workers.rank_process"
UNHEALTHY_SECONDS = 30.0  # in one step
STUCK_LOADING_SECONDS = 600.0  # without using the CPU at all
BEAT_SECONDS = 1.0
FEWEST_MISSED_BEATS = 5
_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path may have about 100 bytes


class _Orders(msgspec.Struct):
    role: Role | None  # None for a rank after the first, which has no inbox
    module: str
    folder: str
    config: Config
    replica: int = 0
    rank: int = 0

    @property
    def name(self) -> str:
        name = self.role or f"rank-{self.rank}"
        return f"{name}-of-replica-{self.replica}" if self.replica else name


class _Report(msgspec.Struct):
    capacity: Capacity | None = None
    error: str | None = None
    died: bool = False  # without a word, perhaps only because another rank did


def enter_role(role: str, config: Config) -> None:
    """Names this process in `ps` and in the log."""
    setproctitle(f"banyan::{role}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {role}: %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("banyan")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(config.http.log_level.upper())


def _map_clock(folder: Path, name: str) -> "memoryview[float]":
    """One shared number: when the child's current step began, or 0 while it waits; or the parent's last beat."""
    with (folder / f"{name}.clock").open("a+b") as file:
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("d")


class Child:
    """A child process's view of the server."""

    def __init__(self, orders: _Orders, lifeline: socket.socket) -> None:
        self.config = orders.config
        self.folder, self._lifeline = Path(orders.folder), lifeline
        self.rank, ranks = orders.rank, orders.config.parallel.node_ranks
        self.number = orders.replica * len(ranks) + orders.rank - ranks.start  # among this machine's ranks
        if orders.role:
            self._inbox = Inbox(self.folder, orders.role)
        self._clock = _map_clock(self.folder, orders.name)

    def outbox(self, role: Role) -> Outbox:
        return Outbox(self.folder, role)

    def ready(self, capacity: Capacity | None = None) -> None:
        """Says that this child is warm, and exempts what it has loaded from garbage collection."""
        gc.freeze()
        self._lifeline.sendall(msgspec.json.encode(_Report(capacity)) + b"\n")

    def receive(self, timeout: float | None) -> list[Any]:
        """The next messages that have arrived, after waiting up to `timeout` seconds for one (None: for ever).

        Call it once a step, busy or not: the time between calls is what /health and the watchdog judge.
        """
        if timeout != 0:
            self._clock[0] = 0.0
            self._inbox.wait(timeout)
        self._clock[0] = time.monotonic()
        return self._inbox.drain(READ_SECONDS)


def _guard_parent(orders: _Orders, lifeline: socket.socket) -> None:
    """Returns when the parent is gone, and kills one whose beat has stopped. One that never beats is left alone."""
    clock, parent = _map_clock(Path(orders.folder), "front"), os.getppid()
    allowed = max(orders.config.scheduler.watchdog_timeout / BEAT_SECONDS, FEWEST_MISSED_BEATS)
    seen, missed = 0.0, 0  # beats are counted, not timed, since this process may have been suspended as well
    while not select.select([lifeline], [], [], BEAT_SECONDS)[0]:
        seen, missed = clock[0], missed + 1 if clock[0] == seen != 0 else 0
        if missed > allowed:
            message = "The HTTP process made no progress for %g s. Its stacks follow."
            logging.getLogger(__name__).error(message, allowed * BEAT_SECONDS)
            dump_stacks(parent)
            os.kill(parent, signal.SIGKILL)
            return


def _run_child() -> None:
    # A terminal or a service manager signals the whole group, and the parent needs its children while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    offer_stacks()
    lifeline = socket.socket(fileno=int(sys.argv[1]))
    lifeline.set_inheritable(False)
    orders = msgspec.json.decode(lifeline.makefile("rb").readline(), type=_Orders)
    enter_role(orders.name, orders.config)

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            if orders.role == "detokenizer":  # one guard is enough, and the scheduler's loop should not be disturbed
                _guard_parent(orders, lifeline)
            lifeline.recv(1)
        shutil.rmtree(orders.folder, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_with_parent, name="lifeline", daemon=True).start()
    try:
        child = Child(orders, lifeline)
        importlib.import_module(orders.module).main(child)
    except StartupError as error:
        lifeline.sendall(msgspec.json.encode(_Report(error=str(error))) + b"\n")
    except BaseException:
        logging.getLogger(__name__).exception("The %s failed.", orders.name)
    os._exit(1)  # a normal exit would wait for threads and for the device


class _Handle:
    """The parent's view of one child."""

    def __init__(self, orders: _Orders) -> None:
        self.role = orders.name
        self._clock = _map_clock(Path(orders.folder), orders.name)
        self._suspended_at: float | None = None
        self.lifeline, theirs = socket.socketpair()
        with theirs:
            program = f"from {__name__} import _run_child; _run_child()"
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self.process = psutil.Process(self.popen.pid)
        self.lifeline.sendall(msgspec.json.encode(orders) + b"\n")

    def read_report(self) -> _Report:
        with contextlib.suppress(OSError), self.lifeline.makefile("rb") as lines:
            if line := lines.readline():
                return msgspec.json.decode(line, type=_Report)
        self.popen.wait()
        return _Report(error=self.death(), died=True)

    def death(self) -> str | None:
        status = self.popen.poll()
        if status is None:
            return None
        if status == -signal.SIGKILL:
            return f"The {self.role} was killed, perhaps because the machine ran out of memory."
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"The {self.role} exited ({cause}). The server's log says why."

    def is_suspended(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.process.status() == psutil.STATUS_STOPPED
        return False

    def seconds_stalled(self) -> float:
        now = time.monotonic()
        self._suspended_at = (self._suspended_at or now) if self.is_suspended() else None
        return now - (self._clock[0] or self._suspended_at or now)


class Processes:
    """The running children. They start loading at once, and exit when this process does, however it ends."""

    def __init__(self, config: Config, children: dict[Role, str] = CHILDREN) -> None:
        check_ranks(config)
        check(config)
        base = tempfile.gettempdir()
        self.folder = Path(
            tempfile.mkdtemp(prefix="banyan-", dir=base if len(base) < _LONGEST_SOCKET_FOLDER else "/tmp")
        )
        self._watchdog_timeout, config = config.scheduler.watchdog_timeout, config.without_keys()
        self._clock = _map_clock(self.folder, "front")
        self.folders = [self.folder, *(self.folder / str(replica) for replica in range(1, config.parallel.dp_size))]
        ranks = config.parallel.node_ranks
        parts: list[tuple[Role | None, str, int]] = [(None, RANK, rank) for rank in ranks if rank]
        parts[:0] = [(role, module, 0) for role, module in children.items() if 0 in ranks]
        self._children = []
        for replica, folder in enumerate(self.folders):  # each has a whole set of sockets
            folder.mkdir(exist_ok=True)
            for role, module, rank in parts:
                self._children.append(_Handle(_Orders(role, module, str(folder), config, replica, rank)))

    def wait_ready(self) -> Capacity:
        """Blocks until every child is warm, and returns the capacity of the smallest replica."""
        if not (capacities := self.wait_warm()):
            raise StartupError("A --node-rank other than 0 takes no requests. Start it with `banyan serve`.")
        return min(capacities, key=lambda capacity: capacity.num_pages)

    def wait_warm(self) -> list[Capacity]:
        """A download may take any time, so only a child that does nothing is late."""
        loading = {child.lifeline: child for child in self._children}
        capacities: list[Capacity] = []
        cpu_times: list[object] = []
        while loading:
            readable, _, _ = select.select(list(loading), [], [], STUCK_LOADING_SECONDS)
            for report in sorted((loading.pop(each).read_report() for each in readable), key=lambda it: it.died):
                if report.error:
                    raise StartupError(report.error)
                capacities += filter(None, [report.capacity])
            if not readable:
                before, cpu_times = cpu_times, [child.process.cpu_times() for child in loading.values()]
                if before == cpu_times:
                    raise StartupError(self._dump_stacks(next(iter(loading.values())), STUCK_LOADING_SECONDS))
        return capacities

    def beat(self) -> None:
        """A server calls this every BEAT_SECONDS from its event loop. If it stops, the watchdog kills this process."""
        if not self._clock[0]:
            offer_stacks()
        self._clock[0] = time.monotonic()

    def is_healthy(self) -> bool:
        limit = min(UNHEALTHY_SECONDS, self._watchdog_timeout)
        return not any(c.death() or c.is_suspended() or c.seconds_stalled() > limit for c in self._children)

    def find_fault(self) -> str | None:
        """Why the server cannot go on, if a child is dead or stuck. Call it a few times a second."""
        for child in sorted(self._children, key=lambda child: child.popen.poll() == 1):  # ranks exit so after another
            if death := child.death():
                return death
            if child.seconds_stalled() > self._watchdog_timeout:
                return (
                    self._dump_stacks(child, self._watchdog_timeout)
                    + " If steps take so long, raise --watchdog-timeout."
                )
        return None

    def _dump_stacks(self, child: _Handle, seconds: float) -> str:
        dump_stacks(child.popen.pid)
        return f"The {child.role} made no progress for {seconds:g} s. Its stacks are in the server's log."

    def stop(self) -> None:
        """Ends the children, and whatever they started. They hold nothing that needs saving."""
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                for process in [child.process, *child.process.children(recursive=True)]:
                    process.kill()
        for child in self._children:
            child.lifeline.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.popen.wait(5)
        shutil.rmtree(self.folder, ignore_errors=True)
