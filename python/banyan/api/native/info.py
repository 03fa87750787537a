"""What the server says about its model, its settings and its load. Routers poll these, so none waits for the engine."""

import time
from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from banyan import __version__
from banyan.api.body import Json
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.protocol.messages import Load

router = APIRouter()


def model_info(service: Service) -> Json:
    model = service.config.model
    return {
        "model_path": service.weights.path,
        "weight_version": service.weights.version,
        "tokenizer_path": model.tokenizer_path or model.model_path,
        "served_model_name": service.model_name,
        "is_generation": service.manager.capacity.pooling is None,
        "has_image_understanding": service.media is not None,
        "model_type": service.model_config.get("model_type"),
        "architectures": service.model_config.get("architectures"),
    }


def server_info(service: Service) -> Json:
    """Every flag, with the values that were worked out at start-up in place of those left open."""
    groups = asdict(service.config.without_keys()).values()
    capacity = service.manager.capacity
    metrics = service.manager.metrics
    state = {"last_gen_throughput": metrics.throughput()}
    if metrics.verifications:
        state["avg_spec_accept_length"] = metrics.verified_tokens / metrics.verifications
    return {
        **{name: value for group in groups for name, value in group.items()},
        "served_model_name": service.model_name,
        "device": capacity.device,
        "context_length": capacity.context_length,
        "page_size": capacity.page_size,
        "max_running_requests": capacity.max_running_requests,
        "speculative_algorithm": capacity.drafter.algorithm,
        "max_total_num_tokens": capacity.pool_tokens,
        "enable_hierarchical_cache": capacity.host_pages > 0,
        "host_tier_tokens": capacity.host_tier_tokens,
        "max_req_input_len": capacity.max_request_tokens - 1,
        **service.manager.control.tuned,
        "paused": service.manager.paused,
        "released": service.weights.released,
        "weight_version": service.weights.version,
        "custom_logit_processors": capacity.processors,
        "chat_format": service.chat_model.findings and service.chat_model.findings.as_json(),
        "version": __version__,
        "internal_states": [load | state for load in _loads(service)],
    }


def _loads(service: Service) -> list[Json]:
    return [_load(service, rank, replica.load) for rank, replica in enumerate(service.manager.replicas)]


def _load(service: Service, rank: int, load: Load) -> Json:
    """One replica's load. The rates are the whole server's."""
    capacity = service.manager.capacity
    pool = capacity.pool_tokens
    return {
        "dp_rank": rank,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.used_tokens + load.waiting_tokens,
        "max_total_num_tokens": pool,
        "token_usage": load.used_tokens / pool,
        "gen_throughput": service.manager.metrics.throughput(),
        "avg_spec_accept_length": service.manager.metrics.acceptance()[0],
        "cache_hit_rate": service.manager.metrics.hit_rate(),
    }


@router.get("/model_info")
@router.get("/get_model_info")
async def get_model_info(request: Request) -> Response:
    """Describes the model."""
    return json_response(model_info(service_of(request)))


@router.get("/server_info")
@router.get("/get_server_info")
async def get_server_info(request: Request) -> Response:
    """The settings, the capacity and the load."""
    info = server_info(service_of(request))
    if "config_format" in request.query_params:  # vLLM's trainers send it, and read these settings under its names
        model = {
            "logprobs_mode": info["logprobs_mode"],
            "max_model_len": service_of(request).manager.capacity.max_request_tokens,
        }
        info["vllm_config"] = {"model_config": model, "weight_transfer_config": None}
    return json_response(info)


@router.get("/version")
async def get_version() -> Response:
    """Banyan's version."""
    return json_response({"version": __version__})


@router.get("/get_weight_version")
async def get_weight_version(request: Request) -> Response:
    """The name of the weights that are being served."""
    return json_response({"weight_version": service_of(request).weights.version})


@router.get("/get_world_size")
async def get_world_size(request: Request) -> Response:
    """How many ranks the server takes in a trainer's group."""
    parallel = service_of(request).config.parallel
    return json_response({"world_size": parallel.ranks * parallel.dp_size})


@router.get("/get_load")
async def get_load(request: Request) -> Response:
    """The load as sglang-router reads it: KV tokens in use, and the tokens of waiting prompts."""
    loads = []
    for rank, replica in enumerate(service_of(request).manager.replicas):
        load = replica.load
        counts = {"num_reqs": load.running + load.waiting, "num_waiting_reqs": load.waiting}
        loads.append({"dp_rank": rank, **counts, "num_tokens": load.used_tokens + load.waiting_tokens})
    return json_response(loads)


@router.get("/v1/loads")
async def get_loads(request: Request) -> Response:
    """The load in detail."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return json_response({"timestamp": now, "version": __version__, "loads": _loads(service_of(request))})
