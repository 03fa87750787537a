"""/v1/models."""

from fastapi import APIRouter, Request, Response

from banyan.api.body import Json
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.messages import RequestError

router = APIRouter()


def _card(service: Service) -> Json:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "banyan",
        "max_model_len": service.manager.capacity.context_length,
    }


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Lists the served model."""
    return json_response({"object": "list", "data": [_card(service_of(request))]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """Describes the served model."""
    service = service_of(request)
    if name != service.model_name:
        raise RequestError(f"This server has only the model {service.model_name!r}.", "model", 404, "model_not_found")
    return json_response(_card(service))
