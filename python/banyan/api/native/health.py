"""Probes."""

from fastapi import APIRouter, Request, Response

from banyan.api.transport import service_of
from banyan.messages import RequestError

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while the scheduler and the detokenizer make progress. It never waits behind requests."""
    if not service_of(request).manager.is_healthy():
        raise RequestError("The engine is not making progress.", status=503)
    return Response()
