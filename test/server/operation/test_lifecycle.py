"""Draining, hung processes and long-lived connections. test/server/e2e/test_processes.py has the deaths of children."""

import http.client
import json
import signal
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from operation.support import COMPLETIONS, scrape, wait_idle
from scripted import FAIL, WAIT
from serving import Server, is_gone, read_events, wait_until

PROBES = ("/health", "/health_generate", "/ready")
NAME = 'a "model" \\'


def connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)


def get(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    return response


@pytest.fixture(scope="module")
def server(script_model):
    with Server(script_model, "--timeout-keep-alive", 1, scripted=True) as server:
        yield server


@pytest.mark.parametrize("role", ["scheduler", "detokenizer"])
def test_probes_fail_while_a_child_is_suspended(server, role):
    server.child(role).suspend()
    wait_until(lambda: server.request("/health")[0] == 503)
    assert [server.request(path)[0] for path in PROBES] == [503] * 3
    server.child(role).resume()
    assert [server.request(path)[0] for path in PROBES] == [200] * 3


def test_health_generate_has_an_idle_engine_generate(server):
    before = server.log().count("Took ['background']")
    assert server.request("/health_generate")[0] == 200
    assert server.log().count("Took ['background']") == before + 1


def test_failed_request_is_counted(server):
    assert server.request(COMPLETIONS, {"prompt": f"«so{FAIL}»"})[0] == 500
    assert scrape(server)("banyan:num_failed_requests_total") == 1


def test_client_that_never_reads_is_dropped_and_its_request_aborted(server):
    wait_idle(server)
    before = scrape(server)("sglang:num_aborted_requests_total")
    body = json.dumps({"prompt": f"«{'x' * 300}{WAIT}»", "stream": True, "max_tokens": 1000}).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", urlsplit(server.url).port))
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: scrape(server)("sglang:num_aborted_requests_total") == before + 1)


def test_refused_body_is_drained_only_for_a_while(server):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (1 << 50)

    def is_cut_off():
        try:
            client.sendall(bytes(1000))
        except ConnectionError:
            return True

    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 20) as client:
        client.sendall(head + bytes(8 << 20))
        with client.makefile("rb") as response:
            assert response.read().startswith(b"HTTP/1.1 413")
        wait_until(is_cut_off)


def test_client_that_falls_silent_at_any_point_is_dropped_but_a_silent_reply_is_not(server):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n"
    with server.open(COMPLETIONS, {"prompt": f"«so{WAIT}»", "stream": True}), ExitStack() as stack:
        address = "127.0.0.1", urlsplit(server.url).port
        clients = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)]
        for client, sent in zip(clients, [b"", head[:30], head + b"{"]):
            client.sendall(sent)
        assert [client.recv(1) for client in clients] == [b""] * 3
        assert scrape(server)("banyan:num_live_reqs") == 1


def test_headers_without_end_are_refused(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 20) as client:
        with pytest.raises(ConnectionError):
            client.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"x" * (32 << 20))
        assert b"headers are too large" in client.recv(1000)
    with server.open("/health", headers={"X-Long": "x" * 60_000}) as response:
        assert response.status == 200


def test_during_the_shutdown_delay_probes_fail_and_requests_are_served(script_model):
    with Server(script_model, "--shutdown-delay", 3, "--served-model-name", NAME, scripted=True) as server:
        assert scrape(server)("sglang:num_running_reqs", model_name=NAME) == 0  # a label stays text
        kept = connect(server)
        assert get(kept, "/ready").status == 200
        server.popen.terminate()
        wait_until(lambda: get(kept, "/ready").getheader("connection") == "close")
        assert [server.request(path)[0] for path in PROBES] == [503] * 3
        assert server.post(COMPLETIONS, prompt="«late»")["choices"][0]["text"] == "late"
        assert server.popen.wait(15) == 0


@pytest.mark.parametrize(("role", "status"), [("detokenizer", 1), ("http", -signal.SIGKILL)])
def test_watchdog_ends_a_suspended_process_with_its_stacks(script_model, role, status):
    with Server(script_model, "--watchdog-timeout", 2, scripted=True) as server:
        children = [server.child("scheduler"), server.child("detokenizer")]
        with server.open(COMPLETIONS, {"prompt": f"«so{WAIT}»", "stream": True}) as stream:
            (server.process if role == "http" else server.child(role)).suspend()
            if role == "http":
                with pytest.raises(http.client.IncompleteRead):
                    stream.read()
            else:
                assert "no progress" in read_events(stream)[-1]["error"]["message"]
        assert server.popen.wait(15) == status
        wait_until(lambda: all(map(is_gone, children)), 10)
        assert f"{'lifecycle' if role == 'http' else role}.py" in server.log()


@pytest.mark.slow
def test_idle_connection_outlives_a_balancers_minute(script_model):
    with Server(script_model, scripted=True) as server:
        connection = connect(server)
        get(connection, "/health")
        first = connection.sock
        time.sleep(65)
        assert get(connection, "/health").status == 200 and connection.sock is first
