"""/v1/models. OpenAI and Anthropic both have the route, so each card has the fields of both."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from banyan.api.body import Json
from banyan.api.openai.objects import page
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.protocol.messages import RequestError

router = APIRouter()


def _card(service: Service, name: str) -> Json:
    capacity = service.manager.capacity
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "banyan",
        "max_model_len": capacity.max_request_tokens,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": capacity.max_request_tokens,
        "max_tokens": capacity.max_request_tokens,
    }


def _cards(service: Service) -> list[Json]:
    cards = [_card(service, name) for name in service.config.model_names]
    for name, path in service.adapters.paths.items():
        cards.append(_card(service, name) | {"root": path, "parent": service.model_name})
    return cards


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Lists the served model, and its adapters."""
    cards = _cards(service_of(request))
    return json_response(page(cards, len(cards)))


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
