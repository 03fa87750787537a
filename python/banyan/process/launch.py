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


class _ChildSpec(msgspec.Struct):
    """What the parent tells a new child, over their lifeline: a socket that closes when either of them ends."""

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
    """A child's answer, once it is warm or has failed."""

    capacity: Capacity | None = None
    error: str | None = None
    died: bool = False  # it exited without a report, perhaps only because another rank failed


def enter_role(role: str, config: Config) -> None:
    """Names this process in `ps` and in the log."""
    setproctitle(f"banyan::{role}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {role}: %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("banyan")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(config.http.log_level.upper())


def _map_clock(folder: Path, name: str) -> "memoryview[float]":
    """One shared number: when the child's current step began, or 0 while it waits; or the parent's last beat."""
    with (folder / f"{name}.clock").open("a+b") as file:
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("d")


class Child:
    """A child process's view of the server."""

    def __init__(self, spec: _ChildSpec, lifeline: socket.socket) -> None:
        self.config = spec.config
        self.folder = Path(spec.folder)
        self._lifeline = lifeline
        self.rank = spec.rank
        ranks = spec.config.parallel.node_ranks
        self.local_rank = spec.replica * len(ranks) + spec.rank - ranks.start  # among all ranks of this machine
        if spec.role:
            self._inbox = Inbox(self.folder, spec.role)
        self._clock = _map_clock(self.folder, spec.name)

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


def _watch_parent(spec: _ChildSpec, lifeline: socket.socket) -> None:
    """Returns when the parent is gone, and kills a parent whose heartbeat has stopped.

    A parent that has never beaten, such as a program that embeds the Engine, is left alone.
    """
    clock = _map_clock(Path(spec.folder), "front")
    parent = os.getppid()
    allowed = max(spec.config.scheduler.watchdog_timeout / BEAT_SECONDS, FEWEST_MISSED_BEATS)
    last_beat = 0.0
    missed = 0  # beats are counted, not timed, since this process may have been suspended as well
    while not select.select([lifeline], [], [], BEAT_SECONDS)[0]:
        beat = clock[0]
        has_stalled = beat != 0 and beat == last_beat
        missed = missed + 1 if has_stalled else 0
        last_beat = beat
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
    spec = msgspec.json.decode(lifeline.makefile("rb").readline(), type=_ChildSpec)
    enter_role(spec.name, spec.config)

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            if spec.role == "detokenizer":  # one watcher is enough, and the scheduler's loop should not be disturbed
                _watch_parent(spec, lifeline)
            lifeline.recv(1)
        shutil.rmtree(spec.folder, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_with_parent, name="lifeline", daemon=True).start()
    try:
        child = Child(spec, lifeline)
        importlib.import_module(spec.module).main(child)
    except StartupError as error:
        lifeline.sendall(msgspec.json.encode(_Report(error=str(error))) + b"\n")
    except BaseException:
        logging.getLogger(__name__).exception("The %s failed.", spec.name)
    os._exit(1)  # a normal exit would wait for threads and for the device


class _Handle:
    """The parent's view of one child."""

    def __init__(self, spec: _ChildSpec) -> None:
        self.role = spec.name
        self._clock = _map_clock(Path(spec.folder), spec.name)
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
        self.lifeline.sendall(msgspec.json.encode(spec) + b"\n")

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
        """How long the child has been in its current step, or else suspended. It is 0 while the child waits."""
        now = time.monotonic()
        if not self.is_suspended():
            self._suspended_at = None
        elif self._suspended_at is None:
            self._suspended_at = now
        stalled_since = self._clock[0] or self._suspended_at or now
        return now - stalled_since

    def is_unhealthy(self, stall_limit: float) -> bool:
        return self.death() is not None or self.is_suspended() or self.seconds_stalled() > stall_limit


class Processes:
    """The running children. They start loading at once, and exit when this process does, however it ends."""

    def __init__(self, config: Config, children: dict[Role, str] = CHILDREN) -> None:
        check_ranks(config)
        check(config)
        base = tempfile.gettempdir()
        if len(base) >= _LONGEST_SOCKET_FOLDER:
            base = "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="banyan-", dir=base))
        self._watchdog_timeout = config.scheduler.watchdog_timeout
        self._clock = _map_clock(self.folder, "front")
        # Each replica has a folder with a whole set of sockets.
        self.folders = [self.folder]
        self.folders += [self.folder / str(replica) for replica in range(1, config.parallel.dp_size)]
        config = config.without_keys()
        self._children = []
        for replica, folder in enumerate(self.folders):
            folder.mkdir(exist_ok=True)
            for rank in config.parallel.node_ranks:
                modules = children.items() if rank == 0 else [(None, RANK)]
                for role, module in modules:
                    spec = _ChildSpec(role, module, str(folder), config, replica=replica, rank=rank)
                    self._children.append(_Handle(spec))

    def wait_ready(self) -> Capacity:
        """Blocks until every child is warm, and returns the capacity of the smallest replica."""
        capacities = self.wait_warm()
        if not capacities:
            raise StartupError("A --node-rank other than 0 takes no requests. Start it with `banyan serve`.")
        return min(capacities, key=lambda capacity: capacity.num_pages)

    def wait_warm(self) -> list[Capacity]:
        """Blocks until every child is warm. A download may take any time, so only children that use no CPU are late."""
        loading = {child.lifeline: child for child in self._children}
        capacities: list[Capacity] = []
        last_cpu_times: list[object] = []
        while loading:
            readable, _, _ = select.select(list(loading), [], [], STUCK_LOADING_SECONDS)
            reports = [loading.pop(lifeline).read_report() for lifeline in readable]
            for report in sorted(reports, key=lambda report: report.died):  # an error that names its cause goes first
                if report.error:
                    raise StartupError(report.error)
                if report.capacity:
                    capacities.append(report.capacity)
            if not readable:
                waiting = list(loading.values())
                cpu_times: list[object] = [child.process.cpu_times() for child in waiting]
                if cpu_times == last_cpu_times:
                    raise StartupError(self._dump_stacks(waiting[0], STUCK_LOADING_SECONDS))
                last_cpu_times = cpu_times
        return capacities

    def beat(self) -> None:
        """A server calls this every BEAT_SECONDS from its event loop. If it stops, the watchdog kills this process."""
        if not self._clock[0]:
            offer_stacks()
        self._clock[0] = time.monotonic()

    def is_healthy(self) -> bool:
        limit = min(UNHEALTHY_SECONDS, self._watchdog_timeout)
        return not any(child.is_unhealthy(limit) for child in self._children)

    def find_fault(self) -> str | None:
        """Why the server cannot go on, if a child is dead or stuck. Call it a few times a second."""
        # A rank exits with status 1 when another is lost, so any other death is more likely the cause.
        for child in sorted(self._children, key=lambda child: child.popen.poll() == 1):
            if death := child.death():
                return death
            if child.seconds_stalled() > self._watchdog_timeout:
                stalled = self._dump_stacks(child, self._watchdog_timeout)
                return f"{stalled} If steps take so long, raise --watchdog-timeout."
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
