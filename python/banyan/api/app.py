"""The FastAPI app. A route with a JSON body joins ENDPOINTS, and any other comes on a router in ROUTERS."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from banyan.api.answer import error_body
from banyan.api.anthropic import routes as anthropic
from banyan.api.endpoint import Endpoint
from banyan.api.native import generate, health, text
from banyan.api.openai import batches, chat, completions, files, models
from banyan.api.openai.responses import routes as responses
from banyan.api.transport import EndpointResponse, json_response
from banyan.messages import RequestError

ENDPOINTS: list[Endpoint[Any]] = [
    chat.ENDPOINT,
    completions.ENDPOINT,
    responses.ENDPOINT,
    batches.ENDPOINT,
    *anthropic.ENDPOINTS,
    generate.ENDPOINT,
    *text.ENDPOINTS,
]
ROUTERS: list[APIRouter] = [health.router, models.router, responses.router, files.router, batches.router]

_SCHEMAS = "#/components/schemas/{model}"


class App(FastAPI):
    """Its routes answer 503 until `state.service` is set."""

    def __init__(self) -> None:
        super().__init__(title="Banyan", docs_url=None, redoc_url=None)  # those pages load scripts from elsewhere
        self.state.service = None
        for endpoint in ENDPOINTS:
            self._add_endpoint(endpoint)
        for router in ROUTERS:
            self.include_router(router)
        for kind in RequestError, HTTPException, RequestValidationError:
            self.add_exception_handler(kind, _refuse)

    def _add_endpoint(self, endpoint: Endpoint[Any]) -> None:
        async def respond(request: Request) -> Response:
            return EndpointResponse(endpoint, request)

        schema = {"$ref": _SCHEMAS.format(model=endpoint.body.__name__)}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        name, description = endpoint.handler.__name__, endpoint.handler.__doc__
        for path in endpoint.paths:
            for method in endpoint.methods:
                self.add_api_route(
                    path, respond, methods=[method], name=name, description=description, openapi_extra=body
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
    response = json_response(error_body(error), error.status)
    response.headers.update(headers or {})
    return response
