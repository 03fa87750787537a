"""/v1/models."""

from fastapi import APIRouter, Request, Response

from banyan.api.body import Json
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.protocol.messages import RequestError

router = APIRouter()


def _cards(service: Service) -> list[Json]:
    base = {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "banyan",
        "max_model_len": service.manager.capacity.max_request_tokens,
    }
    cards = [base | {"id": name} for name in service.config.model_names]
    for name, path in service.adapters.paths.items():
        cards.append(base | {"id": name, "root": path, "parent": service.model_name})
    return cards


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Lists the served model, and its adapters."""
    return json_response({"object": "list", "data": _cards(service_of(request))})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """Describes the served model, or an adapter."""
    service = service_of(request)
    for card in _cards(service):
        if card["id"] == name:
            return json_response(card)
    others = " and its adapters" if service.adapters.paths else ""
    message = f"This server has only the model {service.model_name!r}{others}."
    raise RequestError(message, "model", 404, "model_not_found")
