"""Probes. None of them waits behind requests, so a full queue is healthy and a stuck process is not."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from banyan.api.service import Service
from banyan.api.transport import service_of
from banyan.chat.reply import Reply
from banyan.frontend.job import POOLED, Job, Options, SamplingOptions
from banyan.protocol.messages import RequestError

PROBE_SECONDS = 20.0
POLL_SECONDS = 0.1
_PROBE = Job([0], Options(SamplingOptions(seed=0), max_tokens=1))  # seeded, so it draws nothing from --random-seed

router = APIRouter()


def _healthy_service(request: Request) -> Service:
    service = service_of(request)
    if request.app.state.stopping:
        raise RequestError("The server is shutting down.", status=503)
    if not service.manager.is_healthy():
        raise RequestError("The engine is not making progress.", status=503)
    return service


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while the scheduler and the detokenizer make progress."""
    _healthy_service(request)
    return Response()


@router.get("/ready")
async def ready(request: Request) -> Response:
    """200 while the server should be sent requests."""
    if _healthy_service(request).is_paused:
        raise RequestError("Generation is paused.", status=503)
    return Response()


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    """Like /health, and an engine with an empty batch has to generate a token, or pool one."""
    service = _healthy_service(request)
    state = request.app.state
    if state.probe is None or state.probe.done():
        if _is_busy(service):
            return Response()
        state.probe = asyncio.create_task(_generate(service))  # one for all callers, since they need no key
    probe = state.probe
    while True:
        await asyncio.wait([probe], timeout=POLL_SECONDS)
        if probe.done():
            break
        _healthy_service(request)
        if _is_busy(service):
            return Response()
    if fault := probe.result():
        raise RequestError(fault, status=503)
    return Response()


def _is_busy(service: Service) -> bool:
    """Whether a probe would have to wait, for other requests or for the end of a pause."""
    manager = service.manager
    counted_requests = manager.metrics.live + manager.metrics.background  # the probe itself is not among them
    return service.is_paused or (manager.load.running > 0 and counted_requests > 0)


async def _generate(service: Service) -> str | None:
    """What went wrong, if anything did."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            job = Job([0], POOLED) if service.manager.capacity.pooling else _PROBE
            ranks = range(len(service.manager.replicas))
            jobs = [replace(job, options=replace(job.options, replica=rank)) for rank in ranks]
            reply = Reply(service.manager, await service.manager.prepare(jobs, background=True))
            reply.stats.counted = False
            await reply.complete()
    except RequestError as error:
        return error.message
    except TimeoutError:
        return f"The engine gave no token in {PROBE_SECONDS:g} s."
    return None
