"""The thread on which a server talks to its peers. Each transfer is a task, and cancelling one is how it is aborted."""

import asyncio
import importlib.util
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from banyan.kv_transfer.agent import Agent
from banyan.kv_transfer.pages import PageCopier
from banyan.kv_transfer.receiver import Receiver
from banyan.kv_transfer.sender import Sender
from banyan.kv_transfer.wire import Identity, TransferError
from banyan.protocol.messages import Finish
from banyan.protocol.transfer import Available, Cancel, Done, Fetch, ReceiveKV, SendKV
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)

Report = Callable[[Available | Done | BaseException], None]


class Link:
    """Each rank talks to the peer's rank of the same number, which listens that many ports past the bootstrap port."""

    def __init__(self, config: Config, rank: int) -> None:
        if importlib.util.find_spec("nixl") is None:
            raise StartupError("--disaggregation-mode needs NIXL. Install it with `pip install 'banyan-serve[nixl]'`.")
        self._host = config.http.host
        self._config = config.transfer
        self._rank = rank
        self._listener = self._listen() if self._config.disaggregation_mode == "prefill" else None
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def open(self, copier: PageCopier, identity: Identity, report: Report) -> None:
        # A decode server's own address says nothing of where its peers are.
        hosts = [self._host] if self._listener else [peer.host for peer in self._config.prefill_servers()]
        agent = Agent(copier, all(map(_is_loopback, hosts)))
        settings = agent, copier.block_pages, identity, self._config.disaggregation_timeout
        self._sender = Sender(*settings)
        self._receiver = Receiver(*settings, rank=self._rank)
        self._report = report
        if self._listener:
            serving = asyncio.start_server(self._sender.accept, sock=self._listener, backlog=socket.SOMAXCONN)
            self._server = self._loop.run_until_complete(serving)
        threading.Thread(target=self._loop.run_forever, name="peers", daemon=True).start()

    def start(self, transfer: SendKV | ReceiveKV | Fetch | Cancel) -> None:
        self._loop.call_soon_threadsafe(self._start, transfer)

    def _listen(self) -> socket.socket:
        host = self._host
        port = self._config.disaggregation_bootstrap_port + self._rank
        try:
            return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            advice = "Choose another --disaggregation-bootstrap-port."
            raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. {advice}") from error

    def _start(self, transfer: SendKV | ReceiveKV | Fetch | Cancel) -> None:
        match transfer:
            case SendKV():
                self._run(transfer, self._sender.send(transfer))
            case ReceiveKV():
                self._run(transfer, self._receiver.receive(transfer, self._report))
            case Fetch():
                self._receiver.fetch(transfer)
            case Cancel() if task := self._tasks.get(transfer.id):
                task.cancel()

    def _run(self, transfer: SendKV | ReceiveKV, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[transfer.id] = task = self._loop.create_task(work)
        task.add_done_callback(partial(self._end, transfer))

    def _end(self, transfer: SendKV | ReceiveKV, task: asyncio.Task[None]) -> None:
        del self._tasks[transfer.id]
        if task.cancelled():
            self._report(Done(transfer.id, Finish("abort")))
        elif (error := task.exception()) is None:
            self._report(Done(transfer.id))
        elif isinstance(error, TransferError | OSError):
            is_late = isinstance(error, TimeoutError)
            message = "The KV transfer timed out." if is_late else f"The KV transfer failed. {error}"
            logger.warning("Room %s: %r", transfer.handoff.room, message)
            self._report(Done(transfer.id, Finish("error", message=message, status=504 if is_late else 502)))
        else:
            self._report(error)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_network(host, strict=False).is_loopback
    except ValueError:
        return host == "localhost"
