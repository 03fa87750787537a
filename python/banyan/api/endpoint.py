"""A route that takes a JSON body, as data. The HTTP app serves it, and anything else may call it directly."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic.fields import FieldInfo
from starlette.datastructures import QueryParams

from banyan.api.access import Access
from banyan.api.answer import Answer, error_body
from banyan.api.body import Body, Json, decode_body, decode_json
from banyan.api.service import Service
from banyan.frontend.lanes import Lane
from banyan.protocol.messages import RequestError

B = TypeVar("B", bound=Body)


class PlainText(str):
    """A result that is sent as it is, and not as JSON."""


Result = Json | list[Any] | str | None  # None is an empty response


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    paths: tuple[str, ...]
    body: type[B]
    handler: Callable[[Service, B], Awaitable[Answer | Result]]  # its docstring describes the route
    methods: tuple[str, ...] = ("POST",)
    error_body: Callable[[RequestError], Json] = error_body
    access: Access = "user"
    needs_body: bool = True  # if not, the fields may be in the query too

    async def fields(self, content: bytes, query: QueryParams, lane: Lane) -> Any:
        """The body's JSON, with the query's fields added where the route takes them."""
        data = await decode_body(content, lane) if content or self.needs_body else {}
        if self.needs_body or not isinstance(data, dict):
            return data
        for name, field in self.body.model_fields.items():
            if name in query:
                data.setdefault(name, _from_query(query, name, field))
        return data

    async def open(self, service: Service, data: Any, *, background: bool = False) -> Answer | Result:
        """Validates the body, or raises RequestError. An Answer has not yet started to generate."""
        service = service.in_background() if background else service
        try:
            body = await service.lane.run_or_inline(self.body.parse, data)
            return await self.handler(service, body)
        except RecursionError:
            raise RequestError("The body is nested too deeply.") from None

    async def call(self, service: Service, data: Any, *, background: bool = False) -> Any:
        """The whole reply, even if the body asks for a stream. Cancelling the call aborts the request."""
        answer = await self.open(service, data, background=background)
        return await answer.result() if isinstance(answer, Answer) else answer


def _from_query(query: QueryParams, name: str, field: FieldInfo) -> Any:
    """A value is plain text or JSON, by its field. A list of words may also be given by repeating its name."""
    text = query[name]
    if isinstance(field.default, str) or field.annotation is str:
        return text
    if isinstance(field.default, list) and text.isidentifier() and text != "null":
        return query.getlist(name)
    return decode_json(text.lower() if field.annotation is bool else text, name)  # Python's clients write True
