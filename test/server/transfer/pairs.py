"""A prefill server and a decode server, and sglang-router in front of them."""

import contextlib
import itertools
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from operation.support import free_port, running
from serving import Client, Server, wait_until

_rooms = itertools.count(2**63)


def adjacent_free_ports():
    """The first of two, since each rank of a prefill server listens on its own."""
    while True:
        port = free_port()
        with contextlib.suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port + 1)):
            return port


class Pair:
    def __init__(self, model, *flags, prefill_flags=(), decode_flags=()):
        self.port = adjacent_free_ports()
        flags = *flags, "--disaggregation-bootstrap-port", self.port, "--disaggregation-mode"
        self.prefill = Server(model, *flags, "prefill", *prefill_flags, wait=False)
        self.decode = Server(model, *flags, "decode", *decode_flags, wait=False)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for server in [stack.enter_context(server) for server in (self.prefill, self.decode)]:
                server.wait_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def address(self, body, **fields):
        """The body as a router would send it to both."""
        return (
            body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port, "bootstrap_room": next(_rooms)} | fields
        )

    def generate(self, body):
        """The decode server's reply, with no router."""
        body = self.address(body)
        with ThreadPoolExecutor() as pool:
            _, reply = pool.map(lambda server: server.post("/generate", **body), (self.prefill, self.decode))
        return reply

    def wait_idle(self):
        wait_until(lambda: not any(held_tokens(server) for server in (self.prefill, self.decode)))

    @contextlib.contextmanager
    def router(self):
        port = free_port()
        flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        flags += f" --pd-disaggregation --prefill {self.prefill.url} {self.port} --decode {self.decode.url}"
        flags += " --worker-startup-check-interval 1 --log-level warn"
        command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]
        with running(command, f"http://127.0.0.1:{port}/readiness"):
            yield Client(f"http://127.0.0.1:{port}")


def held_tokens(server):
    """Those of waiting prompts, and of pages that cannot be evicted."""
    return server.request("/get_load")[1][0]["num_tokens"]
