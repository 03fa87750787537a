"""The scheduler as a real process, over its real sockets. The test stands in for the detokenizer."""

import time
from contextlib import ExitStack

import pytest

from banyan.process.ipc import Inbox, Outbox
from banyan.process.launch import Processes
from banyan.protocol.messages import Submit
from banyan.settings.config import Config, SchedulerConfig
from banyan.workers.scheduler_process import QUIET_SECONDS
from scheduler.fake_model import run_alone
from scheduler.scripted_child import FAIL, HANG
from scheduler.simulation import request, text


@pytest.fixture
def start():
    def launch(**settings):
        processes = Processes(Config(scheduler=SchedulerConfig(**settings)), {"scheduler": "scheduler.scripted_child"})
        stack.callback(processes.stop)
        inbox, outbox = Inbox(processes.folder, "detokenizer"), Outbox(processes.folder, "scheduler")
        stack.callback(inbox.close)
        stack.callback(outbox.close)
        processes.wait_ready()
        return processes, inbox, outbox

    with ExitStack() as stack:
        yield launch


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def test_process_serves_logs_retractions_and_then_sleeps(start, capfd):
    processes, inbox, outbox = start()
    requests = [request(id, text(id, 20), 150) for id in range(8)]
    outbox.send(Submit(requests))
    rows = []

    def all_ended():
        rows.extend(row for batch in inbox.drain() for row in batch.rows)
        return sum(row.finish is not None for row in rows) == len(requests)

    eventually(all_ended)
    for source in requests:
        tokens = [token for row in rows if row.id == source.id for token in row.token_ids]
        assert tokens == run_alone(source, 256).tokens
    assert "retracted" in capfd.readouterr().err

    time.sleep(QUIET_SECONDS)
    process = processes._children[0].process

    def sleeps_for_a_second():
        before = process.num_ctx_switches(), process.cpu_times()
        time.sleep(1)
        return before == (process.num_ctx_switches(), process.cpu_times())

    eventually(sleeps_for_a_second)


def test_runner_exception_ends_the_process_and_is_logged(start, capfd):
    processes, _, outbox = start()
    outbox.send(Submit([request(1, FAIL)]))
    assert "The scheduler exited" in eventually(processes.find_fault)
    assert "the device fell off the bus" in capfd.readouterr().err


def test_watchdog_reports_a_stuck_step_and_not_idleness(start, capfd):
    processes, _, outbox = start(watchdog_timeout=1.0)
    time.sleep(1.5)
    assert processes.find_fault() is None
    outbox.send(Submit([request(1, HANG)]))
    assert "made no progress for 1 s" in eventually(processes.find_fault)
    assert "in forward" in capfd.readouterr().err
