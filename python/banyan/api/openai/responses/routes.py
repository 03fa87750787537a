"""/v1/responses: making a response on top of stored ones, and reading and deleting those."""

import asyncio
import functools
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.objects import check_metadata, page
from banyan.api.openai.responses.answer import ResponseAnswer
from banyan.api.openai.responses.items import Item, give_ids, response_of
from banyan.api.openai.responses.request import NO_LOGPROBS, ResponsesBody
from banyan.api.service import Service
from banyan.api.transport import json_response, service_of
from banyan.chat.conversation import Conversation
from banyan.frontend.validator import check_size
from banyan.protocol.messages import RequestError
from banyan.storage.database import new_id
from banyan.storage.responses import ResponseStore

MAX_ITEMS = 50_000

router = APIRouter()


async def create_response(service: Service, body: ResponsesBody) -> ResponseAnswer:
    """Answers the input, which may go on from a stored response."""
    if "message.output_text.logprobs" in body.include:
        raise RequestError(f"`include` may not ask for logprobs. {NO_LOGPROBS}", "include")
    check_metadata(body.metadata)
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    responses, response_id = service.data.responses, new_id("resp_")
    items = await _history(responses, body.previous_response_id)
    check_size(len(items) + len(given), MAX_ITEMS, "items", "input")
    referenced = await _follow_references(responses, given)

    def decode() -> Conversation:
        items.extend(referenced.get(index) or item.stored(f"input[{index}]") for index, item in enumerate(given))
        give_ids(items, response_id)
        body.check_echo()
        return body.conversation(items)

    limit = "max_tokens" if body.max_output_tokens is None else "max_output_tokens"
    options = body.options(service, max_tokens=getattr(body, limit), names={"max_tokens": limit, "prompt": "input"})
    try:
        reply = await service.chat(await asyncio.to_thread(decode), options)
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
    store = None
    if body.store and service.config.storage.response_ttl:
        await service.data.database.create()
        store = functools.partial(responses.add, items=items)
    return ResponseAnswer(service, body, reply, response_id, store)


async def _history(responses: ResponseStore, previous_id: str | None) -> list[Json]:
    if previous_id is None:
        return []
    previous = await responses.get(previous_id, "previous_response_id")
    return await responses.get_input(previous_id, "previous_response_id") + previous["output"]


async def _follow_references(responses: ResponseStore, given: list[Item]) -> dict[int, Json]:
    """The output items that the input names by id, by their places in it."""
    outputs: dict[str, dict[str, Json]] = {}
    referenced = {}
    for index, item in enumerate(given):
        if item.kind() != "item_reference":
            continue
        param, owner = f"input[{index}].id", response_of(item.need("id", f"input[{index}]"))
        if owner not in outputs:
            outputs[owner] = {output["id"]: output for output in (await responses.get(owner, param))["output"]}
        if not (output := outputs[owner].pop(item.id or "", None)):
            raise RequestError(f"`{param}` must name an output item of a stored response, and only once.", param)
        referenced[index] = output
    return referenced


ENDPOINT = Endpoint(("/v1/responses",), ResponsesBody, create_response)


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
    items = items if order == "asc" else items[::-1]
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise RequestError("`after` must be the id of one of this response's input items.", "after")
        items = items[ids.index(after) + 1 :]
    return json_response(page(items, limit))
