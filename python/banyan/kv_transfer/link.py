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
from banyan.protocol.transfer import Available, Cancel, Claim, Done, Fetch, Offer
from banyan.settings.config import Config, StartupError

logger = logging.getLogger(__name__)

Report = Callable[[Available | Done | BaseException], None]


class Link:
    """It is made before the model loads, so that a missing package or a taken port is found at once."""

    def __init__(self, config: Config) -> None:
        if importlib.util.find_spec("nixl") is None:
            raise StartupError("--disaggregation-mode needs NIXL. Install it with `pip install 'banyan-serve[nixl]'`.")
        self._host, self._config = config.http.host, config.transfer
        self._listener = self._listen() if self._config.disaggregation_mode == "prefill" else None
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def open(self, copier: PageCopier, identity: Identity, report: Report) -> None:
        # A decode server's own address says nothing of where its peers are.
        hosts = [self._host] if self._listener else [peer.host for peer in self._config.prefill_servers()]
        agent = Agent(copier, all(map(_is_loopback, hosts)))
        settings = agent, copier.block_pages, identity, self._config.disaggregation_timeout
        self._sender, self._receiver, self._report = Sender(*settings), Receiver(*settings), report
        if self._listener:
            serving = asyncio.start_server(self._sender.accept, sock=self._listener, backlog=socket.SOMAXCONN)
            self._server = self._loop.run_until_complete(serving)
        threading.Thread(target=self._loop.run_forever, name="peers", daemon=True).start()

    def start(self, order: Offer | Claim | Fetch | Cancel) -> None:
        self._loop.call_soon_threadsafe(self._obey, order)

    def _listen(self) -> socket.socket:
        host, port = self._host, self._config.disaggregation_bootstrap_port
        try:
            return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            advice = "Choose another --disaggregation-bootstrap-port."
            raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. {advice}") from error

    def _obey(self, order: Offer | Claim | Fetch | Cancel) -> None:
        match order:
            case Offer():
                self._run(order, self._sender.send(order))
            case Claim():
                self._run(order, self._receiver.receive(order, self._report))
            case Fetch():
                self._receiver.fetch(order)
            case Cancel() if task := self._tasks.get(order.id):
                task.cancel()

    def _run(self, order: Offer | Claim, transfer: Coroutine[Any, Any, None]) -> None:
        self._tasks[order.id] = task = self._loop.create_task(transfer)
        task.add_done_callback(partial(self._end, order))

    def _end(self, order: Offer | Claim, task: asyncio.Task[None]) -> None:
        del self._tasks[order.id]
        if task.cancelled():
            self._report(Done(order.id, Finish("abort")))
        elif (error := task.exception()) is None:
            self._report(Done(order.id))
        elif isinstance(error, TransferError | OSError):
            is_late = isinstance(error, TimeoutError)
            message = "The KV transfer timed out." if is_late else f"The KV transfer failed. {error}"
            logger.warning("Room %s: %r", order.handoff.room, message)
            self._report(Done(order.id, Finish("error", message=message, status=504 if is_late else 502)))
        else:
            self._report(error)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_network(host, strict=False).is_loopback
    except ValueError:
        return host == "localhost"
