"""A route that takes a JSON body, as data. The HTTP app serves it, and anything else may call it directly."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from banyan.api.access import Access
from banyan.api.answer import Answer, error_body
from banyan.api.body import Body, Json
from banyan.api.service import Service
from banyan.messages import RequestError

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    paths: tuple[str, ...]
    body: type[B]
    handler: Callable[[Service, B], Awaitable[Answer | Json]]  # its docstring describes the route
    methods: tuple[str, ...] = ("POST",)
    error_body: Callable[[RequestError], Json] = error_body
    access: Access = "user"

    async def open(self, service: Service, data: Any, *, background: bool = False) -> Answer | Json:
        """Validates the body, or raises RequestError. An Answer has not yet started to generate."""
        try:
            return await self.handler(service.in_background() if background else service, self.body.parse(data))
        except RecursionError:
            raise RequestError("The body is nested too deeply.") from None

    async def call(self, service: Service, data: Any, *, background: bool = False) -> Any:
        """The whole reply, even if the body asks for a stream. Cancelling the call aborts the request."""
        answer = await self.open(service, data, background=background)
        return await answer.result() if isinstance(answer, Answer) else answer
