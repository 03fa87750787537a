"""Makes a stuck process write its Python stacks to the log, whoever holds the GIL."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import time

# Each signal, and whether it shows every thread. Reading the frames of a thread that is running can crash the process.
# So the main thread takes the signals itself, and its own stack is written before the others are tried.
_ALL_THREADS = {signal.SIGUSR2: False, signal.SIGUSR1: True}
_SECONDS_TO_WRITE = 0.25


def offer_stacks() -> None:
    for number, all_threads in _ALL_THREADS.items():
        faulthandler.register(number, all_threads=all_threads)


def dump_stacks(pid: int) -> None:
    """For a process that has called `offer_stacks`, and is about to be ended. A suspended one is resumed."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # from glibc 2.30; `kill` reaches whichever thread wakes first
    with contextlib.suppress(ProcessLookupError):
        for number in _ALL_THREADS:
            if tgkill:
                tgkill(pid, pid, number)
            else:
                os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)
            time.sleep(_SECONDS_TO_WRITE)
