"""Starts the real server, as a user does, on a free loopback port."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_FOLDERS = "python", "sgl-kernel", "test", "test/support", "test/unit", "test/server"  # as in pyproject.toml
_PATHS = [*(str(ROOT / name) for name in _FOLDERS), os.environ.get("PYTHONPATH")]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}  # for a child process
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, seconds=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


class Client:
    """Calls a server, or a balancer in front of some."""

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __init__(self, url):
        self.url = url

    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=120)

    def open(self, path, body=None, method=None, headers=None):
        """The response, whatever its status. A body is bytes, or anything that JSON can hold."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return self.opener.open(request, timeout=120)
        except urllib.error.HTTPError as response:
            return response

    def request(self, path, body=None, method=None):
        """The status and the JSON."""
        with self.open(path, body, method) as response:
            return response.status, json.loads(response.read() or "null")

    def post(self, path, **body):
        status, reply = self.request(path, body)
        assert status == 200, reply
        return reply

    def stream(self, path, **body):
        """The chunks of a stream that ends as it should."""
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return read_events(response)


class Server(Client):
    """`with Server(model, *flags) as server:` waits until it is ready, and ends its processes afterwards.

    With `scripted`, the scheduler process is test/support/scripted.py, which says what each prompt tells it to.
    """

    def __init__(self, model, *flags, wait=True, scripted=False):
        self.model, self.url, self._wait = str(model), None, wait
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "server.log")
        self._children = {}
        environment = ENVIRONMENT | {"XDG_DATA_HOME": self._folder.name}
        module = "scripted" if scripted else "server"
        command = [sys.executable, "-m", module, "--model-path", self.model, "--port", "0", *map(str, flags)]
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.process = psutil.Process(self.popen.pid)

    def __enter__(self):
        try:
            if self._wait:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        processes = list(self._children.values())
        with contextlib.suppress(psutil.Error):
            processes += self.process.children(recursive=True)
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        for process in [self.process, *processes]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.wait()
        print(self.log()[-5000:])  # pytest shows it beside a failure
        self._folder.cleanup()

    def wait_ready(self):
        def address():
            assert self.popen.poll() is None, self.log()
            return re.search(r"Serving .* at (https?://\S+)\n", self.log())

        self.url = wait_until(address, 280)[1]

    def log(self):
        return self._log.read_text(errors="replace")

    def child(self, role):
        """The process that shows this role in `ps`."""

        def find():
            return next((c for c in self.process.children() if f"banyan::{role}" in c.cmdline()[:1]), None)

        if role not in self._children:
            self._children[role] = wait_until(find)
        return self._children[role]


def read_events(response):
    *events, last = [line[6:] for line in response if line.startswith(b"data: ")]
    assert last == b"[DONE]\n"
    return [json.loads(event) for event in events]
