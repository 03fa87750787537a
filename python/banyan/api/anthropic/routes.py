"""/v1/messages and /v1/messages/count_tokens."""

from typing import Any

from banyan.api.anthropic.answer import MessageAnswer, error_body
from banyan.api.anthropic.request import MessagesBody
from banyan.api.body import Json, missing_field
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.frontend.validator import check_range


async def create_message(service: Service, body: MessagesBody) -> MessageAnswer:
    """Answers a conversation in Anthropic's format."""
    if body.max_tokens is None:
        raise missing_field("max_tokens")
    check_range(body.max_tokens, 0, 2**31, "max_tokens")
    # The field is required, so clients send a large constant. As at Anthropic, it is cut to the room that is left.
    limit = {"max_tokens": None, "default_max_tokens": body.max_tokens} if body.max_tokens else {}
    options = body.options(service, **limit, names={"stop": "stop_sequences"})
    conversation = await service.lane.run(body.conversation)
    reply = await service.chat(conversation, options)
    return MessageAnswer(service, body, reply)


async def count_tokens(service: Service, body: MessagesBody) -> Json:
    """Counts the tokens of the prompt that /v1/messages would build, whether or not it fits."""
    conversation = await service.lane.run(body.conversation)
    return {"input_tokens": len(await service.tokenize(conversation, salt=body.cache_salt))}


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/v1/messages",), MessagesBody, create_message, error_body=error_body),
    Endpoint(("/v1/messages/count_tokens",), MessagesBody, count_tokens, error_body=error_body),
]
