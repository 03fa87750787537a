"""/v1/rerank."""

import numpy as np

from banyan.api.body import Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.pooling import PoolingBody, VectorAnswer, pool, pooling_for
from banyan.api.prompts import list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Reply
from banyan.frontend.validator import check_range
from banyan.protocol.capacity import Pooling
from banyan.protocol.messages import RequestError


class RerankBody(PoolingBody):
    REFUSED = {**PoolingBody.REFUSED, "instruct": "Put it in `query`."}

    query: str
    documents: Items[str]
    top_n: int | None = None
    return_documents: bool = True


class RerankAnswer(VectorAnswer):
    def __init__(self, body: RerankBody, reply: Reply, pooling: Pooling) -> None:
        super().__init__(reply, pooling)
        self._body = body

    def whole(self) -> list[Json]:
        logits, body = self.vectors()[:, 0].astype(float), self._body
        scores = np.exp(-np.logaddexp(0, -logits)) if self._pooling.sigmoid else logits
        ranked = []
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist():
            document = {"document": body.documents[index]} if body.return_documents else {}
            ranked.append({"index": index, "score": scores.item(index), **document, "meta_info": self.meta_info(index)})
        return ranked


async def rerank(service: Service, body: RerankBody) -> RerankAnswer:
    """A cross-encoder's score for the query with each document, best first."""
    pooling = pooling_for(service, "classify")
    if pooling.size != 1:
        raise RequestError(f"Reranking needs a model with one label, and this has {pooling.size}. Use /classify.")
    if body.top_n is not None:
        check_range(body.top_n, 1, 2**31, "top_n")
    reply = await pool(service, body, list_prompts(body.documents, "documents"), "documents", query=body.query)
    return RerankAnswer(body, reply, pooling)


ENDPOINT = Endpoint(("/v1/rerank",), RerankBody, rerank, ("POST", "PUT"))
