"""What happens around every HTTP request, whatever its route: an id, a count, and a call at its end."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from banyan.chat.reply import Reply

CLIENT_LEFT = 499  # nginx's status for it
_CLIENT_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


@dataclass(slots=True)
class Exchange:
    """One request and its response. A route finds it in `scope["exchange"]`."""

    id: str
    method: str
    path: str
    began: float
    headers: Headers
    status: int = CLIENT_LEFT
    reply: Reply | None = None  # if the route generates


class ExchangeMiddleware:
    """The outermost layer, so that refusals and failures pass through it too."""

    def __init__(
        self, app: ASGIApp, responses: Counter[tuple[str, int]], on_end: Callable[[Exchange], Awaitable[None]]
    ) -> None:
        self._app = app
        self._responses = responses
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = Exchange(
            id=_request_id(scope),
            method=scope["method"],
            path=scope["path"],
            began=time.monotonic(),
            headers=Headers(scope=scope),
        )
        scope["exchange"] = exchange

        def stamp(message: Message) -> Awaitable[None]:  # not a coroutine of its own: every token passes here
            if message["type"] == "http.response.start":
                exchange.status = status = message["status"]
                added = [(b"x-request-id", exchange.id.encode()), *_HEADERS_BY_STATUS.get(status, ())]
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        try:
            await self._app(scope, receive, stamp)
        finally:
            # The label is the route's pattern and never the path, so a client cannot add series to the metrics.
            route = scope["route"].path if "route" in scope else "other"
            self._responses[route, exchange.status] += 1
            await self._on_end(exchange)


def _request_id(scope: Scope) -> str:
    """The client's or the balancer's, if it is plain. It is only a label: the engine has ids of its own."""
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _CLIENT_ID.fullmatch(value):
            return value.decode()
    return secrets.token_hex(16)
