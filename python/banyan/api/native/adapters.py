"""Routes that load and unload LoRA adapters, under SGLang's paths and vLLM's."""

import asyncio
from typing import Any

from banyan.api.answer import error_body
from banyan.api.body import Body, Json
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.frontend.validator import check_size
from banyan.protocol.control import LoadAdapter, UnloadAdapter
from banyan.protocol.messages import RequestError

MAX_NAME_CHARACTERS = 256


class UnloadBody(Body):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    pinned: bool = False
    load_inplace: bool = False


async def load_lora_adapter(service: Service, body: LoadBody) -> Json:
    """Loads a PEFT folder or hub id. With `load_inplace`, it takes over the name from an adapter that has it."""
    check_size(len(body.lora_name), MAX_NAME_CHARACTERS, "characters", "lora_name")
    if not body.lora_name.isprintable() or body.lora_name in ("", *service.config.model_names):
        raise RequestError("`lora_name` must be printable, not empty, and not the model's own name.", "lora_name")
    if not body.lora_path:
        raise RequestError("`lora_path` is empty.", "lora_path")
    return await _control(service, LoadAdapter(body.lora_name, body.lora_path, body.pinned, body.load_inplace))


async def unload_lora_adapter(service: Service, body: UnloadBody) -> Json:
    """New requests can no longer name the adapter. Open ones keep it to their end."""
    check_size(len(body.lora_name), MAX_NAME_CHARACTERS, "characters", "lora_name")
    return await _control(service, UnloadAdapter(body.lora_name))


async def _control(service: Service, request: LoadAdapter | UnloadAdapter) -> Json:
    service.adapters.check_enabled("lora_name")
    paths = service.adapters.paths

    async def apply() -> Json:
        await service.manager.command(request)
        if isinstance(request, LoadAdapter):
            paths[request.name] = request.path
        else:
            del paths[request.name]
        return {"success": True, "error_message": "", "loaded_adapters": dict(paths)}

    return await asyncio.shield(apply())  # the list stays true if the caller leaves


def _failure(error: RequestError) -> Json:
    return error_body(error) | {"success": False, "error_message": error.message}


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint((f"/{handler.__name__}", f"/v1/{handler.__name__}"), body, handler, error_body=_failure, access="admin")
    for body, handler in ((LoadBody, load_lora_adapter), (UnloadBody, unload_lora_adapter))
]
