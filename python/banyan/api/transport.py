"""An Endpoint over HTTP: the body's limit, server-sent events, and stopping when the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from banyan.api.answer import Answer
from banyan.api.endpoint import Endpoint, PlainText, Result
from banyan.api.exchange import Exchange
from banyan.api.service import Service
from banyan.frontend.metrics import Origin
from banyan.protocol.messages import RequestError

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise RequestError("The model is still loading.", status=503)
    return service


def json_response(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


async def read_pieces(request: Request, limit: int, refusal: RequestError) -> AsyncGenerator[bytes, None]:
    """The body as it arrives. `refusal` is raised as soon as it is known to pass `limit`."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    size = 0
    try:
        async for piece in request.stream():
            if (size := size + len(piece)) > limit:
                raise refusal
            yield piece
    except ClientDisconnect:
        raise RequestError("The connection closed before the body's end.") from None


async def read_body(request: Request, limit: int) -> bytes:
    refusal = f"The body is larger than {limit:,} bytes. Shorten it, or raise --max-body-bytes."
    return b"".join([piece async for piece in read_pieces(request, limit, RequestError(refusal, status=413))])


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed.", exc_info=error)
    return RequestError("The server failed on this request. Its log says why.", status=500)


class EndpointResponse(Response):
    """Does an endpoint's work while it is being sent, since only then can it see the client leave."""

    def __init__(self, endpoint: Endpoint[Any], request: Request) -> None:
        super().__init__()
        self._endpoint, self._request = endpoint, request
        self._streaming = self._wrote = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            service = service_of(self._request)
            content = await read_body(self._request, service.config.http.max_body_bytes)
            data = self._endpoint.fields(content, self._request.query_params)
        except RequestError as error:
            await self._refusal(error)(scope, receive, send)
            return
        work = asyncio.create_task(self._work(service, data, scope, receive, send))
        departure = asyncio.create_task(_departure(receive))
        try:
            tasks = (work, departure)
            while not (await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                wrote, self._wrote = self._wrote, False
                if self._streaming and not wrote:
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
        finally:
            departure.cancel()
            work.cancel()
        if work.done() and not work.cancelled():
            work.result()

    def _refusal(self, error: RequestError) -> Response:
        return json_response(self._endpoint.error_body(error), error.status)

    async def _work(self, service: Service, data: Any, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._endpoint.open(service, data)
            if isinstance(answer, Answer):
                service.manager.check_room()  # again: others came during validation, and no status has been sent yet
                exchange: Exchange = scope["exchange"]
                exchange.reply, answer.reply.origin = answer.reply, Origin(exchange.began, answer.stream)
                if answer.stream:
                    await self._stream(answer, send)
                    return
            response = _respond(await answer.result() if isinstance(answer, Answer) else answer)
        except Exception as error:
            response = self._refusal(as_request_error(error))
        await response(scope, receive, send)

    async def _stream(self, answer: Answer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming, frame, last = True, answer.frame, b""
        try:
            async with aclosing(answer.chunks()) as groups:
                async for chunks in groups:
                    self._wrote = True
                    body = frame(chunks[0]) if len(chunks) == 1 else b"".join(map(frame, chunks))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            last = b"".join(map(frame, answer.failure(as_request_error(error))))
        self._streaming = False
        await send({"type": "http.response.body", "body": last + answer.TERMINATOR})


def _respond(result: Result) -> Response:
    if result is None:
        return Response()
    return Response(result, media_type="text/plain") if isinstance(result, PlainText) else json_response(result)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
