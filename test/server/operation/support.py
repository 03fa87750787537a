"""Scraping a server, and running the programs that stand around one."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving import ROOT, wait_until

DOCKER = ROOT / "docker"
COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 20000, "ignore_eos": True, "stream": True}


def scrape(server):
    """A function that sums the samples with a name and some labels. There must be one."""
    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    return total


def wait_for_metric(server, name, value):
    wait_until(lambda: scrape(server)(name) == value)


def wait_idle(server):
    for name in "banyan:num_live_reqs", "banyan:num_background_reqs", "sglang:num_running_reqs":
        wait_for_metric(server, name, 0)


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    return path or pytest.skip(f"needs {name}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(url):
    with contextlib.suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
        return True
    return False


@contextlib.contextmanager
def running(command, ready_url):
    process = subprocess.Popen(list(map(str, command)))
    try:
        wait_until(lambda: process.poll() is not None or answers(ready_url), 60)
        assert process.poll() is None
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


def pointed_at(name, replicas):
    """A file of docker/, with these replicas' addresses for the compose file's host names."""
    text = (DOCKER / name).read_text()
    for host, replica in zip(("replica-a:30000", "replica-b:30000"), replicas):
        assert host in text
        text = text.replace(host, replica.url.removeprefix("http://"))
    return text
