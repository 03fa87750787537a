"""The stacks that a watchdog asks for, of a process with a busy main thread and others that wake often."""

import signal
import sys
from subprocess import PIPE, Popen

import psutil
import pytest

from banyan.process.stacks import dump_stacks
from serving import wait_until

PROGRAM = """
import threading, time
from banyan.process.stacks import offer_stacks

def descend(depth):
    return descend(depth - 1) if depth else 0

def helper():
    while True:
        time.sleep(0.001)

def main_loop():
    print(flush=True)
    while True:
        descend(20)

offer_stacks()
for _ in range(8):
    threading.Thread(target=helper, daemon=True).start()
main_loop()
"""


@pytest.mark.parametrize("suspended", [False, True, True, True])
def test_main_thread_writes_its_own_stack_and_then_all(suspended, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as file, Popen([sys.executable, "-c", PROGRAM], stdout=PIPE, stderr=file) as child:
        try:
            child.stdout.readline()
            if suspended:
                child.send_signal(signal.SIGSTOP)
                wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, 10)
            dump_stacks(child.pid)
            wait_until(lambda: log.read_text().count("in <module>") == 2, 10)
        finally:
            child.kill()
    first, *others, current = log.read_text().replace("Current thread", "Thread").split("Thread 0x")
    assert "in main_loop" in first and "in main_loop" in current
    assert ["in helper" in stack for stack in others] == [True] * 8
    assert "in main_loop" in log.read_text().partition("Current thread")[2].partition("Thread 0x")[0]
