"""Two replicas behind nginx with docker/nginx.conf, and behind sglang-router."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from operation.support import COMPLETIONS, free_port, pointed_at, program, running, scrape
from scripted import WAIT
from serving import Client, Server, wait_until

# As docs/deployment.md gives them.
ROUTER_FLAGS = "--health-check-interval-secs 1 --health-failure-threshold 1 --disable-circuit-breaker"


@contextlib.contextmanager
def nginx(replicas, folder):
    port = free_port()
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    text = pointed_at("nginx.conf", replicas).replace("listen 8080", f"listen 127.0.0.1:{port}")
    (folder / "nginx.conf").write_text(text.replace("\nhttp {", "\nhttp { access_log off;" + paths))
    command = [program("nginx"), "-c", folder / "nginx.conf", "-e", "stderr", "-g", f"daemon off; pid {folder}/pid;"]
    subprocess.run([*command, "-t"], check=True)
    with running(command, f"http://127.0.0.1:{port}/ready"):
        yield Client(f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def router(replicas, _):
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    flags += f" --policy round_robin --worker-startup-check-interval 1 --log-level warn {ROUTER_FLAGS} --worker-urls"
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split(), *(r.url for r in replicas)]
    with running(command, f"http://127.0.0.1:{port}/readiness"):
        client = Client(f"http://127.0.0.1:{port}")
        wait_until(lambda: client.request("/readiness")[1]["healthy_workers"] == 2)
        yield client


@pytest.fixture(scope="module")
def replicas(script_model, tmp_path_factory):
    flags = ("--file-storage-path", tmp_path_factory.mktemp("data"))
    first, second = (Server(script_model, *flags, scripted=True) for _ in range(2))
    with first, second:
        yield first, second


# The router notices that a client has left only when it next writes, which here is a keep-alive.
@pytest.mark.parametrize("balancer", [nginx, pytest.param(router, marks=pytest.mark.slow)])
def test_tokens_arrive_while_the_reply_is_open_and_leaving_aborts_it(replicas, balancer, tmp_path):
    script = f"«x{WAIT}»"  # one token and then silence, which a buffer would never pass on
    bodies = {
        COMPLETIONS: {"prompt": script},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": script}]},
        "/generate": {"text": script},
    }
    with balancer(replicas, tmp_path) as client:
        for path, body in bodies.items():
            with client.open(path, body | {"model": replicas[0].model, "stream": True}) as response:
                assert response.status == 200 and any(b'"x"' in line for line in response)
                assert sum(scrape(replica)("banyan:num_live_reqs") for replica in replicas) == 1
            wait_until(lambda: not any(scrape(replica)("banyan:num_live_reqs") for replica in replicas))


def test_responses_and_batches_work_whichever_replica_nginx_picks(replicas, tmp_path):
    with nginx(replicas, tmp_path) as balancer:
        client, previous = balancer.openai(), None
        for turn in range(6):
            previous = client.responses.create(model="", input=f"«turn {turn}»", previous_response_id=previous).id
        assert len(client.responses.input_items.list(previous).data) == 11

        line = {"method": "POST", "url": COMPLETIONS}
        lines = [json.dumps(line | {"custom_id": str(i), "body": {"prompt": f"«{i}»"}}) for i in range(20)]
        file = client.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h")
        output_id = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
        for _ in range(4):
            answers = map(json.loads, client.files.content(output_id).text.splitlines())
            texts = {answer["custom_id"]: answer["response"]["body"]["choices"][0]["text"] for answer in answers}
            assert texts == {str(i): str(i) for i in range(20)}
    for route in "/v1/responses", "/v1/files/{file_id}/content":
        assert all(scrape(replica)("banyan:http_responses_total", route=route, status="200") for replica in replicas)


@pytest.mark.slow
@pytest.mark.parametrize("balancer", [nginx, router])
def test_rolling_restart_under_load_loses_no_request(tiny_model, balancer, tmp_path):
    def start(port):
        flags = ("--device", "cpu", "--max-total-tokens", 8192, "--shutdown-delay", 2, "--port", port)
        return stack.enter_context(Server(tiny_model, *flags))

    def keep_asking(streams):
        body, count = {"model": str(tiny_model), "prompt": "The tide", "max_tokens": 20, "ignore_eos": True}, 0
        while not done.is_set():
            if streams:
                reply = client.stream(COMPLETIONS, **body, stream_options={"include_usage": True})[-1]
            else:
                reply = client.post(COMPLETIONS, **body)
            assert reply["usage"]["completion_tokens"] == 20
            count += 1
        return count

    def wait_for_work(replica):
        wait_until(lambda: scrape(replica)("sglang:num_requests_total") >= 30 or any(c.done() for c in clients), 60)

    with contextlib.ExitStack() as stack:
        ports, done = [free_port(), free_port()], threading.Event()
        replicas = [start(port) for port in ports]
        client = stack.enter_context(balancer(replicas, tmp_path))
        with ThreadPoolExecutor(8) as threads:
            clients = [threads.submit(keep_asking, index % 2) for index in range(8)]
            try:
                for replica, port in zip(replicas, ports):
                    wait_for_work(replica)
                    replica.popen.terminate()
                    assert replica.popen.wait(30) == 0
                    wait_for_work(start(port))
            finally:
                done.set()
        print(f"{balancer.__name__}: {sum(asking.result() for asking in clients)} requests, all whole")
