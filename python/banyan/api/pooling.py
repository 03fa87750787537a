"""What the routes that pool share: prompts go in, and each gives one vector."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from banyan.api import peer_fields
from banyan.api.answer import Answer
from banyan.api.body import Body, Json, Label
from banyan.api.service import Service
from banyan.chat.reply import Reply, Update
from banyan.frontend.job import POOLED, Job
from banyan.frontend.pooling_prompts import PooledPrompt, PoolingPrompts
from banyan.frontend.validator import MAX_COUNTED_TOKENS, MAX_PROMPT_TOKENS, check_range, check_size
from banyan.protocol.capacity import Pooling, Task
from banyan.protocol.messages import RequestError, RequestExtras
from banyan.text.tokenizer import TooManyTokens

Vectors = NDArray[np.float32]


class PoolingBody(Body):
    REFUSED = peer_fields.POOLING

    model: str | None = None
    priority: int = 0
    cache_salt: str = ""
    rid: Label | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["right"] = "right"


class VectorAnswer(Answer):
    def __init__(self, reply: Reply, pooling: Pooling, dimensions: int | None = None) -> None:
        super().__init__(reply, stream=False)
        self._pooling = pooling
        self._dimensions = dimensions

    def encode(self, update: Update) -> list[Json]:
        raise AssertionError("Vectors are never streamed.")

    def vectors(self) -> Vectors:
        if not all(choice.states for choice in self.reply.choices):
            raise RequestError("The request was aborted.", status=503)
        vectors = np.stack([np.frombuffer(choice.states, np.float32) for choice in self.reply.choices])
        if not np.isfinite(vectors).all():
            raise RequestError("The model's output is not finite. Start the server with a wider --dtype.", status=500)
        if self._dimensions is None:
            return vectors
        vectors = vectors[:, : self._dimensions]
        if not self._pooling.normalized:
            return vectors
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)

    def meta_info(self, index: int) -> Json:
        choice = self.reply.choices[index]
        sizes = {"prompt_tokens": len(choice.request.token_ids), "cached_tokens": choice.cached_tokens}
        return {"id": self.reply.labels[index] or str(choice.request.id), **sizes}


def pooling_for(service: Service, *tasks: Task) -> Pooling:
    """Refuses a model that does none of the tasks."""
    service.manager.validator.check_task(*tasks)
    assert service.manager.capacity.pooling is not None
    return service.manager.capacity.pooling


def check_dimensions(dimensions: int | None, pooling: Pooling) -> None:
    if dimensions is None:
        return
    if pooling.task != "embed":
        raise RequestError("`dimensions` is for embeddings, and this model gives class scores.", "dimensions")
    check_range(dimensions, 1, pooling.size, "dimensions")


async def pool(
    service: Service,
    body: PoolingBody,
    prompts: list[Any],
    param: str,
    *,
    query: str | None = None,
    add_special_tokens: bool = True,
) -> Reply:
    """A reply with a choice for each prompt. They are all texts, each perhaps paired with a query, or all token ids."""
    pooling = pooling_for(service, "embed", "classify")
    asked = _asked_length(service, body)
    encoded: Iterable[PooledPrompt] = (PooledPrompt(ids[:asked]) for ids in prompts)
    if isinstance(prompts[0], str):
        service.need_tokenizer(param)
        check_size(max(map(len, prompts)), MAX_COUNTED_TOKENS, "characters in a text", param)
        check_size(len(query or ""), MAX_COUNTED_TOKENS, "characters", "query")
        truncate_to = min(filter(None, [asked, _default_length(service, pooling)]), default=None)
        encoder = PoolingPrompts(service.tokenizer, pooling, truncate_to, service.manager.capacity.max_request_tokens)
        encoded = encoder.singles(prompts, add_special_tokens) if query is None else encoder.pairs(query, prompts)
    try:
        jobs = await service.lane.run(_jobs, service, body, encoded, param, pooling.padding_id)
    except TooManyTokens as error:
        size = f"An item of `{param}` has more than {error.bound:,} tokens"
        raise service.manager.validator.too_long(size, param) from None
    reply = Reply(service.manager, await service.manager.prepare(jobs, service.background))
    reply.labels = [body.rid] * len(jobs)
    return reply


def _asked_length(service: Service, body: PoolingBody) -> int | None:
    """Where the request has its prompts cut."""
    if body.truncate_prompt_tokens == -1:
        return service.manager.capacity.max_request_tokens
    if body.truncate_prompt_tokens is not None:
        check_range(body.truncate_prompt_tokens, 1, MAX_COUNTED_TOKENS, "truncate_prompt_tokens")
    return body.truncate_prompt_tokens


def _default_length(service: Service, pooling: Pooling) -> int | None:
    """Where the checkpoint or the server has texts cut, if either does."""
    limit = service.manager.capacity.max_request_tokens
    if service.config.chat.allow_auto_truncate:
        return min(limit, pooling.max_text_tokens or limit)
    return pooling.max_text_tokens


def _jobs(
    service: Service, body: PoolingBody, prompts: Iterable[PooledPrompt], param: str, padding_id: int | None
) -> list[Job]:
    options = replace(POOLED, priority=body.priority, cache_salt=body.cache_salt, names={"prompt": param})
    jobs = []
    total = 0
    manager = service.manager
    for index, (ids, second_segment) in enumerate(prompts):
        while len(ids) > 1 and ids[-1] == padding_id:
            ids.pop()
        if not ids:
            raise RequestError(f"Item {index} of `{param}` is empty. It needs at least one token.", param)
        if len(ids) > manager.capacity.max_request_tokens:
            raise manager.validator.too_long(f"Item {index} of `{param}` has {len(ids):,} tokens", param)
        total += len(ids)
        check_size(total, MAX_PROMPT_TOKENS, "tokens over all its items", param)
        extras = RequestExtras(pooled=True, second_segment=second_segment)
        jobs.append(Job(ids, options if second_segment is None else replace(options, extras=extras)))
    return jobs
