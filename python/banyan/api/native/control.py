"""Routes that steer the running engine."""

import asyncio
import tempfile
import time
from typing import Any, Literal

from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint, PlainText
from banyan.api.service import Service
from banyan.frontend.validator import check_range
from banyan.protocol.control import Flush, Pause, Resume, StartProfile, StopProfile, Tune
from banyan.protocol.messages import RequestError

FLUSH_RETRY_SECONDS = 0.05
MAX_FLUSH_SECONDS = 3600
MAX_COUNT = 2**31


class Empty(Body):
    pass


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False


class FlushBody(Body):
    timeout: float = 0


class PauseBody(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Tunables(Body):
    chunked_prefill_size: int | None = None
    schedule_policy: Literal["fair", "fcfs", "lpm"] | None = None
    speculative_num_draft_tokens: int | None = None
    disable_adaptive_speculation: bool | None = None


class TuneBody(Body):
    server_args: Json


class ProfileBody(Body):
    output_dir: str = ""
    activities: Items[Literal["CPU", "GPU"]] = ["CPU", "GPU"]
    num_steps: int | None = None
    start_step: int = 0
    profile_by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


async def abort_request(service: Service, body: AbortBody) -> None:
    """Ends the requests whose id is exactly `rid`, or all but those of batches. Their callers get what they have."""
    if not (body.rid or body.abort_all):
        raise RequestError("Send `rid`, or `abort_all`.", "rid")
    service.manager.abort(None if body.abort_all else body.rid)


async def flush_cache(service: Service, body: FlushBody) -> PlainText:
    """Empties the prefix cache, after waiting up to `timeout` seconds for a moment when no request runs."""
    check_range(body.timeout, 0, MAX_FLUSH_SECONDS, "timeout")
    deadline = time.monotonic() + body.timeout
    while True:
        try:
            await empty_caches(service)
        except RequestError as refusal:
            if refusal.status != 400 or time.monotonic() >= deadline:
                raise
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        else:
            return PlainText("Cache flushed.\n")


async def empty_caches(service: Service) -> None:
    """The prefix cache, and the tokenizer's memory of prompts. It is refused while a request runs."""
    await service.manager.command(Flush())
    service.manager.encoder.forget()


async def pause_generation(service: Service, body: PauseBody) -> Json:
    """Returns once the device is idle. Open requests are aborted, give up their KV, or keep it. New ones wait."""
    if body.mode == "abort":
        service.manager.abort(None)
    await service.manager.command(Pause(retract=body.mode != "in_place"))
    return {"message": "Generation is paused.", "status": "ok"}


async def continue_generation(service: Service, body: Empty) -> Json:
    """Ends a pause."""
    await service.manager.command(Resume())
    return {"message": "Generation continues.", "status": "ok"}


async def set_internal_state(service: Service, body: TuneBody) -> list[bool]:
    """Changes settings of the running scheduler: all that are given, or none."""
    for name in body.server_args.keys() - Tunables.model_fields.keys():
        message = f"`{name[:80]}` cannot change while the server runs. These can: {', '.join(Tunables.model_fields)}."
        raise RequestError(message, "server_args")
    settings = Tunables.parse(body.server_args, "server_args").model_dump()
    for name, value in settings.items():
        if type(value) is int:
            check_range(value, 1, MAX_COUNT, f"server_args.{name}")
    await service.manager.command(Tune(**settings))
    return [True]


async def start_profile(service: Service, body: ProfileBody) -> PlainText:
    """Records the next steps as a Chrome trace: `num_steps` of them, or all until /stop_profile."""
    check_range(body.start_step, 0, MAX_COUNT, "start_step")
    if body.num_steps is not None:
        check_range(body.num_steps, 1, MAX_COUNT, "num_steps")
    request = StartProfile(
        output_dir=body.output_dir or tempfile.gettempdir(),
        activities=tuple(body.activities),
        num_steps=body.num_steps,
        start_step=body.start_step,
        by_stage=body.profile_by_stage,
        with_stack=body.with_stack,
        record_shapes=body.record_shapes,
    )
    await service.manager.command(request)
    return PlainText("Start profiling.\n")


async def stop_profile(service: Service, body: Empty) -> PlainText:
    """Ends the profile, and names its traces once they are written."""
    return PlainText(f"Stop profiling.\n{await service.manager.command(StopProfile())}\n")


_GET_OR_POST = "GET", "POST"
ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/abort_request",), AbortBody, abort_request, access="operator"),
    Endpoint(("/flush_cache",), FlushBody, flush_cache, _GET_OR_POST, access="operator", needs_body=False),
    Endpoint(("/pause_generation",), PauseBody, pause_generation, access="admin", needs_body=False),
    Endpoint(("/continue_generation",), Empty, continue_generation, access="admin", needs_body=False),
    Endpoint(("/set_internal_state",), TuneBody, set_internal_state, ("POST", "PUT"), access="admin"),
    Endpoint(("/start_profile",), ProfileBody, start_profile, _GET_OR_POST, access="admin", needs_body=False),
    Endpoint(("/stop_profile",), Empty, stop_profile, _GET_OR_POST, access="admin", needs_body=False),
]
