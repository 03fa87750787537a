"""Reranking: /v1/rerank in SGLang's shape, and /rerank and /v2/rerank in that of Cohere and Jina."""

import secrets
from typing import Any

import numpy as np

from banyan.api.body import Items, Json, JsonObject
from banyan.api.endpoint import Endpoint
from banyan.api.pooling import PoolingBody, VectorAnswer, pool, pooling_for
from banyan.api.prompts import list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Reply
from banyan.frontend.validator import check_range
from banyan.protocol.capacity import Pooling
from banyan.protocol.messages import RequestError


class Document(JsonObject):
    text: str


class RerankBody(PoolingBody):
    REFUSED = {**PoolingBody.REFUSED, "instruct": "Put it in `query`."}

    query: str
    documents: Items[str | Document]
    top_n: int | None = None
    return_documents: bool = True

    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


class RelevanceBody(RerankBody):
    REFUSED = {
        **RerankBody.REFUSED,
        "max_tokens_per_doc": "Start the server with --allow-auto-truncate.",
        "rank_fields": "Join those fields into each document's `text`.",
        "relevant_spans": "",
    }


class RerankAnswer(VectorAnswer):
    def __init__(self, body: RerankBody, reply: Reply, pooling: Pooling) -> None:
        super().__init__(reply, pooling)
        self._body = body
        self._texts = body.texts()

    def whole(self) -> Any:
        ranked = []
        for index, logit in self._best_first():
            score = _sigmoid(logit) if self._pooling.sigmoid else logit
            document = {"document": self._texts[index]} if self._body.return_documents else {}
            ranked.append({"index": index, "score": score, **document, "meta_info": self.meta_info(index)})
        return ranked

    def _best_first(self) -> list[tuple[int, float]]:
        """The index and the logit of each document that is returned."""
        logits = self.vectors()[:, 0]
        order = np.argsort(-logits, kind="stable")[: self._body.top_n]
        return [(index, logits.item(index)) for index in order.tolist()]


class RelevanceAnswer(RerankAnswer):
    """Its scores always lie between 0 and 1, since frontends filter them by a threshold in that range."""

    def __init__(self, body: RerankBody, reply: Reply, pooling: Pooling, model: str) -> None:
        super().__init__(body, reply, pooling)
        self._model = model

    def whole(self) -> Json:
        results = []
        for index, logit in self._best_first():
            document = {"document": {"text": self._texts[index]}} if self._body.return_documents else {}
            results.append({"index": index, "relevance_score": _sigmoid(logit), **document})
        tokens = self.reply.usage().prompt_tokens
        return {
            "id": self._body.rid or f"rerank-{secrets.token_hex(16)}",
            "model": self._model,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }


def _sigmoid(logit: float) -> float:
    return float(np.exp(-np.logaddexp(0, -logit)))


async def _score(service: Service, body: RerankBody) -> tuple[Reply, Pooling]:
    pooling = pooling_for(service, "classify")
    if pooling.size != 1:
        raise RequestError(f"Reranking needs a model with one label, and this has {pooling.size}. Use /classify.")
    if body.top_n is not None:
        check_range(body.top_n, 1, 2**31, "top_n")
    documents = list_prompts(body.texts(), "documents")
    return await pool(service, body, documents, "documents", query=body.query), pooling


async def rerank(service: Service, body: RerankBody) -> RerankAnswer:
    """A cross-encoder's score for the query with each document, best first."""
    reply, pooling = await _score(service, body)
    return RerankAnswer(body, reply, pooling)


async def rank_by_relevance(service: Service, body: RelevanceBody) -> RelevanceAnswer:
    """Each document's relevance to the query, best first, as Cohere and Jina answer."""
    reply, pooling = await _score(service, body)
    return RelevanceAnswer(body, reply, pooling, service.model_name)


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/v1/rerank",), RerankBody, rerank, ("POST", "PUT")),
    Endpoint(("/rerank", "/v2/rerank"), RelevanceBody, rank_by_relevance),
]
