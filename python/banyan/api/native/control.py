"""Routes that steer the running engine."""

from typing import Any

from banyan.api.body import Body
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.messages import RequestError


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False


async def abort_request(service: Service, body: AbortBody) -> None:
    """Ends the requests whose id is exactly `rid`, or all but those of batches. Their callers get what they have."""
    if not (body.rid or body.abort_all):
        raise RequestError("Send `rid`, or `abort_all`.", "rid")
    service.manager.abort(None if body.abort_all else body.rid)


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/abort_request",), AbortBody, abort_request, access="operator"),
]
