"""Routes that work on text without running the model."""

import asyncio
from collections.abc import Sequence
from typing import Any

from banyan.api import peer_fields
from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.conversation import ConversationFields, FunctionTool
from banyan.api.prompts import Texts, TokenIds, is_batch, list_prompts
from banyan.api.service import Service
from banyan.api.text_files import load_uploads
from banyan.chat.conversation import Reasoning, Text, Tool, ToolCall
from banyan.chat.events import End, collect
from banyan.frontend.lanes import lane_for
from banyan.frontend.validator import MAX_COUNTED_TOKENS, check_size
from banyan.protocol.messages import RequestError


class TokenizeBody(ConversationFields):
    REFUSED = {**ConversationFields.REFUSED, **peer_fields.PROMPT}

    prompt: Texts | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    cache_salt: str = ""


class DetokenizeBody(Body):
    tokens: TokenIds
    skip_special_tokens: bool = True


class FunctionCallBody(Body):
    text: str
    tools: Items[FunctionTool] = []
    tool_call_parser: str = "auto"


class ReasoningBody(Body):
    text: str
    reasoning_parser: str = "auto"


async def tokenize(service: Service, body: TokenizeBody) -> Json:
    """The token ids of a text, of several, or of a conversation's prompt."""
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    await load_uploads(service, await service.lane.run_or_inline(body.files))
    if body.prompt is None:
        param = "messages"
        sources = [await service.lane.run_or_inline(body.conversation)]
    else:
        param = "prompt"
        sources = list_prompts(body.prompt, param)
    lists = []
    total = 0
    for source in sources:
        lists.append(await service.tokenize(source, body.add_special_tokens, body.cache_salt))
        total += len(lists[-1])
        check_size(total, MAX_COUNTED_TOKENS, "tokens", param)
        await asyncio.sleep(0)  # encoding a short or cached text does not yield the event loop
    fields: dict[str, list[Any]] = {"tokens": lists, "count": [len(token_ids) for token_ids in lists]}
    if body.return_token_strs:
        id_to_token = service.tokenizer.backend.id_to_token
        fields["token_strs"] = await lane_for(total).run(lambda: [[id_to_token(i) for i in ids] for ids in lists])
    reply = fields if isinstance(body.prompt, list) else {name: values[0] for name, values in fields.items()}
    return {**reply, "max_model_len": service.manager.capacity.max_request_tokens}


async def detokenize(service: Service, body: DetokenizeBody) -> Json:
    """The text of a list of token ids, or of several."""
    service.need_tokenizer("tokens")
    lists = list_prompts(body.tokens or [[]], "tokens")
    check_size(sum(map(len, lists)), MAX_COUNTED_TOKENS, "ids", "tokens")
    for token_ids in lists:
        service.manager.validator.check_token_ids(token_ids, "tokens")
    texts = [await service.detokenize(token_ids, body.skip_special_tokens) for token_ids in lists]
    text = texts if is_batch(body.tokens) else texts[0]
    return {"text": text, "prompt": text}  # SGLang's name, and vLLM's


async def parse_function_call(service: Service, body: FunctionCallBody) -> Json:
    """Splits a model's text into prose and whole tool calls."""
    tools = await service.lane.run_or_inline(lambda: [tool.decode() for tool in body.tools])
    blocks = await service.lane.run(_parse, service, body.text, body.tool_call_parser, None, tools)
    calls = [block for block in blocks if isinstance(block, ToolCall)]
    return {
        "normal_text": "".join(block.text for block in blocks if isinstance(block, Text)),
        "calls": [{"tool_index": i, "name": call.name, "parameters": call.arguments} for i, call in enumerate(calls)],
    }


async def separate_reasoning(service: Service, body: ReasoningBody) -> Json:
    """Splits a model's text into reasoning and answer."""
    blocks = await service.lane.run(_parse, service, body.text, None, body.reasoning_parser, ())
    return {
        "reasoning_text": "".join(block.text for block in blocks if isinstance(block, Reasoning)),
        "text": "".join(block.text for block in blocks if isinstance(block, Text)),
    }


def _parse(
    service: Service, text: str, call_format: str | None, reasoning_format: str | None, tools: Sequence[Tool]
) -> list[Text | Reasoning | ToolCall]:
    parser = service.chat_model.text_parser(call_format, reasoning_format, tools)
    events = parser.feed(text) + parser.finish()
    broken = {event.index for event in events if isinstance(event, End) and not event.complete}
    return collect(event for event in events if event.index not in broken)


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/tokenize", "/v1/tokenize"), TokenizeBody, tokenize),
    Endpoint(("/detokenize", "/v1/detokenize"), DetokenizeBody, detokenize),
    Endpoint(("/parse_function_call",), FunctionCallBody, parse_function_call),
    Endpoint(("/separate_reasoning",), ReasoningBody, separate_reasoning),
]
