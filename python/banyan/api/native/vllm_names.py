"""vLLM's names for the routes that steer the engine. Its trainers send their fields in the query."""

from typing import Any, Literal

from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.native.control import Empty, empty_caches
from banyan.api.native.weights import MemoryBody, move_memory
from banyan.api.service import Service
from banyan.frontend.validator import check_range
from banyan.protocol.control import Part, Pause, ReleaseMemory, Resume, ResumeMemory
from banyan.protocol.messages import RequestError

Mode = Literal["abort", "wait", "keep"]  # what becomes of the open requests


class ResetBody(Body):
    reset_running_requests: bool = False


class VllmPauseBody(Body):
    mode: Mode = "abort"
    clear_cache: bool = True


class SleepBody(Body):
    level: int = 1
    mode: Mode = "abort"


class WakeBody(Body):
    tags: Items[Part | Literal["scheduling"]] = []


async def reset_prefix_cache(service: Service, body: ResetBody) -> Json:
    """Empties the prefix cache. That fails while a request runs, unless running requests are to give up their KV."""
    manager = service.manager
    resumes = body.reset_running_requests and not manager.paused
    try:
        if body.reset_running_requests:
            await manager.command(Pause(retract=True))
        await empty_caches(service)
    except RequestError as refusal:
        if refusal.status != 400:
            raise
        return {"success": False}
    finally:
        if resumes:
            await manager.command(Resume())
    return {"success": True}


async def pause(service: Service, body: VllmPauseBody) -> Json:
    """Returns once the device is idle. Open requests are aborted, finish first, or are kept. New ones wait."""
    await _pause(service, body.mode, retract=body.clear_cache)
    if body.clear_cache:
        await empty_caches(service)
    return {"status": "paused"}


async def resume(service: Service, body: Empty) -> Json:
    """Ends a pause."""
    await service.manager.command(Resume())
    return {"status": "resumed"}


async def sleep(service: Service, body: SleepBody) -> Json:
    """Pauses. At level 1 or 2 it also frees the KV pool, and moves the weights to the host."""
    check_range(body.level, 0, 2, "level")
    was_paused = service.manager.paused
    await _pause(service, body.mode, retract=body.level > 0)
    try:
        if body.level:
            await move_memory(service, ReleaseMemory(MemoryBody().parts()))
    except RequestError:
        if not was_paused:
            await service.manager.command(Resume())
        raise
    return {"status": "sleeping", "level": body.level}


async def wake_up(service: Service, body: WakeBody) -> Json:
    """Takes back the memory that `tags` name, or all of it. Once none is released, generation goes on."""
    parts = [tag for tag in body.tags if tag != "scheduling"]
    if service.weights.released and (parts or not body.tags):
        await move_memory(service, ResumeMemory(MemoryBody(tags=parts).parts()))
    if not service.weights.released:
        await service.manager.command(Resume())
    return {"status": "sleeping" if service.weights.released else "awake", "tags": body.tags or None}


async def is_paused(service: Service, body: Empty) -> Json:
    """Whether generation is paused."""
    return {"is_paused": service.manager.paused}


async def is_sleeping(service: Service, body: Empty) -> Json:
    """Whether generation is paused, or some memory is released."""
    return {"is_sleeping": service.is_paused}


async def _pause(service: Service, mode: Mode, retract: bool) -> None:
    if mode == "abort":
        service.manager.abort(None)
    elif mode == "wait" and not service.is_paused:
        await service.manager.drain()
    await service.manager.command(Pause(retract))


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/reset_prefix_cache",), ResetBody, reset_prefix_cache, access="operator", needs_body=False),
    Endpoint(("/pause",), VllmPauseBody, pause, access="admin", needs_body=False),
    Endpoint(("/resume",), Empty, resume, access="admin", needs_body=False),
    Endpoint(("/sleep",), SleepBody, sleep, access="admin", needs_body=False),
    Endpoint(("/wake_up",), WakeBody, wake_up, access="admin", needs_body=False),
    Endpoint(("/is_paused",), Empty, is_paused, ("GET",), needs_body=False),
    Endpoint(("/is_sleeping",), Empty, is_sleeping, ("GET",), needs_body=False),
]
