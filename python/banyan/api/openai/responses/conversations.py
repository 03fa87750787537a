"""/v1/conversations: stored lists of items, which responses read and add to."""

from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from banyan.api.body import Body, Items, Json, decode_body
from banyan.api.endpoint import Endpoint
from banyan.api.openai.objects import check_metadata, page
from banyan.api.openai.responses.items import MAX_ITEMS, Item, give_ids, items_after, read_items
from banyan.api.service import Service
from banyan.api.transport import json_response, read_body, service_of
from banyan.frontend.lanes import lane_for, weigh
from banyan.storage.database import new_id

B = TypeVar("B", bound=Body)

router = APIRouter(prefix="/v1/conversations/{conversation_id}")


class MetadataBody(Body):
    metadata: dict[str, str] = {}


class ConversationBody(MetadataBody):
    items: Items[Item] = Field([], max_length=MAX_ITEMS)


class ItemsBody(Body):
    items: Items[Item] = Field(min_length=1, max_length=MAX_ITEMS)


async def create_conversation(service: Service, body: ConversationBody) -> Json:
    """Starts a conversation, which is kept until it is deleted."""
    check_metadata(body.metadata)
    return await service.data.conversations.add(body.metadata, await _stored(service, body.items))


ENDPOINT = Endpoint(("/v1/conversations",), ConversationBody, create_conversation, needs_body=False)


async def _stored(service: Service, given: list[Item]) -> list[Json]:
    items = [item for item, _ in await read_items(service, given, "items")]
    give_ids(items, new_id(""))
    return items


async def _parse(request: Request, body: type[B]) -> tuple[Service, B]:
    """The service is in the body's lane."""
    service = service_of(request)
    content = await read_body(request, service.config.http.max_body_bytes)
    lane = lane_for(weigh(content))
    data = await decode_body(content, lane)
    return service.in_lane(lane), await lane.run_or_inline(body.parse, data)


@router.get("")
async def retrieve_conversation(request: Request, conversation_id: str) -> Response:
    """Describes a conversation."""
    return json_response(await service_of(request).data.conversations.get(conversation_id))


@router.post("")
async def update_conversation(request: Request, conversation_id: str) -> Response:
    """Replaces a conversation's `metadata`."""
    service, body = await _parse(request, MetadataBody)
    check_metadata(body.metadata)
    return json_response(await service.data.conversations.set_metadata(conversation_id, body.metadata))


@router.delete("")
async def delete_conversation(request: Request, conversation_id: str) -> Response:
    """Deletes a conversation and its items. Stored responses keep their own copies."""
    await service_of(request).data.conversations.delete(conversation_id)
    return json_response({"id": conversation_id, "object": "conversation.deleted", "deleted": True})


@router.post("/items")
async def add_conversation_items(request: Request, conversation_id: str) -> Response:
    """Adds `items` to a conversation's end."""
    service, body = await _parse(request, ItemsBody)
    added = await service.data.conversations.append(conversation_id, await _stored(service, body.items))
    return json_response(_list(added, len(added)))


@router.get("/items")
async def list_conversation_items(
    request: Request,
    conversation_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists a conversation's items."""
    items = await service_of(request).data.conversations.items(conversation_id)
    return json_response(_list(items_after(items, after, order), limit))


@router.get("/items/{item_id}")
async def retrieve_conversation_item(request: Request, conversation_id: str, item_id: str) -> Response:
    """Returns one item."""
    return json_response(await service_of(request).data.conversations.get_item(conversation_id, item_id))


@router.delete("/items/{item_id}")
async def delete_conversation_item(request: Request, conversation_id: str, item_id: str) -> Response:
    """Deletes one item, and returns its conversation."""
    return json_response(await service_of(request).data.conversations.delete_item(conversation_id, item_id))


def _list(items: list[Json], limit: int) -> Json:
    """OpenAI's specification allows no null for these cursors."""
    listed = page(items, limit)
    return listed | {"first_id": listed["first_id"] or "", "last_id": listed["last_id"] or ""}
