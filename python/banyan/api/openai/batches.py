"""/v1/batches, and the endpoints that a batch's lines may call."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from banyan.api.answer import Answer
from banyan.api.body import Body, Json
from banyan.api.endpoint import Endpoint
from banyan.api.long_lists import LongLists
from banyan.api.openai import chat, completions, embeddings
from banyan.api.openai.objects import MONTH_SECONDS, Expiry, check_metadata, page
from banyan.api.openai.responses import routes as responses
from banyan.api.service import Service
from banyan.api.transport import as_request_error, json_response, service_of
from banyan.batches.runner import LineRunner
from banyan.batches.worker import BatchWorker
from banyan.protocol.messages import RequestError
from banyan.storage.batch_record import StoredBatch

LINE_ENDPOINTS: dict[str, Endpoint[Any]] = {
    endpoint.paths[0]: endpoint
    for endpoint in (chat.ENDPOINT, completions.ENDPOINT, responses.ENDPOINT, embeddings.ENDPOINT)
}
_LATER_STATUSES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")

router = APIRouter()


def line_runner(service: Service) -> LineRunner:
    """Answers lines as HTTP would, but in the background, and with enough of them open to fill the engine."""

    async def call(endpoint: Endpoint[Any], body: Json) -> tuple[int, Json]:
        try:
            answer = await endpoint.open(service, body | {"stream": False}, background=True)
            assert isinstance(answer, Answer)
            answer.long_lists = LongLists()
            return 200, await answer.long_lists.fill_fields(await answer.result())
        except Exception as error:
            refusal = as_request_error(error)
            return refusal.status, endpoint.error_body(refusal)

    endpoints = {url: functools.partial(call, endpoint) for url, endpoint in LINE_ENDPOINTS.items()}
    return LineRunner(endpoints, service.manager.max_running_requests)


@contextlib.asynccontextmanager
async def tending_data_folder(service: Service) -> AsyncIterator[None]:
    """Runs the folder's batches and removes what has expired, until the block ends."""
    worker = BatchWorker(service.data, line_runner(service), service.model_name, service.config)
    async with asyncio.TaskGroup() as group:
        tasks = group.create_task(service.data.keep_swept()), group.create_task(worker.run())
        yield
        for task in tasks:
            task.cancel()


def _describe(batch: StoredBatch) -> Json:
    totals = batch.totals
    errors = batch.errors
    if batch.obstacle:
        errors = [{"code": "batch_waiting", "message": batch.obstacle, "param": None, "line": None}]
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": batch.entered.get(status) for status in _LATER_STATUSES},
        "errors": {"object": "list", "data": errors} if errors else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "request_counts": {"total": totals.lines, "completed": totals.completed, "failed": totals.failed},
        "usage": {
            "input_tokens": totals.input_tokens,
            "input_tokens_details": {"cached_tokens": totals.cached_tokens},
            "output_tokens": totals.output_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.input_tokens + totals.output_tokens,
        },
        "metadata": batch.metadata,
    }


class BatchBody(Body):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None


async def create_batch(service: Service, body: BatchBody) -> Json:
    """Starts on the requests in an uploaded JSONL file."""
    if body.endpoint not in LINE_ENDPOINTS:
        raise RequestError(f"`endpoint` must be one of {', '.join(LINE_ENDPOINTS)}.", "endpoint")
    check_metadata(body.metadata)
    expiry = body.output_expires_after
    seconds = expiry.checked("output_expires_after") if expiry else MONTH_SECONDS
    batches = service.data.batches
    return _describe(await batches.add(body.input_file_id, body.endpoint, service.model_name, body.metadata, seconds))


ENDPOINT = Endpoint(("/v1/batches",), BatchBody, create_batch)


@router.get("/v1/batches")
async def list_batches(
    request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """Lists batches, newest first."""
    batches = await service_of(request).data.batches.page(after, limit + 1)
    return json_response(page([_describe(batch) for batch in batches], limit))


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(request: Request, batch_id: str) -> Response:
    """Reports a batch's progress."""
    return json_response(_describe(await service_of(request).data.batches.get(batch_id)))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(request: Request, batch_id: str) -> Response:
    """Stops a batch. The answers that it has so far are kept."""
    return json_response(_describe(await service_of(request).data.batches.cancel(batch_id)))
