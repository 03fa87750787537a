"""The processes live and die together."""

import signal
import socket
import time
from contextlib import ExitStack

import pytest

from scripted import WAIT
from serving import Server, is_gone, read_events, wait_until

COMPLETIONS = "/v1/completions"
ROLES = ("scheduler", "detokenizer")


def open_stream(server, script):
    response = server.open(COMPLETIONS, {"prompt": f"«{script}»", "stream": True, "max_tokens": 10000})
    assert response.readline().startswith(b"data: ")
    return response


def assert_all_end(server, children, status):
    assert server.popen.wait(10) == status
    wait_until(lambda: all(map(is_gone, children)), 10)


def test_processes_show_their_roles_and_use_no_cpu_when_idle(tiny):
    tiny.post(COMPLETIONS, prompt="Hi", regex="a+")
    assert tiny.process.cmdline()[0] == "banyan::http"
    processes = [tiny.process, *map(tiny.child, ROLES)]
    time.sleep(0.5)
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(2)
    assert all(sum(process.cpu_times()[:2]) - used <= 0.05 for process, used in zip(processes, before))


def test_only_the_scheduler_loads_torch(tiny):
    processes = [tiny.process, *map(tiny.child, ROLES)]
    assert [any("libtorch" in part.path for part in p.memory_maps()) for p in processes] == [False, True, False]


def test_health_answers_behind_a_full_batch_and_departed_clients_free_their_slots(tiny):
    endless = {"prompt": "Hi", "max_tokens": 29000, "ignore_eos": True, "stream": True, "n": 8}
    with ExitStack() as streams:
        running, _queued = (streams.enter_context(tiny.open(COMPLETIONS, endless)) for _ in range(2))
        assert running.readline().startswith(b"data: ")
        assert tiny.request("/health")[0] == 200
    # These would wait behind the 464,000 tokens above, which outlast the test's time limit.
    assert tiny.post(COMPLETIONS, prompt="Hi", n=8, max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("role", ROLES)
def test_death_of_a_child_fails_open_requests_and_ends_the_server(tiny_model, role):
    with Server(tiny_model, scripted=True) as server, open_stream(server, "so" + WAIT) as stream:
        children = list(map(server.child, ROLES))
        server.child(role).kill()
        assert f"The {role} was killed" in read_events(stream)[-1]["error"]["message"]
        assert_all_end(server, children, 1)


def test_suspended_scheduler_is_unhealthy_until_the_watchdog_ends_the_server(tiny_model):
    with (
        Server(tiny_model, "--watchdog-timeout", 2, scripted=True) as server,
        open_stream(server, "so" + WAIT) as stream,
    ):
        children = list(map(server.child, ROLES))
        server.child("scheduler").suspend()
        wait_until(lambda: server.request("/health")[0] == 503)
        assert "--watchdog-timeout" in read_events(stream)[-1]["error"]["message"]
        assert_all_end(server, children, 1)
        assert "scripted.py" in server.log()  # the stack


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)])
def test_signal_to_the_parent_while_loading_ends_the_children(tiny_model, number, status):
    with Server(tiny_model, "--device", "cpu", wait=False) as server:
        children = list(map(server.child, ROLES))
        server.popen.send_signal(number)
        assert_all_end(server, children, status)


def test_sigterm_drains_what_it_can_and_fails_the_rest(tiny_model):
    with Server(tiny_model, "--shutdown-timeout", 4, scripted=True) as server:
        children = list(map(server.child, ROLES))
        with open_stream(server, "x" * 500) as finishing, open_stream(server, "so" + WAIT) as endless:
            server.popen.terminate()
            assert read_events(finishing)[-1]["choices"][0]["finish_reason"] == "stop"
            assert "shutting down" in read_events(endless)[-1]["error"]["message"]
        assert_all_end(server, children, 0)


def assert_one_clear_error(server, hint):
    with server:
        assert server.popen.wait(60) == 1
        assert hint in server.log().splitlines()[-1] and "Traceback" not in server.log()


def test_port_in_use(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_clear_error(Server(tiny_model, "--port", taken.getsockname()[1], wait=False), "--port")


def test_folder_that_is_no_checkpoint(tmp_path):
    assert_one_clear_error(Server(tmp_path, wait=False), "config.json")


def test_fault_found_by_the_scheduler_reaches_the_operator(tiny_model):
    override = '{"model_type": "novel", "architectures": ["NovelForCausalLM"]}'
    assert_one_clear_error(Server(tiny_model, "--hf-overrides", override, wait=False), "ovel")
