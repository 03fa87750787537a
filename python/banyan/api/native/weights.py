"""Routes for trainers: they replace the weights, read them, and lend out the device's memory."""

import asyncio
import base64
from typing import Any, Literal

import orjson
from msgspec.structs import replace

from banyan.api.answer import error_body
from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.frontend.validator import check_range, check_size
from banyan.protocol.control import (
    FromDisk,
    FromGroup,
    FromTensors,
    JoinGroup,
    LeaveGroup,
    NameWeights,
    Part,
    ReadWeight,
    ReleaseMemory,
    ResumeMemory,
    Update,
)
from banyan.protocol.messages import RequestError

DTYPES = "bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "uint8", "int8", "int32", "int64"
MAX_COUNT = 2**31 - 1
MAX_VERSION_CHARACTERS = 256


class UpdateBody(Body):
    weight_version: str | None = None
    abort_all_requests: bool = False


class DiskBody(UpdateBody):
    model_path: str
    load_format: Literal["auto", "safetensors", "pt"] = "auto"


class TensorsBody(UpdateBody):
    serialized_named_tensors: Items[str] | str


class GroupBody(Body):
    group_name: str = "weight_update_group"


class JoinBody(GroupBody):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: Literal["nccl", "gloo"] = "nccl"
    timeout: float = 120


class BroadcastBody(UpdateBody, GroupBody):
    names: Items[str] = []
    dtypes: Items[str] = []
    shapes: Items[Items[int]] = []
    # Older clients send one tensor a call.
    name: str | None = None
    dtype: str = ""
    shape: Items[int] = []


class VersionBody(Body):
    new_version: str
    abort_all_requests: bool = True


class ReadBody(Body):
    name: str
    truncate_size: int = 100


class MemoryBody(Body):
    tags: Items[Part] = []

    def parts(self) -> tuple[Part, ...]:
        return tuple(self.tags) or ("kv_cache", "weights")


async def update_weights_from_disk(service: Service, body: DiskBody) -> Json:
    """Replaces all the weights with those of another checkpoint of the same shape."""
    if not body.model_path:
        raise RequestError("`model_path` is empty.", "model_path")
    return await update(service, FromDisk(body.model_path, body.load_format), body)


async def update_weights_from_tensor(service: Service, body: TensorsBody) -> Json:
    """Replaces the weights that are sent, as safetensors files in base64."""
    given = body.serialized_named_tensors

    def decode() -> list[bytes]:
        texts = [given] if isinstance(given, str) else given
        return [base64.b64decode("".join(text.split()), validate=True) for text in texts]

    try:
        files = await service.lane.run(decode)
    except ValueError as error:
        raise RequestError(f"`serialized_named_tensors` is not base64: {error}.", "serialized_named_tensors") from None
    return await update(service, FromTensors(files), body)


async def init_weights_update_group(service: Service, body: JoinBody) -> Json:
    """Joins a trainer's torch.distributed group, as the ranks from `rank_offset` on."""
    check_range(body.master_port, 1, 65535, "master_port")
    check_range(body.world_size, 2, MAX_COUNT, "world_size")
    check_range(body.rank_offset, 1, body.world_size - 1, "rank_offset")
    check_range(body.timeout, 1, 3600, "timeout")
    request = JoinGroup(
        body.group_name,
        address=body.master_address,
        port=body.master_port,
        rank=body.rank_offset,
        size=body.world_size,
        backend=body.backend,
        seconds=body.timeout,
    )
    await service.manager.command(request)
    return _success("The group has been joined.")


async def destroy_weights_update_group(service: Service, body: GroupBody) -> Json:
    """Leaves a trainer's group."""
    await service.manager.command(LeaveGroup(body.group_name))
    return _success("The group has been left.")


async def update_weights_from_distributed(service: Service, body: BroadcastBody) -> Json:
    """Replaces the weights that rank 0 of the group broadcasts, in this order."""
    names = body.names
    dtypes = body.dtypes
    shapes = body.shapes
    if body.name is not None:
        names = [body.name]
        dtypes = [body.dtype]
        shapes = [body.shape]
    if not 0 < len(names) == len(dtypes) == len(shapes):
        raise RequestError("`names`, `dtypes` and `shapes` must have one entry for each tensor.", "names")
    tensors = [(name, dtype.removeprefix("torch."), tuple(shape)) for name, dtype, shape in zip(names, dtypes, shapes)]
    for _, dtype, shape in tensors:
        if dtype not in DTYPES:
            raise RequestError(f"`dtypes` has {dtype[:80]!r}, and may have {', '.join(DTYPES)}.", "dtypes")
        for size in shape:
            check_range(size, 1, MAX_COUNT, "shapes")
    return await update(service, FromGroup(body.group_name, tensors), body)


async def update(service: Service, request: Update, body: UpdateBody) -> Json:
    """Returns once the new weights serve."""
    check_size(len(body.weight_version or ""), MAX_VERSION_CHARACTERS, "characters", "weight_version")
    if body.abort_all_requests:
        service.manager.abort(None)
    paused = service.manager.load.running if service.manager.paused else 0
    weights = service.weights

    async def apply() -> None:
        await service.manager.command(replace(request, version=body.weight_version))
        weights.version = body.weight_version or weights.version
        if isinstance(request, FromDisk):
            weights.path = request.path

    await asyncio.shield(apply())  # the version stays true if the caller leaves
    return _success("The weights have been replaced.") | {"num_paused_requests": paused}


async def update_weight_version(service: Service, body: VersionBody) -> Json:
    """Names the weights that are being served."""
    check_size(len(body.new_version), MAX_VERSION_CHARACTERS, "characters", "new_version")
    if body.abort_all_requests:
        service.manager.abort(None)

    async def apply() -> None:
        await service.manager.command(NameWeights(body.new_version))
        service.weights.version = body.new_version

    await asyncio.shield(apply())
    return _success("The version has been set.") | {"new_version": body.new_version}


async def get_weights_by_name(service: Service, body: ReadBody) -> list[Any]:
    """The first `truncate_size` rows of a weight, by its name in the checkpoint. 0 or less gives all."""
    rows = min(body.truncate_size, MAX_COUNT) if body.truncate_size > 0 else MAX_COUNT
    return orjson.loads(await service.manager.command(ReadWeight(body.name, rows)))


async def release_memory_occupation(service: Service, body: MemoryBody) -> Json:
    """Frees the KV pool, the weights or both, and the graphs. Requests wait until all are resumed."""
    await move_memory(service, ReleaseMemory(body.parts()))
    return _success("The memory has been released.")


async def resume_memory_occupation(service: Service, body: MemoryBody) -> Json:
    """Takes back what was released."""
    await move_memory(service, ResumeMemory(body.parts()))
    return _success("The memory has been resumed.")


async def move_memory(service: Service, request: ReleaseMemory | ResumeMemory) -> None:
    async def apply() -> None:
        service.weights.released = (await service.manager.command(request)).split()

    await asyncio.shield(apply())


def _success(message: str) -> Json:
    return {"success": True, "message": message}


def _failure(error: RequestError) -> Json:
    return error_body(error) | {"success": False, "message": error.message}


def _admin(body: type[Body], handler: Any, methods: tuple[str, ...] = ("POST",)) -> Endpoint[Any]:
    paths = (f"/{handler.__name__}",)
    return Endpoint(paths, body, handler, methods, error_body=_failure, access="admin", needs_body="GET" not in methods)


ENDPOINTS = [
    _admin(DiskBody, update_weights_from_disk),
    _admin(TensorsBody, update_weights_from_tensor),
    _admin(JoinBody, init_weights_update_group),
    _admin(GroupBody, destroy_weights_update_group),
    _admin(BroadcastBody, update_weights_from_distributed),
    _admin(VersionBody, update_weight_version),
    _admin(ReadBody, get_weights_by_name, ("GET", "POST")),
    _admin(MemoryBody, release_memory_occupation, ("GET", "POST")),
    _admin(MemoryBody, resume_memory_occupation, ("GET", "POST")),
]
