"""The HTTP process's life: answer 503 while loading, serve, then drain or fail."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from banyan.api.app import App
from banyan.api.connection import Connection
from banyan.api.openai.batches import tending_data_folder
from banyan.api.service import Service
from banyan.api.traces import tracing
from banyan.process.launch import BEAT_SECONDS, Processes
from banyan.settings.config import Config

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2.0  # for clients to read the errors of their failed requests


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to Lifecycle."""
        yield


def run(config: Config, processes: Processes, listener: socket.socket) -> int:
    """Serves until a signal or a fault, and returns the exit status."""
    # The loop gives up the GIL at every write. A thread that renders a template must hand it back soon.
    sys.setswitchinterval(0.0005)
    with tracing(config.trace) as tracer:
        return uvloop.run(Lifecycle(config, App(config, tracer), processes, listener).run())


class Lifecycle:
    def __init__(self, config: Config, app: App, processes: Processes, listener: socket.socket) -> None:
        self._config = config.without_keys()
        self._processes = processes
        self._listener = listener
        self._app = app
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        settings = uvicorn.Config(
            self._app,
            http=Connection,
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=config.http.timeout_keep_alive,
            ssl_certfile=config.access.ssl_certfile,
            ssl_keyfile=config.access.ssl_keyfile,
        )
        self._server = _Server(settings)

    async def run(self) -> int:
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, None)
        serving = asyncio.create_task(self._server.serve([self._listener]))
        signalled = asyncio.create_task(self._signals.get())
        loading = asyncio.create_task(Service.start(self._config, self._processes))
        try:
            await asyncio.wait([loading, signalled], return_when=asyncio.FIRST_COMPLETED)
            if not loading.done():
                loading.cancel()
                return 0
            self._app.state.service = service = loading.result()
            gc.freeze()
            self._beat()
            if self._config.access.open_admin_routes:
                logger.warning("With --open-admin-routes, whoever may send a request may also replace the weights.")
            logger.info("Serving %s at %s", service.model_name, self._url())
            return await self._serve(service, serving, signalled)
        finally:
            self._server.should_exit = True
            await asyncio.wait([serving], timeout=GRACE_SECONDS)

    def _url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._config.access.ssl_certfile else "http"
        if ":" in host:  # IPv6
            host = f"[{host}]"
        return f"{scheme}://{host}:{port}"

    def _beat(self) -> None:
        self._processes.beat()
        asyncio.get_running_loop().call_later(BEAT_SECONDS, self._beat)

    async def _serve(self, service: Service, serving: asyncio.Task[None], signalled: asyncio.Task[None]) -> int:
        fault = asyncio.create_task(service.manager.watch())
        async with tending_data_folder(service):  # batches are handed back before the drain, for others to resume
            await asyncio.wait([serving, fault, signalled], return_when=asyncio.FIRST_COMPLETED)
            self._app.state.stopping = True
        if signalled.done():
            http = self._config.http
            patience = http.shutdown_delay + http.shutdown_timeout
            logger.info("Stopping. Open requests have %g s to finish, and a second signal ends them now.", patience)
            self._server.config.timeout_lame_duck = http.shutdown_delay  # it serves on, and closes each connection
            self._server.should_exit = True
            signalled_again = asyncio.create_task(self._signals.get())
            await asyncio.wait([serving, fault, signalled_again], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if fault.done():
            logger.error("%s", fault.result())
            return 1
        fault.cancel()
        service.manager.close("The server is shutting down.")
        return 0 if signalled.done() else 1
