"""An Endpoint over HTTP: the body's limit, server-sent events, and stopping when the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from banyan.api.answer import Answer
from banyan.api.endpoint import Endpoint, PlainText, Result
from banyan.api.exchange import Exchange
from banyan.api.long_lists import LongLists
from banyan.api.service import Service
from banyan.frontend.lanes import lane_for, weigh
from banyan.frontend.metrics import CallStats
from banyan.protocol.messages import RequestError

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
JSON = "application/json"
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
    return Response(orjson.dumps(content), status, media_type=JSON)


async def read_pieces(request: Request, limit: int, refusal: RequestError) -> AsyncGenerator[bytes, None]:
    """The body as it arrives. `refusal` is raised as soon as it is known to pass `limit`."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    size = 0
    try:
        async for piece in request.stream():
            size += len(piece)
            if size > limit:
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
        self._endpoint = endpoint
        self._request = request
        self._between_events = False  # whether a stream has begun, and a keep-alive comment may be sent now
        self._wrote = False  # since the last look at the keep-alive clock

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            service = service_of(self._request)
            content = await read_body(self._request, service.config.http.max_body_bytes)
        except RequestError as error:
            await self._refusal(error)(scope, receive, send)
            return
        work = asyncio.create_task(self._work(service, content, scope, receive, send))
        del content  # the work lets go of it once it is parsed
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await self._keep_alive_until_first([work, disconnect], send)
        finally:
            disconnect.cancel()
            work.cancel()
        if work.done() and not work.cancelled():
            work.result()

    async def _keep_alive_until_first(self, tasks: list[asyncio.Task[None]], send: Send) -> None:
        """Waits for one of the tasks. A silent stream gets comments meanwhile, so that no proxy closes it."""
        while True:
            done, _ = await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return
            was_silent = not self._wrote
            self._wrote = False
            if self._between_events and was_silent:
                await send(_body_part(b": keep-alive\n\n"))

    def _refusal(self, error: RequestError) -> Response:
        return json_response(self._endpoint.error_body(error), error.status)

    async def _work(self, service: Service, content: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            service = service.in_lane(lane_for(weigh(content)))
            with service.lane.holding_body():
                data = await self._endpoint.fields(content, self._request.query_params, service.lane)
                del content
                answer = await self._endpoint.open(service, data)
                del data
            if isinstance(answer, Answer):
                # The queue is checked again, since others may have filled it during validation.
                service.manager.check_queue()
                exchange: Exchange = scope["exchange"]
                exchange.reply = answer.reply
                answer.reply.stats = CallStats(began=exchange.began, streamed=answer.stream)
                answer.long_lists = long_lists = LongLists()
                if answer.stream:
                    await self._stream(answer, long_lists, send)
                    return
                text = orjson.dumps(await answer.result())
                response = (
                    _ChunkedJson(long_lists.fill(text)) if long_lists.pending else Response(text, media_type=JSON)
                )
            else:
                response = _respond(answer)
        except Exception as error:
            response = self._refusal(as_request_error(error))
        await response(scope, receive, send)

    async def _stream(self, answer: Answer, long_lists: LongLists, send: Send) -> None:
        """Raises only what refuses the request before the response has begun."""
        frame = answer.frame
        failure = b""
        async with aclosing(answer.chunks()) as groups:
            opening = b"".join(map(frame, await anext(groups)))
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._between_events = True
            try:
                if opening:
                    await send(_body_part(opening))
                async for chunks in groups:
                    self._wrote = True
                    body = frame(chunks[0]) if len(chunks) == 1 else b"".join(map(frame, chunks))
                    if long_lists.pending:
                        self._between_events = False  # a comment may not come in the middle of an event
                        await _send_pieces(long_lists.fill(body), send)
                        self._between_events = True
                    else:
                        await send(_body_part(body))
            except Exception as error:
                failure = b"".join(map(frame, answer.failure(as_request_error(error))))
            self._between_events = False
        await send({"type": "http.response.body", "body": failure + answer.TERMINATOR})


class _ChunkedJson(Response):
    """JSON that is written as the client reads it."""

    def __init__(self, pieces: AsyncGenerator[bytes, None]) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", JSON.encode())]})
        await _send_pieces(self._pieces, send)
        await send({"type": "http.response.body"})


def _body_part(content: bytes) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": True}


async def _send_pieces(pieces: AsyncGenerator[bytes, None], send: Send) -> None:
    async with aclosing(pieces):
        async for piece in pieces:
            await send(_body_part(piece))


def _respond(result: Result) -> Response:
    if result is None:
        return Response()
    return Response(result, media_type="text/plain") if isinstance(result, PlainText) else json_response(result)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
