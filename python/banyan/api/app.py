"""The FastAPI app. A route with a JSON body joins ENDPOINTS, and any other comes on a router in ROUTERS."""

from collections import Counter
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from opentelemetry.trace import Tracer
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from banyan.api import health, metrics, page
from banyan.api.access import Keys, is_public, needs
from banyan.api.answer import error_body
from banyan.api.anthropic import routes as anthropic
from banyan.api.endpoint import Endpoint
from banyan.api.exchange import Exchange, ExchangeMiddleware
from banyan.api.native import (
    adapters,
    control,
    encode,
    generate,
    info,
    rerank,
    score,
    sessions,
    text,
    vllm_names,
    weights,
)
from banyan.api.openai import batches, chat, completions, embeddings, files, models
from banyan.api.openai.responses import conversations
from banyan.api.openai.responses import routes as responses
from banyan.api.request_log import log_request
from banyan.api.traces import write_span
from banyan.api.transport import EndpointResponse, json_response
from banyan.protocol.messages import RequestError
from banyan.settings.config import Config

ENDPOINTS: list[Endpoint[Any]] = [
    chat.ENDPOINT,
    completions.ENDPOINT,
    embeddings.ENDPOINT,
    *responses.ENDPOINTS,
    conversations.ENDPOINT,
    batches.ENDPOINT,
    *anthropic.ENDPOINTS,
    generate.ENDPOINT,
    score.ENDPOINT,
    *encode.ENDPOINTS,
    *rerank.ENDPOINTS,
    *sessions.ENDPOINTS,
    *control.ENDPOINTS,
    *vllm_names.ENDPOINTS,
    *adapters.ENDPOINTS,
    *weights.ENDPOINTS,
    *text.ENDPOINTS,
]
ROUTERS: list[APIRouter] = [
    health.router,
    metrics.router,
    page.router,
    info.router,
    models.router,
    responses.router,
    conversations.router,
    files.router,
    batches.router,
]

_ERROR_FORMATS = {path: endpoint.error_body for endpoint in ENDPOINTS for path in endpoint.paths}
_SCHEMAS = "#/components/schemas/{model}"


class App(FastAPI):
    """Its routes answer 503 until `state.service` is set."""

    def __init__(self, config: Config, tracer: Tracer | None = None) -> None:
        super().__init__(title="Banyan", docs_url=None, redoc_url=None)  # those pages load scripts from elsewhere
        self.state.service = None
        self.state.keys = Keys(config.access)
        self.state.stopping = False
        self.state.probe = None  # the task of /health_generate
        self.state.responses = Counter()  # by route and status
        self._config = config.without_keys()
        self._tracer = tracer
        self._prefix = (config.http.root_path or "").rstrip("/")
        if self._prefix:
            self.servers = [{"url": self._prefix}]
        for endpoint in ENDPOINTS:
            self._add_endpoint(endpoint)
        for router in ROUTERS:
            self.include_router(router)
        for kind in RequestError, HTTPException, RequestValidationError:
            self.add_exception_handler(kind, _refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """--root-path comes off first, so that keys, logs and routes all see one path."""
        if self._prefix and scope.get("path", "").startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        routes = super().build_middleware_stack()

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            """The key is checked ahead of routing, so no route can be added without it."""
            respond = routes
            if scope["type"] == "http" and not is_public(scope["path"]):
                try:
                    self.state.keys.check(Headers(scope=scope), "user")
                except RequestError as error:
                    respond = await _refuse(Request(scope), error)
            await respond(scope, receive, send)

        app: ASGIApp = guarded
        if origins := self._config.access.allowed_origins:
            listed = [origin.strip("[]\"' /") for origin in origins.split(",")]  # vLLM's JSON list reads the same
            app = CORSMiddleware(
                app,
                allow_origins=listed,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "retry-after"],
            )
        return ExchangeMiddleware(app, self.state.responses, self._record)

    async def _record(self, exchange: Exchange) -> None:
        if self._tracer:
            write_span(self._tracer, exchange, self.state.service)
        if self._config.http.log_requests:
            await log_request(exchange, self.state.service)

    def _add_endpoint(self, endpoint: Endpoint[Any]) -> None:
        async def respond(request: Request) -> Response:
            return EndpointResponse(endpoint, request)

        schema = {"$ref": _SCHEMAS.format(model=endpoint.body.__name__)}
        body = {"requestBody": {"required": endpoint.needs_body, "content": {"application/json": {"schema": schema}}}}
        about: dict[str, Any] = {"name": endpoint.handler.__name__, "description": endpoint.handler.__doc__}
        for path in endpoint.paths:
            for method in endpoint.methods:
                self.add_api_route(
                    path, respond, methods=[method], dependencies=needs(endpoint.access), openapi_extra=body, **about
                )

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _, bodies = models_json_schema([(e.body, "validation") for e in ENDPOINTS], ref_template=_SCHEMAS)
        document.setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
        return document


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = RequestError(f"`{fault['loc'][-1]}`: {fault['msg']}.", str(fault["loc"][-1]))
    assert isinstance(error, RequestError)
    format_error = _ERROR_FORMATS.get(request.scope["path"], error_body)
    response = json_response(format_error(error), error.status)
    response.headers.update(headers or {})
    return response
