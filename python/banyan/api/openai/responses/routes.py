"""/v1/responses: making a response on top of stored ones, and reading and deleting those."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.objects import page
from banyan.api.openai.responses.answer import Persistence, ResponseAnswer
from banyan.api.openai.responses.items import MAX_ITEMS, give_ids, items_after, read_items
from banyan.api.openai.responses.request import ResponsesBody
from banyan.api.openai.responses.tools import ResponsesToolset
from banyan.api.openai.responses.truncation import truncate
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.chat.conversation import Conversation
from banyan.frontend.lanes import OBJECT_WEIGHT
from banyan.frontend.validator import check_size
from banyan.protocol.messages import RequestError
from banyan.storage.database import new_id

router = APIRouter()


@dataclass(frozen=True)
class _Input:
    earlier: list[Json]  # the items of the stored response or conversation that it goes on from
    own: list[Json]
    conversation: Conversation
    toolset: ResponsesToolset


async def create_response(service: Service, body: ResponsesBody) -> ResponseAnswer:
    """Answers the input, which may go on from a stored response or conversation."""
    response_id = new_id("resp_")
    limit = "max_tokens" if body.max_output_tokens is None else "max_output_tokens"
    options = body.options(service, max_tokens=getattr(body, limit), names={"max_tokens": limit, "prompt": "input"})
    with _naming_input():
        given = await _read_input(service, body, response_id)
        reply = await service.chat(given.conversation, options)
    is_stored = body.store and service.config.storage.response_ttl > 0
    if is_stored:
        await service.data.database.create()

    async def save(response: Json) -> None:
        if is_stored:
            await service.data.responses.add(response, given.earlier + given.own)
        conversation_id = body.conversation_id()
        if conversation_id is not None and response["status"] != "cancelled":
            await service.data.conversations.append(conversation_id, given.own + response["output"])

    return ResponseAnswer(service, body, reply, given.toolset, Persistence(response_id, is_stored, save))


async def count_input_tokens(service: Service, body: ResponsesBody) -> Json:
    """Counts the tokens of the prompt that /v1/responses would build, whether or not it fits."""
    with _naming_input():
        given = await _read_input(service, body, new_id("resp_"))
        token_ids = await service.tokenize(given.conversation, salt=body.cache_salt)
    return {"object": "response.input_tokens", "input_tokens": len(token_ids)}


@contextmanager
def _naming_input() -> Iterator[None]:
    """The chat code blames `messages`, which this API calls `input`."""
    try:
        yield
    except RequestError as error:
        if error.param == "messages":
            error.param = "input"
        raise


async def _read_input(service: Service, body: ResponsesBody, response_id: str) -> _Input:
    body.check()
    earlier, source = await _earlier_items(service, body)
    check_size(len(earlier) + len(body.items()), MAX_ITEMS, "items", "input")
    placed = await read_items(service, body.items(), "input")
    own = [item for item, _ in placed]
    give_ids(earlier + own, response_id)
    lane = service.lane.at_least(OBJECT_WEIGHT * len(earlier))
    conversation, toolset = await lane.run(body.decode, [(item, source) for item in earlier] + placed)
    if body.truncation == "auto":
        conversation = await truncate(service, conversation, body.max_output_tokens, body.cache_salt)
    return _Input(earlier, own, conversation, toolset)


async def _earlier_items(service: Service, body: ResponsesBody) -> tuple[list[Json], str]:
    """The items that go before the input, and the field that names them."""
    conversation_id = body.conversation_id()
    if conversation_id is not None:
        return await service.data.conversations.items(conversation_id, "conversation"), "conversation"
    param = "previous_response_id"
    if body.previous_response_id is None:
        return [], param
    previous = await service.data.responses.get(body.previous_response_id, param)
    return await service.data.responses.get_input(body.previous_response_id, param) + previous["output"], param


ENDPOINT = Endpoint(("/v1/responses",), ResponsesBody, create_response)
ENDPOINTS: list[Endpoint[Any]] = [
    ENDPOINT,
    Endpoint(("/v1/responses/input_tokens",), ResponsesBody, count_input_tokens),
]


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    """Returns a stored response."""
    if stream:
        raise RequestError("`stream` is not supported here. A stored response has ended, and comes whole.", "stream")
    return json_response(await service_of(request).data.responses.get(response_id, "response_id"))


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Deletes a stored response. Those that went on from it keep their own copies of its items."""
    await service_of(request).data.responses.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    request: Request,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists all that a stored response was asked, earlier turns included."""
    items = await service_of(request).data.responses.get_input(response_id, "response_id")
    return json_response(page(items_after(items, after, order), limit))
